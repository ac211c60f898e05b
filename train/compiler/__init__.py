"""`compile`: runs a model in whichever of torch's modes measures quickest."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import nn

from accl.errors import InvalidArgumentError
from accl.train import _models, _stages
from accl.train._kv_cache import skip_kv_cache
from accl.train.compiler.modes import MODES, Settings
from accl.train.compiler.tuner import CompileStatus, Tuner

_Model = TypeVar("_Model", bound=nn.Module)


def compile(
    model: _Model,
    *,
    modes: Sequence[str] | None = None,
    backend: str | Callable[..., Any] = "inductor",
    seconds: float = 300,
) -> _Model:
    """Times eager mode and the compiler's modes on the job's third step, and keeps the quickest.

    It changes `model` in place, and returns it. `modes` replaces those that suit the device, and
    `backend` is as in torch.compile. Trials stop adding modes when they near `seconds`.
    """
    inner = _models.unwrap(model, "compile")
    if modes is not None and (isinstance(modes, str) or not set(modes) <= set(MODES)):
        raise InvalidArgumentError(f"modes takes a list from {', '.join(MODES)}, not {modes!r}")
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise InvalidArgumentError(f"seconds must be a number above 0, not {seconds!r}")
    settings = Settings(None if modes is None else tuple(modes), _find_backend(backend), seconds)
    if is_compiled(model):
        _models.say(f"compile: {type(inner).__name__} is left to the compiler that it has")
    elif not _stages.find(inner, Tuner):
        skip_kv_cache(inner)
        _stages.add(inner, Tuner(settings))
    return model


def compile_status(model: nn.Module) -> CompileStatus | None:
    """What `compile` has chosen so far, or None if it was not given this model."""
    tuner = _stages.find(_models.unwrap(model, "compile_status"), Tuner)
    return tuner.status() if tuner else None


def is_compiled(model: nn.Module) -> bool:
    """By torch.compile or TorchScript, in whole or in part."""
    return any(
        _models.is_a(module, "OptimizedModule", "ScriptModule")
        or module._compiled_call_impl is not None
        for module in model.modules()
    )


def _find_backend(backend: str | Callable[..., Any]) -> Callable[..., Any]:
    from torch._dynamo import list_backends, lookup_backend

    if not callable(backend) and backend not in list_backends(exclude_tags=()):
        raise InvalidArgumentError(f"backend takes one of torch.compile's, not {backend!r}")
    return lookup_backend(backend)
