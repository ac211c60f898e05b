"""Makes a backend for each process group, and closes those that are left at exit."""

import sys
from typing import Any

from accl import setting
from accl.torch import build
from accl.torch.rendezvous import Leader, fetch_id


def create_backend(group: Any) -> Any:
    """`group` is torch's _DistributedBackendOptions. Blocks until all its ranks have joined."""
    adapter = build.load()
    rank, size = group.group_rank, group.group_size
    name = group.group_id if group.global_ranks_in_group else "world"
    if rank != 0:
        timeout = float(setting("ACCL_TIMEOUT") or group.timeout.total_seconds())
        group_id = fetch_id(group.store, name, rank, timeout)
        return adapter.join(group_id, rank, size, name, group.timeout, lambda: None)
    group_id = adapter.create_id()
    leader = Leader(group.store, name, size, group_id)
    leader.serve_briefly()
    return adapter.join(group_id, rank, size, name, group.timeout, leader.serve)


def close_groups() -> None:
    """Runs at exit, while threads that call into Python may still do so."""
    if not build.load.cache_info().currsize:
        return
    # After an uncaught exception, pending calls may never be matched, so do not wait for them.
    error = getattr(sys, "last_value", None)
    build.load().close_all(None if error is None else f"its script ended with {error!r:.300}")
