"""Makes a backend for each process group, and closes those that are left at exit."""

from datetime import timedelta
from types import ModuleType
from typing import Any

from torch._C._distributed_c10d import Store

from accl import _leaving, setting
from accl.topo import core_setting
from accl.torch import batches, build, chained_hooks, checkpoints, flight_recorder
from accl.torch.names import Names, of_new_group
from accl.torch.rendezvous import Leader, decline, fetch_id
from accl_torch_autoload import apply_settings

LIKE_GLOO = object()  # As a backend's options: it takes the place of a Gloo group.


def create_backend(group: Any, options: Any) -> Any:
    """`group` is torch's _DistributedBackendOptions."""
    names = of_new_group(group.group_id, group.group_size, group.global_ranks_in_group)
    store, rank, like_gloo = group.store, group.group_rank, options is LIKE_GLOO
    if getattr(group, "enable_reconfigure", False):
        from accl.torch.reconfiguration import new_handle

        handle = new_handle(names.ranks[rank])
        return load_adapter().make_reconfigurable(
            store, rank, group.group_size, names.group, handle, group.timeout, like_gloo
        )
    backend = join_group(store, rank, names, group.timeout, like_gloo)
    backend.options.global_ranks_in_group = group.global_ranks_in_group  # For torch's profiler.
    return backend


def join_merged(
    store: Store, rank: int, size: int, name: str, timeout: timedelta, like_gloo: bool
) -> Any:
    """For Backend.merge, whose ranks may come from several jobs."""
    names = Names(name, list(range(size)), are_global=False)
    return join_group(store, rank, names, timeout, like_gloo)


def load_adapter() -> ModuleType:
    """Also prepares torch for ACCL's groups."""
    adapter = build.load()
    apply_settings()  # A newcomer, or a rank of torchft, never calls init_process_group.
    batches.install()
    chained_hooks.install()
    checkpoints.install()
    flight_recorder.install()
    return adapter


def join_group(
    store: Store,
    rank: int,
    names: Names,
    timeout: timedelta,
    like_gloo: bool,
    outlives_failure: bool = False,
) -> Any:
    """Blocks until all the group's ranks have joined.

    With `outlives_failure`, a failed CUDA call raises where it would have ended the process.
    """
    size = len(names.ranks)
    try:
        adapter = load_adapter()
        config = {
            "name": names.group,
            "global_ranks": names.ranks if names.are_global else [],
            "timeout": timeout,
            "machine": core_setting(),
            "like_gloo": like_gloo,
            "outlives_failure": outlives_failure,
        }
        seconds = float(setting("ACCL_TIMEOUT") or timeout.total_seconds())
    except Exception as error:
        decline(store, names, rank, error)
        raise
    if rank != 0:
        group_id = fetch_id(store, names, rank, seconds)
        return adapter.join(group_id, rank, size, lambda: None, **config)
    leader = Leader(store, names)
    group_id = leader.create_id(like_gloo, seconds)
    leader.serve_briefly()
    return adapter.join(group_id, rank, size, leader.serve, **config)


def close_groups() -> None:
    """Runs at exit, while threads that call into Python may still do so."""
    if build.load.cache_info().currsize:
        flight_recorder.write_after_failure()
        _leaving.close_at_exit([build.load().close_all])
