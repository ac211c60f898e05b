"""Who waits for whom at one moment, across all of a job's groups."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from accl.diagnose.jobs import Job
from accl.diagnose.records import Member, Operation

MOST_TRIES = 32  # To find a circle. Each takes a walk through all waits.


class Waits:
    """Of the calls that were unfinished at `moment`. Those that failed before `since` are past."""

    def __init__(self, job: Job, moment: float, since: float = 0.0) -> None:
        self._job = job
        self._moment = moment
        self._lacking: dict[tuple[str, str, int], list[int]] = {}
        self.calls: dict[int, list[Operation]] = defaultdict(list)  # The oldest first.
        for process in job.processes.values():
            for call in (call for member in process.members for call in member.unfinished):
                if call.is_awaited and call.began <= moment and call.ended >= since:
                    self.calls[process.rank].append(call)
        for calls in self.calls.values():
            calls.sort(key=lambda call: call.began)

    def all_calls(self) -> list[Operation]:
        """The oldest first."""
        calls = (call for calls in self.calls.values() for call in calls)
        return sorted(calls, key=lambda call: call.began)

    def seconds(self, call: Operation) -> float:
        """How long it had lasted."""
        return min(call.ended, self._moment) - call.began

    def lacking(self, call: Operation) -> list[int]:
        """The ranks that are not known to have made their part of it."""
        member = call.member
        if call.is_transfer:
            peers = member.ranks if call.peer is None else [call.peer]
            return [peer for peer in peers if peer != member.rank and self._lacks(call, peer)]
        key = member.group_id, call.memory, call.number or 0
        if key not in self._lacking:
            self._lacking[key] = [rank for rank in member.ranks if self._lacks(call, rank)]
        return self._lacking[key]

    def awaited_by(self, rank: int) -> set[int]:
        return {other for call in self.calls.get(rank, []) for other in self.lacking(call)}

    def reached_from(self, ranks: Iterable[int]) -> set[int]:
        """Those ranks, the ones that they wait for, and so on."""
        return _closure(ranks, self.awaited_by)

    def circle_among(self, ranks: set[int]) -> set[int]:
        """Ranks that all wait for each other, or none. `ranks` include all that they wait for."""
        waiters: dict[int, list[int]] = defaultdict(list)
        for rank in ranks:
            for other in self.awaited_by(rank):
                waiters[other].append(rank)
        for start in sorted(waiters.keys() & self.calls.keys())[:MOST_TRIES]:
            circle = _closure([start], waiters.__getitem__) & self.reached_from([start])
            if len(circle) > 1:
                return circle
        return set()

    def calls_for(self, rank: int) -> list[Operation]:
        """Those that lack it."""
        return [call for call in self.all_calls() if rank in self.lacking(call)]

    def _lacks(self, call: Operation, rank: int) -> bool:
        other = self._job.group_of(call.member).get(rank)
        if other is None or (self._job.is_stale(self._job.processes[rank]) and not other.error):
            return True
        if not is_known_at(self._job, other, call.began):
            return False
        if call.is_transfer:
            return not any(matches(call, theirs) for theirs in other.unfinished)
        return other.begun[call.memory] < (call.number or 0)


def _closure(ranks: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    found = list(set(ranks))
    seen = set(found)
    for rank in found:
        fresh = set(neighbours(rank)) - seen
        seen |= fresh
        found += fresh
    return seen


def is_known_at(job: Job, member: Member, moment: float) -> bool:
    """Ranks do not write at one instant, and a moving job's may have caught up in between."""
    return bool(member.error) or member.closed or job.processes[member.rank].record.time >= moment


def matches(call: Operation, other: Operation) -> bool:
    """Whether `other` is the peer's side of a transfer. CUDA transfers pair up whatever the tag."""
    return (
        other.is_transfer
        and other.member.group_id == call.member.group_id
        and (other.name != call.name and other.memory == call.memory)
        and other.peer in (call.member.rank, None)
        and (other.tag == call.tag or call.memory == "cuda")
    )
