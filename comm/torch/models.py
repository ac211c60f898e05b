"""What compression and autotuning both need to know about a model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from accl import InvalidArgumentError
from accl._ranks import check_alike
from accl._text import log
from accl.torch import names
from accl_torch_autoload import NAME

NOT_OURS = 'its process group is not ACCL\'s (use backend="accl", or `accl run`)'
ONE_HOST = "all its ranks are on one host, and only what crosses the network is rounded"

_said: set[str] = set()


def say(group: Any, message: str, level: str = "warning") -> None:
    """Prints on the group's first rank."""
    if group.rank() == 0:
        log(message, level)


def warn_once(group: Any, message: str) -> None:
    if message not in _said:
        _said.add(message)
        say(group, message)


def untraced(function: Callable[..., Any]) -> Any:
    """For what runs inside a backward pass, which torch.compile may be tracing."""
    return torch.compiler.disable(function)  # type: ignore[no-untyped-call]


def follow(owner: type, name: str, action: Callable[[Any], object]) -> None:
    """Runs `action` on the object after each call of its method."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def followed(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        action(self)

    setattr(owner, name, followed)


def unwrap(model: torch.nn.Module, caller: str, or_sharded: bool = False) -> Any:
    """The DDP model, which torch.compile may have wrapped."""
    inner = getattr(model, "_orig_mod", model)
    if not isinstance(inner, DistributedDataParallel):
        kinds = (
            "DistributedDataParallel or fully_shard" if or_sharded else "DistributedDataParallel"
        )
        raise InvalidArgumentError(f"{caller} takes a {kinds} model, not {type(inner).__name__}")
    return inner


def backend_of(model: Any) -> Any:
    """The ACCL backend that carries the model's gradients, or None."""
    return backend_for(model.process_group, model.device)


def backend_for(group: Any, device: torch.device) -> Any:
    if not group._device_types:
        return None
    backend = group._get_backend(device)
    backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
    return backend if backend.name() == NAME else None


def obstacle(model: Any) -> str | None:
    """Why ACCL cannot reach the model's gradients, if it cannot."""
    if backend_of(model) is None:
        return NOT_OURS
    if model._use_python_reducer or not hasattr(model, "reducer"):
        return "it does not reduce its gradients in DDP's buckets"
    return None


def has_user_hook(model: Any) -> bool:
    return bool(model._get_ddp_logging_data().get("comm_hook"))


def check_agreement(model: Any, numbers: list[int], describe: Callable[..., str]) -> None:
    """A collective. If the ranks' `numbers` differ, all raise, with `describe(*numbers)`."""
    backend = backend_of(model)
    mine = torch.tensor(numbers, device="cpu")
    everyone = [torch.empty_like(mine) for _ in range(backend.size())]
    backend.allgather([everyone], [mine]).wait()
    members = names.global_ranks(torch.distributed.get_process_group_ranks(model.process_group))
    check_alike((f"called {describe(*theirs.tolist())}" for theirs in everyone), members)
