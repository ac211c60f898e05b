"""What the records show of each group: the detail that follows a verdict's root cause."""

import time
from collections import defaultdict
from collections.abc import Iterator

from accl.diagnose.jobs import Group, Job
from accl.diagnose.records import MEMORIES, Member, innermost
from accl.diagnose.waits import is_known_at

MOST_LINES = 12  # For each group.

Finding = tuple[int, str]  # A rank, and what is to be said of it.


def describe(job: Job, group: Group) -> list[str]:
    """Empty if no rank of the group is missing, waits or has failed."""
    view = _View(job, group)
    lines = view.lines()
    return [view.heading(), *(f"  {line}" for line in lines)] if lines else []


def as_local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(max(seconds, 0)))


class _View:
    def __init__(self, job: Job, group: Group) -> None:
        self.job = job
        self.all = dict(sorted(group.items()))
        self.newest = max(group.values(), key=lambda member: member.record.time)
        dead = {rank for member in group.values() for rank in member.dead}
        # A failure or a close is final, so only a running rank's record can be out of date.
        self.members = {
            rank: member
            for rank, member in self.all.items()
            if member.error or member.closed or self.is_current(member, dead)
        }

    def is_current(self, member: Member, dead: set[int]) -> bool:
        """A journal lags, so a rank that is killed in mid-run leaves it at some earlier call."""
        process = self.job.processes[member.rank]
        is_outlived = member.rank in dead or process.time < (self.job.first_sigterm or 0)
        was_killed = is_outlived and process.is_live and not process.sigterm
        lags = any(member.begun[memory] < self.newest.begun[memory] for memory in MEMORIES)
        return not (self.job.is_stale(process) or (was_killed and lags and member.unfinished))

    def heading(self) -> str:
        return (
            f'group "{self.newest.group_name}" at {as_local_time(self.newest.record.time)}, with '
            f"records of {len(self.all)} of its {len(self.newest.ranks)} ranks:"
        )

    def lines(self) -> list[str]:
        errors = [(rank, f"failed with: {m.error}") for rank, m in self.members.items() if m.error]
        waiting = list(self.waiting())
        # Ranks that closed a group long ago no longer list it, or wrote nothing at all.
        still_open = not any(member.closed for member in self.members.values())
        missing = list(self.missing()) if still_open or errors or waiting else []
        kinds = [missing, list(self.disagreeing()), list(self.behind()), waiting, errors]
        lines = [line for findings in kinds for line in self.gathered(findings)]
        return lines + (self.heard() if missing else [])

    def heard(self) -> list[str]:
        """A rank that dumped has asked the others, and so knows more of those with no record."""
        for rank, member in self.members.items():
            if member.verdict:
                told = member.verdict.splitlines()[:MOST_LINES]
                return [f"when rank {rank} asked the others:", *(f"  {line}" for line in told)]
        return []

    def missing(self) -> Iterator[Finding]:
        for rank in self.newest.ranks:
            if rank not in self.all:
                yield rank, "left no record (dead, frozen, cut off, gone, or on another disk)"
            elif rank not in self.members:
                yield rank, "left only an earlier record (dead, frozen or cut off since)"

    def disagreeing(self) -> Iterator[Finding]:
        calls: dict[tuple[str, int], dict[int, tuple[str, str]]] = defaultdict(dict)
        for rank, member in self.members.items():
            for call in member.unfinished:
                if call.number is not None:
                    made = f"made {call} with {call.signature}"
                    calls[call.memory, call.number][rank] = made, _at(call.site)
        for ranks in calls.values():
            if len({made for made, _ in ranks.values()}) > 1:
                yield from ((rank, made + site) for rank, (made, site) in ranks.items())

    def behind(self) -> Iterator[Finding]:
        named = set()
        calls = [call for member in self.members.values() for call in member.unfinished]
        for memory in MEMORIES:
            numbered = [call for call in calls if call.memory == memory]
            if not numbered:
                continue
            front = max(numbered, key=lambda call: (call.number or 0, -call.began))
            for rank, member in self.members.items():
                is_behind = member.begun[memory] < (front.number or 0)
                if is_behind and is_known_at(self.job, member, front.began):
                    named.add(rank)
                    last = _last(member, memory)
                    yield rank, f"behind, has not begun {front} (last: {last}); {_doing(member)}"
        for call in calls:
            other = None if call.peer is None or call.peer in named else self.members.get(call.peer)
            if other and is_known_at(self.job, other, call.began):
                named.add(other.rank)
                if not any(own.is_transfer for own in other.unfinished):
                    yield other.rank, f"behind, has posted no send or receive; {_doing(other)}"

    def waiting(self) -> Iterator[Finding]:
        calls = [(rank, call) for rank, m in self.members.items() for call in m.unfinished[:2]]
        longest: dict[str, float] = defaultdict(float)
        for _, call in calls:
            longest[str(call)] = max(longest[str(call)], call.seconds)
        for rank, call in calls:
            yield rank, f"waiting in {call} for up to {longest[str(call)]:.1f} s{_at(call.site)}"

    def gathered(self, findings: list[Finding]) -> list[str]:
        """One line for all the ranks of which the same is said, the rarest first."""
        ranks_by_text: dict[str, set[int]] = defaultdict(set)
        for rank, text in findings:
            ranks_by_text[text].add(rank)
        rows = sorted(ranks_by_text.items(), key=lambda row: (len(row[1]), min(row[1])))
        lines = [f"{self.job.name(ranks)}: {text}" for text, ranks in rows[:MOST_LINES]]
        return lines + [f"and {len(rows) - MOST_LINES} more"] * (len(rows) > MOST_LINES)


def _at(site: str) -> str:
    return f", at {innermost(site)}" if site else ""


def _last(member: Member, memory: str) -> str:
    number = member.begun[memory]
    same = (call for call in member.operations if (call.memory, call.number) == (memory, number))
    return str(next(same, f"#{number}" if number else "none"))


def _doing(member: Member) -> str:
    if member.unfinished:
        return f"still in {member.unfinished[0]}"
    for other in member.record.members:
        if not other.closed and other.unfinished:
            return f'now in {other.unfinished[0]} in group "{other.group_name}"'
    if any(call.state == "queued" for call in member.operations):
        return "its stream has not reached the CUDA calls that it has enqueued"
    if member.closed:
        return "has closed the group"
    place = member.record.main_thread
    return f"now in no call, at {place}" if place else "now in no call"
