"""The one root cause of a job's failure or standstill, across its groups, in two or three lines.

The lines name the ranks at fault, and no others.
"""

import statistics
from collections import defaultdict
from collections.abc import Collection

from accl._ranks import name_ranks
from accl._text import count
from accl.diagnose.jobs import RECOVERY_SECONDS, Job, Process
from accl.diagnose.records import Member, Operation
from accl.diagnose.routine import MOST_SUSPECTS, Deviation, find_deviation
from accl.diagnose.waits import Waits

STANDSTILL_SECONDS = 0.25  # A shorter wait is part of a job that moves.
STUCK_SECONDS = 1.0  # A rank that gives up after so long a wait is not the first at fault.
TOGETHER_SECONDS = 0.1  # For the signals that a scheduler sends to all ranks.


def find_cause(job: Job, absent: str = "left no record") -> list[str]:
    """Empty if nothing has gone wrong. `absent` is what to say of a rank without a record."""
    inquiry = _Inquiry(job, absent)
    if not inquiry.has_trouble():
        return []
    return (
        inquiry.disagreement()
        or inquiry.loss()
        or inquiry.own_failure()
        or inquiry.standstill()
        or inquiry.first_error()
    )


class _Inquiry:
    def __init__(self, job: Job, absent: str) -> None:
        self.job = job
        self.absent = absent
        self.processes = list(job.processes.values())
        self.since = statistics.median_low(map(_last_success, self.processes)) - RECOVERY_SECONDS
        failures = (m for p in self.processes for m in p.members if self.is_failure(m))
        self.first = min(failures, key=lambda member: member.error_time, default=None)
        # What ranks do after this only follows from it.
        ends = [self.first.error_time] if self.first else []
        ends += [p.sigterm for p in self.processes if p.sigterm and p.sigterm >= self.since]
        self.end = min(ends, default=job.time)
        self.got_sigterm = len(ends) > bool(self.first)
        self.waits = Waits(job, self.end, self.since)
        self.stalled = list(filter(self.is_stalled, self.waits.all_calls()))

    def is_stalled(self, call: Operation) -> bool:
        """A wait that comes in every step is the mark of a slow job, and not of one that hangs."""
        if call.member is self.first:
            return True
        usual = [
            other.seconds
            for other in call.member.operations
            if other.state == "done" and (other.name, other.site) == (call.name, call.site)
        ][-3:]
        least = 2 * statistics.median_low(usual) if len(usual) > 1 else 0
        return self.waits.seconds(call) >= max(least, STANDSTILL_SECONDS)

    def is_failure(self, member: Member) -> bool:
        return bool(member.error) and member.error_time >= self.since

    def has_trouble(self) -> bool:
        """Programs also abort idle groups, and end without closing them."""
        return (
            self.got_sigterm
            or bool(self.first and self.first.error_kind != "aborted")
            or any(process.left_after for process in self.processes)
            or any(
                call.ended >= self.since and (call.state == "failed" or call.is_awaited)
                for process in self.processes
                for member in process.members
                for call in member.unfinished
            )
        )

    def is_stuck(self, rank: int) -> bool:
        calls = self.waits.calls.get(rank, [])
        return any(self.waits.seconds(call) >= STUCK_SECONDS for call in calls)

    def disagreement(self) -> list[str]:
        """Calls that differ never succeed, so only unfinished ones need comparing."""
        calls: dict[object, list[Operation]] = defaultdict(list)
        for key, group in self.job.groups.items():
            for call in (call for member in group.values() for call in member.unfinished):
                if call.number is not None and call.ended >= self.since:
                    calls[key, call.memory, call.number].append(call)
        for made in sorted(calls.values(), key=lambda made: max(call.began for call in made)):
            sides: dict[object, list[Operation]] = defaultdict(list)
            for call in made:
                sides[call.name, call.signature].append(call)
            if len(sides) > 1:
                return self.judge_sides(sorted(sides.values(), key=len))
        if not self.first or self.first.error_kind != "mismatch" or not self.first.culprits:
            return []
        suspects = {rank: [self.first.group_name] for rank in self.first.culprits}
        if deviation := find_deviation(self.job, suspects):
            return self.tell(deviation)
        verb = "disagrees with its group" if len(suspects) == 1 else "disagree"
        return [f"{self.job.name(suspects)} {verb}", self.first.error]

    def judge_sides(self, sides: list[list[Operation]]) -> list[str]:
        """`sides` are the calls of one number, by what they are, the rarest first."""
        sides.sort(key=lambda side: not side[0].is_rejected)
        *odd, usual = sides
        has_majority = len(usual) > len(odd[-1]) or odd[-1][0].is_rejected
        suspects = [call for side in (odd if has_majority else sides) for call in side]
        group = [usual[0].member.group_name]
        deviation = find_deviation(self.job, {call.member.rank: group for call in suspects})
        if deviation and deviation.is_at_another_line and deviation.made not in suspects:
            return self.tell(deviation)  # It went wrong before this call.
        if deviation and not has_majority:
            suspects = [call for call in suspects if call.member.rank == deviation.made.member.rank]
            usual = next(side for side in sides if suspects[0] not in side)
        elif not has_majority:
            return [
                f"{self.job.name(call.member.rank for call in suspects)} disagree about "
                f"{usual[0].place}, and no record shows which is right",
                *(
                    f"{name_ranks(call.member.rank for call in side)} made "
                    f"{_contrast(side[0], other[0])}"
                    for side, other in ((odd[0], usual), (usual, odd[0]))
                ),
            ]
        made, other = suspects[0], usual[0]
        who = self.job.name(call.member.rank for call in suspects)
        if made.site != other.site and not made.is_rejected:
            return [
                f"{who} {'is' if len(suspects) == 1 else 'are'} at a different line from the rest "
                f'of group "{made.member.group_name}", as after a skipped call or another branch',
                f"made {_contrast(made, other)}",
                f"the rest made {_contrast(other, made)}",
            ]
        if made.name != other.name:
            return [f"{who} made {made.place}, where the rest made {other.title}", *_site(made)]
        return [
            f"{who} passed {_difference(made, other)} to {made.place}, where the rest passed "
            f"{_difference(other, made)}",
            *_site(made),
        ]

    def tell(self, deviation: Deviation) -> list[str]:
        made, usual = deviation.made, deviation.usual
        who = self.job.name([made.member.rank])
        if not deviation.is_at_another_line:
            return [
                f"{who} passed {_difference(made, usual)} to {made.place}, where "
                f"{_difference(usual, made)} is usual",
                *_site(made),
            ]
        return [
            f'{who} skipped its {usual.name} in group "{usual.member.group_name}", and is at a '
            "different line from the rest",
            *(f"the call that was due is {line}" for line in _site(usual)),
            f"it went on to {made.place}{_at(made)}",
        ]

    def loss(self) -> list[str]:
        """Ranks that ended with no sign of why, and which the others outlived."""
        if not (self.first or self.got_sigterm or self.stalled):
            return []  # Nobody missed them.
        seen_dead = {
            rank
            for process in self.processes
            if process.sigterm or process.has_left or any(map(self.is_failure, process.members))
            for member in process.members
            for rank in member.dead
        }
        lost = [
            process
            for process in self.processes
            if self.has_vanished(process)
            and (process.rank in seen_dead or self.is_outlived(process))
        ]
        if 2 * len(lost) > len(self.job.ranks):
            return []  # The job was killed as a whole.
        blamed = self.first.culprits if self.first and self.first.error_kind == "peer_lost" else []
        if lost:
            return self.tell_of_loss(lost, has_died=any(p.rank in seen_dead for p in lost))
        unrecorded = seen_dead.intersection(blamed if self.first else seen_dead)
        if unrecorded := unrecorded - self.job.processes.keys():
            return [f"{self.job.name(unrecorded)} died, and {self.absent}"]
        return []

    def has_vanished(self, process: Process) -> bool:
        return not (
            process.sigterm
            or process.has_left
            or process.time < self.since
            or any(map(self.is_failure, process.members))
        )

    def is_outlived(self, process: Process) -> bool:
        sigterm = self.job.first_sigterm
        missed_sigterm = process.is_live and sigterm is not None and process.time < sigterm
        return missed_sigterm or self.job.is_stale(process)

    def tell_of_loss(self, lost: list[Process], has_died: bool) -> list[str]:
        earliest = min(lost, key=lambda process: process.time)
        silence = self.end - earliest.time
        who = self.job.name(process.rank for process in lost)
        if has_died or (earliest.is_live and silence < STUCK_SECONDS):
            lines = [
                f"{who} died first, with no error: a crash, SIGKILL or the out-of-memory killer"
            ]
        elif earliest.is_live:
            lines = [f"{who} went silent {silence:.1f} s before the rest: frozen, or cut off"]
        else:
            lines = [f"{who} wrote no record when the rest did: dead, frozen or cut off"]
        return lines + _last_seen(earliest)

    def own_failure(self) -> list[str]:
        """A rank that aborted, failed by itself or left, and was waiting for no other."""
        leavers = [
            process
            for process in self.processes
            if process.left_after
            and not process.sigterm
            and not self.is_stuck(process.rank)
            and not any(
                self.is_failure(member) and member.culprits != [process.rank]
                for member in process.members
                if member.unfinished or member is self.first
            )
        ]
        if leavers and (not self.first or self.first.error_kind != "timeout"):
            blamed = self.first.culprits if self.first else []
            process = min(leavers, key=lambda one: (one.rank not in blamed, one.time))
            if not blamed or process.rank in blamed:
                alike = (one.rank for one in leavers if one.left_after == process.left_after)
                failure = process.left_after
                return [f"{self.job.name(alike)} left after {failure}", *_last_seen(process)]
        first = self.first
        if not first or first.error_kind in ("", "timeout") or len(first.culprits) != 1:
            return []
        (rank,) = first.culprits
        culprit = self.job.processes.get(rank)
        if culprit is None or self.is_stuck(rank):
            return []
        who = self.job.name([rank])
        if culprit.sigterm and culprit.sigterm <= first.error_time:
            others = (p.sigterm for p in self.processes if p.sigterm and p is not culprit)
            is_alone = min(others, default=float("inf")) > culprit.sigterm + TOGETHER_SECONDS
            if not is_alone or any(map(self.is_stuck, self.waits.calls)):
                return []
            return [f"{who} got SIGTERM before any other rank", *_last_seen(culprit)]
        if first.error_kind == "peer_lost":
            return self.tell_of_laggards([rank], first.unfinished)
        return [f"{who} failed first: {first.error}", *_last_seen(culprit)]

    def standstill(self) -> list[str]:
        waits = self.waits
        stalled = self.stalled
        oldest = next((call for call in stalled if waits.lacking(call)), None)
        if oldest is None:
            if not stalled or self.first or waits.seconds(stalled[0]) < STUCK_SECONDS:
                return []
            return [
                f"no rank is behind: all have made {stalled[0].place}, which has run for "
                f"{waits.seconds(stalled[0]):.1f} s. If that is too long, check the network",
                *_site(stalled[0]),
            ]
        reached = waits.reached_from(waits.lacking(oldest))
        # A rank that skipped a call explains a circle, even if others have yet to run into it.
        circle = waits.circle_among(reached)
        if 0 < len(circle) <= MOST_SUSPECTS:
            groups = {rank: {c.member.group_name for c in waits.calls_for(rank)} for rank in circle}
            if deviation := find_deviation(self.job, groups):
                return self.tell(deviation)
        ends = [rank for rank in reached if not waits.awaited_by(rank)]
        # A record may be missing only because it is on another disk.
        blamed = [rank for rank in ends if self.first and rank in self.first.culprits]
        if ends := [rank for rank in ends if rank in self.job.processes] or blamed or ends:
            return self.tell_of_laggards(ends, waits.calls_for(min(ends)))
        circle = circle or reached
        calls = [next(filter(waits.lacking, waits.calls[rank])) for rank in sorted(circle)]
        different = {call.place: call for call in reversed(calls)}
        return [
            f"{self.job.name(circle)} are at different lines, and wait for each other: a deadlock",
            *(
                f"rank {call.member.rank} waits in {call.place}{_at(call)}"
                for call in sorted(different.values(), key=lambda call: call.member.rank)[:2]
            ),
        ]

    def tell_of_laggards(self, ranks: Collection[int], calls: list[Operation]) -> list[str]:
        """`calls` are those that wait for the first of them."""
        who = self.job.name(ranks)
        process = self.job.processes.get(min(ranks))
        if process and self.job.is_stale(process) and self.has_vanished(process):
            return self.tell_of_loss([self.job.processes[rank] for rank in ranks], has_died=False)
        if not calls:
            return []
        call = calls[0]
        missed = call.place
        if call.is_transfer:
            own = "send" if call.name == "receive" else "receive"
            missed = f'its {own} in group "{call.member.group_name}"'
        waiting = sum(rank not in ranks for rank in self.waits.calls)
        effect = (
            f"{count(waiting, 'other rank')} waited, for up to {self.waits.seconds(call):.1f} s"
            + (f"; that call is{_at(call)}" if call.site else "")
        )
        if process is None:
            return [f"{who} {self.absent}, and {missed} waits: dead, frozen or cut off", effect]
        own_member = self.job.group_of(call.member).get(process.rank)
        if own_member and own_member.closed and not own_member.error:
            return [f"{who} left the job without making {missed}", *_last_seen(process)]
        lines = [f"{who} did not make {missed}"]
        if any(call.state == "queued" and call.memory == "cuda" for call in process.operations):
            lines.append("its stream has not reached the CUDA calls that it has enqueued")
        elif process.record.main_thread:
            lines.append(f"its main thread is at {process.record.main_thread}")
        return [*lines, effect] if waiting else lines

    def first_error(self) -> list[str]:
        if self.first and not (self.got_sigterm and self.first.error_time > self.end):
            return [f'group "{self.first.group_name}" failed first: {self.first.error}']
        return []


