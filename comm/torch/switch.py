"""Puts ACCL behind the groups that ask for nccl or gloo, under `accl run` or `accl.enable()`.

Such a group keeps the name that was asked for. Frameworks check it against their lists, and read
from it where tensors belong and which calls they may make.
"""

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from accl import InvalidArgumentError, setting
from accl.torch.backend import LIKE_GLOO, join_group
from accl.torch.names import Names, of_new_group
from accl_torch_autoload import NAME, SWITCH

c10d: Any = dist.distributed_c10d

DEVICES = ("cpu", "cuda")
NCCLS = ("nccl", "nccl2", "nccl-lazy", "nccl-legacy", "nccl4py")
REPLACED = ("gloo", *NCCLS)
NCCL_TIMEOUT = timedelta(minutes=10)


def turn_on() -> None:
    if dist.is_initialized() and not _is_ours(dist.group.WORLD):
        raise InvalidArgumentError(
            f'accl.enable() came too late: the default group is already on "{dist.get_backend()}". '
            "Call it before init_process_group."
        )
    os.environ[SWITCH] = "1"
    prepare()


@functools.cache
def prepare() -> None:
    """Patches the places where torch takes a group's name to mean its own NCCL or Gloo."""
    c10d._set_pg_timeout = _also_for_ours(c10d._set_pg_timeout)
    if not dist.is_nccl_available():
        c10d.default_pg_nccl_timeout = NCCL_TIMEOUT
        # Torch logs this with every error in an "nccl" group, and failing to would hide the error.
        torch.cuda.nccl.version = lambda: (0, 0, 0)


def make_group(
    make: Callable[..., Any],
    group_size: int,
    group_rank: int,
    global_ranks_in_group: list[int],
    backend: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Takes the place of `make`, which is torch's _new_process_group_helper."""
    make = functools.partial(make, group_size, group_rank, global_ranks_in_group)
    config = c10d.BackendConfig(backend)
    asked: dict[str, str] = config.get_device_backend_map()
    replaced = {device for device in DEVICES if asked.get(device) in REPLACED}
    if setting(SWITCH) != "1" or not replaced:
        return make(backend, *args, **kwargs)
    prepare()

    given = {device: NAME if device in replaced else name for device, name in asked.items()}
    # Torch would make two backends, so one thread may save a checkpoint while another trains.
    host_apart = asked.get("cpu") == "gloo" and asked.get("cuda") in (*NCCLS, NAME)
    if host_apart:
        del given["cpu"]
    whole = not host_apart and set(given.values()) == {NAME}
    if whole:
        kwargs["backend_options"] = LIKE_GLOO if set(asked.values()).isdisjoint(NCCLS) else None
    ours = NAME if whole else ",".join(f"{device}:{name}" for device, name in given.items())

    known = set(c10d._world.pg_map)
    group, store = make(ours, *args, **kwargs)
    if store is None or group in known:  # This rank is left out, or a tag named an old group.
        return group, store
    if host_apart:
        names = of_new_group(group.group_name, group.size(), global_ranks_in_group)
        _add_host_backend(group, store, Names(f"{names.group}:cpu", names.ranks), kwargs["timeout"])
    c10d._world.pg_map[group] = (backend, store)
    c10d._world.pg_backend_config[group] = str(config)
    return group, store


def _add_host_backend(group: Any, store: Any, names: Names, timeout: timedelta) -> None:
    own_store = c10d.PrefixStore("cpu/", store)
    backend = join_group(own_store, group.rank(), names, timeout, like_gloo=True)
    group_name, description = group.group_name, group.group_desc
    # A group holds one backend of each type, and torch casts one of type GLOO to its own class.
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.UNDEFINED, backend)
    group._set_group_name(group_name)
    group._set_group_desc(description)


def _is_ours(group: Any) -> bool:
    return all(group._get_backend(device).name() == NAME for device in group._device_types)


def _also_for_ours(set_timeout: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(set_timeout)
    def set_any_timeout(timeout: timedelta, group: Any = None) -> None:
        chosen = c10d._get_default_group() if group is None else group
        if isinstance(chosen, dist.ProcessGroup) and _is_ours(chosen):
            chosen.set_timeout(timeout)
        else:
            set_timeout(timeout, group)

    return set_any_timeout
