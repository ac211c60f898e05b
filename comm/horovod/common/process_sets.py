"""Subsets of the ranks that run collectives among themselves."""

import itertools
import operator
import os
from collections.abc import Iterable
from typing import Any

from accl.errors import InvalidArgumentError
from accl.horovod import _job
from accl.horovod._engine.engine import Engine
from accl.horovod._engine.request import Call, Request, Signature


class ProcessSet:
    """Pass it to `init` or `add_process_set` on all ranks, and then to its members' calls."""

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        if hasattr(ranks_or_comm, "Get_rank"):
            self.mpi_comm = ranks_or_comm
            return
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise InvalidArgumentError(
                f"a ProcessSet takes ranks or an mpi4py communicator, not {ranks_or_comm!r}"
            ) from None

    def size(self) -> int | None:
        """None until it has been added."""
        return None if self.process_set_id is None else len(members_of(self))

    def rank(self) -> int | None:
        """This rank's number in the set. None until it has been added."""
        return None if self.process_set_id is None else _engine(self).rank

    def included(self) -> bool | None:
        return None if self.ranks is None else _job.current().rank in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0
_added: list[ProcessSet] = []


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """A collective of all ranks, members or not."""
    job = _job.current()
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if added.ranks is None:
        raise InvalidArgumentError(
            "only hvd.init takes a process set that is an MPI communicator. List its ranks"
        )
    ranks = tuple(added.ranks)
    rejection = ""
    if not ranks or len(set(ranks)) < len(ranks) or not 0 <= ranks[0] <= ranks[-1] < job.size:
        rejection = (
            f"a process set needs distinct ranks from 0 to {job.size - 1}, not {added.ranks}"
        )
    elif ranks in job.members.values():
        rejection = f"there is already a process set of the ranks {added.ranks}"
    (comm,) = _agree(Call("add_process_set", ranks=ranks), rejection)
    number = next(number for number in itertools.count() if number not in job.members)
    job.members[number] = ranks
    if comm:
        job.engines[number] = Engine(comm, ranks, job.timeout, is_only_set=False)
    added.process_set_id = number
    _added.append(added)
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """A collective of all ranks. Returns False for the global set, or one that is not added."""
    job, number = _job.current(), process_set.process_set_id
    if not number:
        return False
    _agree(Call("remove_process_set", ranks=members_of(process_set)))
    del job.members[number]
    for alike in [one for one in _added if one.process_set_id == number]:
        _added.remove(alike)
        alike.process_set_id = None
    if engine := job.engines.pop(number, None):
        engine.leave()
        engine.close()
    return True


def add_or_share(process_set: ProcessSet) -> None:
    """For `init`, which may be called again with sets that exist."""
    for number, members in _job.current().members.items():
        if list(members) == process_set.ranks:
            process_set.process_set_id = number
            _added.append(process_set)
            return
    add_process_set(process_set)


def forget_all() -> None:
    """After a shutdown, when the ids may come to mean other sets."""
    while _added:
        _added.pop().process_set_id = None


def members_of(process_set: ProcessSet) -> tuple[int, ...]:
    job = _job.current()
    if not isinstance(process_set, ProcessSet):
        raise InvalidArgumentError(f"process_set must be a ProcessSet, not {process_set!r}")
    if process_set.process_set_id not in job.members:
        raise InvalidArgumentError(
            f"{process_set} has not been added: pass it to hvd.init or hvd.add_process_set"
        )
    return job.members[process_set.process_set_id]


def engine_of(process_set: ProcessSet) -> Engine:
    if _job.current().process != os.getpid():
        raise InvalidArgumentError("a forked process, such as a data loader, cannot call Horovod")
    return _engine(process_set)


def _engine(process_set: ProcessSet) -> Engine:
    job = _job.current()
    members_of(process_set)
    if process_set.process_set_id not in job.engines:
        raise InvalidArgumentError(f"rank {job.rank} is not in {process_set}")
    return job.engines[process_set.process_set_id]


def _agree(call: Call, rejection: str = "") -> list[Any]:
    engine = engine_of(global_process_set)
    request = Request(Signature(call, rejection=rejection))
    engine.submit(request)
    if rejection:
        raise InvalidArgumentError(rejection)
    engine.wait(request)
    return request.outputs
