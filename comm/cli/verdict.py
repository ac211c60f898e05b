"""`accl verdict`: who was behind, by the records that a job's ranks have written."""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from accl._ranks import name_ranks
from accl._text import count, printable
from accl.cli import dump_files, records
from accl.cli.records import MEMORIES, Member

MOST_LINES = 12  # For each group.
# A rank's record may be left from an earlier dump. This is longer than a dump takes.
STALE_SECONDS = 8.0

Finding = tuple[int, str]  # A rank, and what is to be said of it.


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "say who was behind, from the records in ACCL_DUMP_DIR"
    parser = subparsers.add_parser("verdict", help=summary, description=summary)
    parser.add_argument(
        "paths", metavar="FOLDER", nargs="+", type=Path, help="a folder of records, or one record"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    paths = dump_files.find(arguments.paths, "record", "ACCL_DUMP_DIR")
    for line in judge(dump_files.load_all(paths, "record", records.load)):
        print(printable(line))


def judge(loaded: Iterable[records.Record]) -> Iterator[str]:
    """The lines of the verdict. Groups come in the order of their records' times."""
    members: dict[tuple[str, int], dict[int, Member]] = defaultdict(dict)
    for record in sorted(loaded, key=lambda record: record.time):
        for member in record.members:
            members[member.group_id, member.size][member.rank] = member
    quiet = 0
    for ranks in members.values():
        group = _Group(ranks)
        if lines := group.lines():
            yield group.heading()
            yield from (f"  {line}" for line in lines)
        else:
            quiet += 1
    if quiet == len(members):
        yield "no rank is behind, none waits in a call, and no group has failed"
    elif quiet:
        yield f"in {count(quiet, 'other group')}, no rank waits"


class _Group:
    def __init__(self, members: dict[int, Member]) -> None:
        self.all = dict(sorted(members.items()))
        leader = max(members.values(), key=lambda m: (sum(m.begun.values()), m.record.time))
        self.skews = {rank: _skew(member, leader) for rank, member in members.items()}
        self.newest = max(members.values(), key=self.written)
        # A failure or a close is final, so only a running rank's record can be out of date.
        self.members = {
            rank: member
            for rank, member in self.all.items()
            if member.error or member.closed or self.age(member) < STALE_SECONDS
        }

    def written(self, member: Member) -> float:
        return member.record.time - self.skews[member.rank]

    def age(self, member: Member) -> float:
        return self.written(self.newest) - self.written(member)

    def is_known_at(self, member: Member, moment: float) -> bool:
        """Ranks do not write at one instant, and a moving job's may have caught up in between."""
        return bool(member.error) or member.closed or self.written(member) >= moment

    def heading(self) -> str:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.newest.record.time))
        return (
            f'group "{self.newest.group_name}" at {when}, with records of {len(self.all)} of its '
            f"{self.newest.size} ranks:"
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
        for rank in range(self.newest.size):
            if rank not in self.all:
                yield rank, "left no record (dead, frozen, cut off, gone, or on another disk)"
            elif rank not in self.members:
                yield rank, "left only a record of an earlier dump (dead, frozen or cut off since)"

    def disagreeing(self) -> Iterator[Finding]:
        """Calls that differ never succeed, so only unfinished ones need comparing."""
        calls: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
        for rank, member in self.members.items():
            for call in member.unfinished():
                if call.number is not None:
                    calls[call.memory, call.number][rank] = f"made {call} with {call.signature}"
        for made in calls.values():
            if len(set(made.values())) > 1:
                yield from made.items()

    def behind(self) -> Iterator[Finding]:
        named = set()
        calls = [
            (call, call.began - self.skews[rank])
            for rank, member in self.members.items()
            for call in member.unfinished()
        ]
        for memory in MEMORIES:
            numbered = [(call, began) for call, began in calls if call.memory == memory]
            if not numbered:
                continue
            front, began = max(numbered, key=lambda pair: (pair[0].number or 0, -pair[1]))
            for rank, member in self.members.items():
                if member.begun[memory] < (front.number or 0) and self.is_known_at(member, began):
                    named.add(rank)
                    last = _last(member, memory)
                    yield rank, f"behind, has not begun {front} (last: {last}); {_doing(member)}"
        for call, began in calls:
            other = None if call.peer is None or call.peer in named else self.members.get(call.peer)
            if other and self.is_known_at(other, began):
                named.add(other.rank)
                if not any(own.is_transfer for own in other.unfinished()):
                    yield other.rank, f"behind, has posted no send or receive; {_doing(other)}"

    def waiting(self) -> Iterator[Finding]:
        calls = [(rank, call) for rank, m in self.members.items() for call in m.unfinished()[:2]]
        longest: dict[str, float] = defaultdict(float)
        for _, call in calls:
            longest[str(call)] = max(longest[str(call)], call.seconds)
        for rank, call in calls:
            yield rank, f"waiting in {call} for up to {longest[str(call)]:.1f} s"

    def gathered(self, findings: list[Finding]) -> list[str]:
        """One line for all the ranks of which the same is said, the rarest first."""
        ranks_by_text: dict[str, set[int]] = defaultdict(set)
        for rank, text in findings:
            ranks_by_text[text].add(rank)
        rows = sorted(ranks_by_text.items(), key=lambda row: (len(row[1]), min(row[1])))
        lines = [f"{self.name(sorted(ranks))}: {text}" for text, ranks in rows[:MOST_LINES]]
        return lines + [f"and {len(rows) - MOST_LINES} more"] * (len(rows) > MOST_LINES)

    def name(self, ranks: list[int]) -> str:
        if len(ranks) > 1:
            return name_ranks(ranks)
        (rank,) = ranks
        if rank in self.all:
            return f"rank {rank} ({self.all[rank].record.address})"
        listed = (m.addresses[rank] for m in self.all.values() if rank < len(m.addresses))
        return next((f"rank {rank} ({address})" for address in listed), f"rank {rank}")


def _skew(member: Member, leader: Member) -> float:
    """How far a rank's clock is ahead of the leader's. Ranks end a collective at about one time."""
    own, leaders = member.record.endings, leader.record.endings
    if gaps := [ended - leaders[call] for call, ended in own.items() if call in leaders]:
        return statistics.median(gaps)
    # No call succeeds until all have begun it, so this record is older than such a call's end.
    later = (
        member.record.time - call.ended
        for call in leader.operations
        if call.state == "done" and (call.number or 0) > member.begun[call.memory]
    )
    return max([0.0, *later])


def _last(member: Member, memory: str) -> str:
    number = member.begun[memory]
    same = (call for call in member.operations if (call.memory, call.number) == (memory, number))
    return str(next(same, f"#{number}" if number else "none"))


def _doing(member: Member) -> str:
    if calls := member.unfinished():
        return f"still in {calls[0]}"
    for other in member.record.members:
        if not other.closed and (calls := other.unfinished()):
            return f'now in {calls[0]} in group "{other.group_name}"'
    if any(call.state == "queued" for call in member.operations):
        return "its stream has not reached the CUDA calls that it has enqueued"
    return "has closed the group" if member.closed else "now in no call"