def _last_success(process: Process) -> float:
    done = (call for call in reversed(process.operations) if call.state == "done" and call.number)
    return next((call.began for call in done), 0.0)


def _difference(call: Operation, other: Operation) -> str:
    """Its arguments, but for those that the other call has too."""
    if call.is_rejected or other.is_rejected:
        return "good arguments" if other.is_rejected else call.signature
    own = {key: value for key, value in call.arguments.items() if other.arguments.get(key) != value}
    return " and ".join(
        count(value, "element")
        if key == "count"
        else str(value)
        if key == "dtype"
        else f"{key} {value}"
        for key, value in (own or call.arguments).items()
    )


def _contrast(call: Operation, other: Operation) -> str:
    """Different collectives are told apart by name, and their arguments would only distract."""
    arguments = f" with {_difference(call, other)}" if call.name == other.name else ""
    return f"{call.title}{arguments}{_at(call)}"


def _at(call: Operation) -> str:
    return f" at {call.site}" if call.site else ""


def _site(call: Operation) -> list[str]:
    return [f"at {call.site}"] if call.site else []


def _last_seen(process: Process) -> list[str]:
    calls = [call for call in process.operations if call.state != "queued"]
    return [f"its last recorded call is {calls[-1].place}{_at(calls[-1])}"] if calls else []
