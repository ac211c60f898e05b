"""Tells which of a few ranks broke the job's routine, where there is no majority to go by.

A training program repeats itself, and other ranks run it too. So each of a rank's calls is compared
with what followed the same calls before: in its own past, and on the ranks that are not in doubt.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass

from accl.diagnose.jobs import RECOVERY_SECONDS, Job, Process
from accl.diagnose.records import Operation

MOST_SUSPECTS = 16
MOST_WITNESSES = 6
LONGEST_CONTEXT = 256  # In calls.
RECENT_CALLS = 256

Key = Callable[[Operation], Hashable]


@dataclass(frozen=True)
class Deviation:
    made: Operation
    usual: Operation  # One like the call that was due.
    context: float  # How many calls led up to both alike.

    @property
    def is_at_another_line(self) -> bool:
        return _step(self.made) != _step(self.usual)


def find_deviation(job: Job, suspects: Mapping[int, Collection[str]]) -> Deviation | None:
    """Only if exactly one suspect did not make a call that was due in one of its named groups."""
    if len(suspects) > MOST_SUSPECTS or not suspects.keys() <= job.processes.keys():
        return None
    # Sizes tell calls apart that share a line, but may also change with the data.
    for key in (_step_with_arguments, _step):
        witnesses = _witnesses(job, suspects, key)
        found = {
            rank: list(_deviations(_program(job.processes[rank]), witnesses, key))
            for rank in suspects
        }
        odd = [
            [one for one in _unshared(rank, found, key) if one.usual.member.group_name in groups]
            for rank, groups in suspects.items()
        ]
        if sum(map(bool, odd)) == 1:
            return max((one for own in odd for one in own), key=lambda one: one.context)
    return None


def _unshared(rank: int, found: Mapping[int, list[Deviation]], key: Key) -> Iterator[Deviation]:
    """What another suspect did too is a turn of the program, such as its first evaluation."""
    shared: Counter[Hashable] = Counter()
    for other in found.keys() - {rank}:
        shared |= Counter((key(one.made), key(one.usual)) for one in found[other])
    for one in found[rank]:
        shared[key(one.made), key(one.usual)] -= 1
        if shared[key(one.made), key(one.usual)] < 0:
            yield one


def _step(call: Operation) -> Hashable:
    return call.member.group_name, call.name, call.memory, call.site


def _step_with_arguments(call: Operation) -> Hashable:
    # A root is another rank in each group.
    arguments = tuple(str(value) for name, value in call.arguments.items() if name != "root")
    return _step(call), arguments, call.is_rejected


def _program(process: Process) -> list[Operation]:
    """Its calls as it made them, with none left out, up to the one in which it is held."""
    calls = [call for call in process.operations if call.order is not None]
    calls.sort(key=lambda call: call.order or 0)
    begun = [call.began for call in calls if call.state != "queued"]
    past = max(begun, default=0) - RECOVERY_SECONDS
    failures = (m.error_time for m in process.members if m.error and m.error_time > past)
    failed_at = min(failures, default=math.inf)
    program: list[Operation] = []
    for call in calls:
        # A record lacks the calls that a failure dropped, and most of those that are queued.
        if program and (call.order or 0) > (program[-1].order or 0) + 1:
            if call.state == "queued" or call.ended >= failed_at:
                break
            program = []
        program.append(call)
        if call.state == "failed" and call.is_awaited and call.ended > past:
            break
    return [call for call in program if call.name != "set_up"]


def _witnesses(job: Job, suspects: Collection[int], key: Key) -> list[list[Operation]]:
    """The other ranks' programs: for each kind of rank, the one that got furthest."""
    kinds: dict[Hashable, list[Operation]] = {}
    for rank, process in job.processes.items():
        if rank not in suspects:
            program = _program(process)
            kind = frozenset(map(key, program)), tuple(map(key, program[:8]))
            kinds[kind] = max(kinds.get(kind, []), program, key=len)
    wanted = {key(call) for rank in suspects for call in job.processes[rank].operations}
    by_likeness = sorted(kinds.values(), key=lambda one: -len(wanted & set(map(key, one))))
    return by_likeness[:MOST_WITNESSES]


def _deviations(
    program: list[Operation], witnesses: list[list[Operation]], key: Key
) -> Iterator[Deviation]:
    """Recent calls after whose longest known run of predecessors one other call always came."""
    calls: list[Operation] = []
    firsts = []
    for one in (*witnesses, program):
        firsts.append(len(calls))
        calls += one
    numbers: dict[Hashable, int] = {}
    keys = [numbers.setdefault(key(call), len(numbers)) for call in calls]
    with_key, at_step = defaultdict(list), defaultdict(list)
    for place, call in enumerate(calls):
        with_key[keys[place]].append(place)
        at_step[_step(call)].append(place)

    context: dict[int, float] = {}  # By place, how many of the calls before it are like ours.
    for own in range(max(firsts[-1], len(calls) - RECENT_CALLS - LONGEST_CONTEXT), len(calls)):
        # A program's start is like our own start, and a little like the start of any later step.
        context |= {first: 1 if own == firsts[-1] else 0.5 for first in firsts if first < own}
        alike = [place for place in with_key[keys[own]] if place < own]
        support = max((context.get(place, 0) for place in alike), default=-1)
        longest = max(context.values(), default=0)
        if longest >= 1:
            best = [place for place, length in context.items() if length == longest]
        else:
            longest, best = 0, [place for place in at_step[_step(calls[own])] if place < own]
        is_recent = own >= len(calls) - RECENT_CALLS
        if is_recent and longest > support and len({keys[place] for place in best}) == 1:
            yield Deviation(calls[own], calls[best[0]], longest)
        context = {place + 1: min(context.get(place, 0) + 1, LONGEST_CONTEXT) for place in alike}
