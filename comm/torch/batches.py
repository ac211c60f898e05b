"""Ends a batch that an exception has left open.

Torch's coalescing manager does not, and then puts every later all_reduce on a list that never runs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from accl_torch_autoload import NAME

c10d: Any = dist.distributed_c10d


@functools.cache
def install() -> None:
    vars(dist)["_coalescing_manager"] = c10d._coalescing_manager = _ending(c10d._coalescing_manager)


def _ending(manager: Callable[..., Any]) -> Callable[..., Any]:
    @contextlib.contextmanager
    @functools.wraps(manager)
    def manage(group: Any = None, device: Any = None, *args: Any, **kwargs: Any) -> Iterator[Any]:
        group = group or c10d._get_default_group()
        with manager(group, device, *args, **kwargs) as batch:
            try:
                yield batch
            except BaseException:
                _end(group, device)
                raise

    return manage


def _end(group: Any, device: Any) -> None:
    """Starts the transfers so far, as they would have been without a batch."""
    if not any(group._get_backend(kind).name() == NAME for kind in group._device_types):
        return
    c10d._world.pg_coalesce_state.pop(group, None)
    if device:
        with contextlib.suppress(dist.DistBackendError):  # The first exception says more.
            group._end_coalescing(device)
