"""Starting and ending, a rank's place in the job, and what the library was built with."""

import atexit
import os
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from accl import _core, _leaving
from accl.errors import InvalidArgumentError, UnsupportedError
from accl.horovod import _job, elastic
from accl.horovod._engine.request import ReduceOp
from accl.horovod._objects import allgather_object
from accl.horovod.common import process_sets as sets
from accl.horovod.common.exceptions import HorovodInternalError
from accl.horovod.common.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    remove_process_set,
)

# What every framework's module has.
__all__ = [
    "Adasum",
    "Average",
    "HorovodInternalError",
    "Max",
    "Min",
    "ProcessSet",
    "Product",
    "Sum",
    "add_process_set",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "elastic",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_homogeneous",
    "is_initialized",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "remove_process_set",
    "rocm_built",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]

Average, Sum, Adasum, Min, Max, Product = ReduceOp

_NO_TIMELINE = "ACCL writes no Horovod timeline. Set ACCL_TRACE_DIR, and merge with `accl trace`"


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Joins the job that the launcher started, or makes one of a single rank if there is none.

    `comm` narrows the job to a list of its ranks or to an mpi4py communicator. A second call only
    adds the process sets that are new.
    """
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise InvalidArgumentError(f"process_sets is a list or 'dynamic', not {process_sets!r}")
        process_sets = None  # Sets can always be added later.
    if not _job.is_running():
        if os.environ.get("HOROVOD_TIMELINE", "") not in ("", "DYNAMIC"):
            warnings.warn(_NO_TIMELINE, stacklevel=2)
        _job.start(comm)
        global_process_set.ranks = list(range(size()))
        global_process_set.mpi_comm = comm if hasattr(comm, "Get_rank") else None
    wanted = list(process_sets or ())
    for one in wanted:
        if one.process_set_id is not None:
            continue
        if one.mpi_comm is not None:
            _add_mpi_comms(one)
        else:
            sets.add_or_share(one)
    # Only now, since the ranks of a communicator were not known, and some ranks may find no fault.
    ids = [0, *(one.process_set_id for one in wanted)]
    for place, one in enumerate(wanted):
        if one.process_set_id in ids[: place + 1]:
            raise InvalidArgumentError(f"process_sets[{place}] is a duplicate: {one}")


def _add_mpi_comms(mine: ProcessSet) -> None:
    """After MPI's Split, ranks hold different communicators. All must add every one."""
    own = sorted(mine.mpi_comm.allgather(rank()))
    mine.ranks = own
    for ranks in sorted(set(allgather_object(tuple(own)))):
        sets.add_or_share(mine if list(ranks) == own else ProcessSet(ranks))


def shutdown() -> None:
    """Leaves the job. Calls that are pending, or that other ranks make later, fail."""
    _stop(_leaving.current_failure())


def _stop(failure: str) -> None:
    sets.forget_all()
    _job.stop(failure)


# After accl's own handler was registered, so that it runs before that closes the groups.
atexit.register(_leaving.close_at_exit, [_stop])


def is_initialized() -> bool:
    return _job.is_running()


def rank() -> int:
    return _job.current().rank


def size() -> int:
    return _job.current().size


def local_rank() -> int:
    return _job.current().local_rank


def local_size() -> int:
    return _job.current().local_size


def cross_rank() -> int:
    """This rank's place among those that have its local rank."""
    return _job.current().cross_rank


def cross_size() -> int:
    return _job.current().cross_size


def is_homogeneous() -> bool:
    """Whether all hosts have the same number of ranks."""
    return _job.current().is_homogeneous


def cuda_built() -> bool:
    return bool(_core.build_info().cuda_toolkit)


def _absent() -> bool:
    """ACCL moves the data itself, and uses none of the libraries that Horovod can be built with."""
    return False


mpi_built = mpi_enabled = gloo_built = gloo_enabled = _absent
nccl_built = ddl_built = ccl_built = rocm_built = _absent


def mpi_threads_supported() -> bool:
    """Scripts ask this before they use mpi4py. ACCL's threads never call MPI, so that is safe."""
    return True


def start_timeline(file_path: str, mark_cycles: bool = False) -> NoReturn:
    raise UnsupportedError(_NO_TIMELINE)


def stop_timeline() -> NoReturn:
    raise UnsupportedError(_NO_TIMELINE)
