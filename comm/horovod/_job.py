"""This process's part in a Horovod job, from `init` to `shutdown`."""

import contextlib
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from accl import _core, launcher
from accl.communicator import Communicator
from accl.errors import InvalidArgumentError, UnsupportedError
from accl.horovod._engine.engine import Engine
from accl.horovod._unsupported import HOROVODRUN

NAME = "horovod"
_STALL_LIMIT = "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"


class Job:
    def __init__(self, ranks_or_comm: Any) -> None:
        self.timeout = _read_timeout()
        launch = launcher.detect()
        is_subset = hasattr(ranks_or_comm, "Get_rank") or bool(ranks_or_comm)
        comm = _connect(launch, ranks_or_comm)
        self.rank, self.size = comm.rank, comm.size
        if launch and not is_subset:
            self.local_rank, self.local_size = launch.local_rank, launch.local_size
        else:
            is_local = [host == comm.hosts[comm.rank] for host in comm.hosts]
            self.local_rank, self.local_size = sum(is_local[: comm.rank]), sum(is_local)
        places = np.empty((comm.size, 2), np.int64)
        comm.all_gather(np.array([self.local_rank, self.local_size], np.int64), places)
        local_ranks, local_sizes = places.T
        is_peer = local_ranks == self.local_rank
        self.cross_rank, self.cross_size = int(is_peer[: comm.rank].sum()), int(is_peer.sum())
        self.is_homogeneous = bool((local_sizes == self.local_size).all())

        self.process = os.getpid()
        # By id: the members of every process set, and the engines of those that this rank is in.
        self.members = {0: tuple(range(self.size))}
        self.engines = {0: Engine(comm, self.members[0], self.timeout, is_only_set=True)}


_current: Job | None = None


def current() -> Job:
    if _current is None:
        raise InvalidArgumentError("Horovod has not been initialized: call hvd.init() first")
    return _current


def is_running() -> bool:
    return _current is not None


def start(ranks_or_comm: Any) -> None:
    global _current
    _current = Job(ranks_or_comm)


def stop(failure: str) -> None:
    global _current
    job, _current = _current, None
    if job is None or job.process != os.getpid():  # A forked child has no threads to end.
        return
    with contextlib.ExitStack() as closing:
        for engine in job.engines.values():
            engine.leave()
            closing.callback(engine.close, failure)


def _read_timeout() -> float:
    """How long to wait for a rank that is late. A silent one fails the communicator's own calls."""
    text = os.environ.get(_STALL_LIMIT) or "0"
    try:
        limit = float(text)
    except ValueError:
        limit = math.nan
    if not limit >= 0:
        raise InvalidArgumentError(f"{_STALL_LIMIT} must be seconds, or 0 for none, not {text!r}")
    return min(limit or math.inf, float(_core.setting("ACCL_TIMEOUT") or math.inf))


def _connect(launch: launcher.Launch | None, ranks_or_comm: Any) -> Communicator:
    if hasattr(ranks_or_comm, "Get_rank"):
        return Communicator.from_mpi(ranks_or_comm, name=NAME)
    if launch:
        world = Communicator.from_env(name=NAME)
    elif "HOROVOD_RANK" in os.environ:  # Each rank would train alone.
        raise UnsupportedError(HOROVODRUN)
    else:
        world = Communicator(_core.create_local_id(False), 0, 1, name=NAME)
    return _subset(world, list(ranks_or_comm)) if ranks_or_comm else world


def _subset(world: Communicator, ranks: Sequence[int]) -> Communicator:
    with world:
        if world.rank in ranks:
            comm = world.split(min(ranks), ranks.index(world.rank), name=NAME)
        else:
            comm = world.split(None)
    if comm is None:
        raise InvalidArgumentError(f"rank {world.rank} is not in hvd.init(comm={ranks})")
    if comm.parent_ranks != tuple(ranks):
        comm.close()
        raise InvalidArgumentError(
            f"hvd.init(comm={ranks}) made a group of the ranks {list(comm.parent_ranks)}. "
            "Each rank in the list must pass the same list"
        )
    return comm
