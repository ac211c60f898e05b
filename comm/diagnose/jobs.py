"""Sorts records into jobs, and puts each job's on one clock and one numbering of ranks."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from accl._ranks import name_ranks
from accl.diagnose.records import Member, Operation, Record

# A rank is silent if its record is this much older than others. A live record is renewed several
# times a second, and a dump may take this long to go round.
STALE_LIVE_SECONDS = 2.0
STALE_SECONDS = 8.0
RECOVERY_SECONDS = 10.0  # A failure is past once ranks have gone on for so long.

Group = dict[int, Member]  # By global rank, of those that left a record.


@dataclass(eq=False)
class Process:
    """All that one rank has left."""

    record: Record  # Its newest.
    members: list[Member]  # For each group, from the newest record that has it.
    sigterm: float | None
    is_live: bool

    @property
    def rank(self) -> int:
        return self.record.rank

    @property
    def time(self) -> float:
        """When it was last known to run."""
        return max(self.record.time, self.sigterm or 0)

    @property
    def has_left(self) -> bool:
        return all(member.closed for member in self.members)

    @property
    def left_after(self) -> str:
        """The program's own error. Under torch, that is the reason for aborting its groups."""
        for member in self.members:
            is_own_abort = member.error_kind == "aborted" and member.culprits == [self.rank]
            reason = member.error.partition("): ")[2] if is_own_abort else member.left_after
            if reason.startswith("leaving after "):
                return reason.removeprefix("leaving after ")
        return next((member.left_after for member in self.members if member.left_after), "")

    @functools.cached_property
    def operations(self) -> list[Operation]:
        """In the order in which they began."""
        calls = (call for member in self.members for call in member.operations)
        return sorted(calls, key=lambda call: call.began)


class Job:
    def __init__(self, records: list[Record]) -> None:
        _line_up_clocks(records)
        records = sorted(records, key=lambda record: record.time)
        by_process: dict[Hashable, list[Record]] = defaultdict(list)
        for record in records:
            by_process[_process_key(record)].append(record)
        # A rank that was replaced is known by its last process.
        processes = sorted(map(_as_process, by_process.values()), key=lambda one: one.time)
        self.processes = dict(sorted({process.rank: process for process in processes}.items()))
        self.time = processes[-1].time
        members = [member for process in processes for member in process.members]
        _renumber(members)
        self.groups: dict[str, Group] = defaultdict(dict)
        for member in members:
            self.groups[_group_key(member)][member.rank] = member

    @functools.cached_property
    def ranks(self) -> set[int]:
        """With those that left no record."""
        return {rank for group in self.groups.values() for rank in next(iter(group.values())).ranks}

    @functools.cached_property
    def first_sigterm(self) -> float | None:
        return min((p.sigterm for p in self.processes.values() if p.sigterm), default=None)

    def group_of(self, member: Member) -> Group:
        return self.groups[_group_key(member)]

    def is_stale(self, process: Process) -> bool:
        """Whether it had stopped writing well before the others did."""
        limit = STALE_LIVE_SECONDS if process.is_live else STALE_SECONDS
        return not process.has_left and self.time - process.time >= limit

    def name(self, ranks: Iterable[int]) -> str:
        """As "rank 3 (host b, pid 911)", or "ranks 0-2"."""
        listed = sorted(set(ranks))
        if len(listed) == 1 and (address := self._address(listed[0])):
            return f"rank {listed[0]} ({address})"
        return name_ranks(listed)

    def _address(self, rank: int) -> str:
        if rank in self.processes:
            return self.processes[rank].record.address
        for process in self.processes.values():
            for member in process.members:
                if rank in member.ranks and len(member.addresses) == len(member.ranks):
                    return member.addresses[member.ranks.index(rank)]
        return ""


def sort_into_jobs(records: Iterable[Record]) -> list[Job]:
    """The latest first. Records belong together if they share a group, so restarts stay apart."""
    linked: dict[Hashable, list[Record]] = defaultdict(list)
    unsorted = dict.fromkeys(record for record in records if record.members)
    for record in unsorted:
        for key in _links(record):
            linked[key].append(record)
    jobs = []
    while unsorted:
        found = [unsorted.popitem()[0]]
        for record in found:
            for key in _links(record):
                fresh = [other for other in linked.pop(key, []) if other in unsorted]
                found += fresh
                for other in fresh:
                    unsorted.pop(other, None)
        jobs.append(Job(found))
    return sorted(jobs, key=lambda job: -job.time)


def _group_key(member: Member) -> str:
    return f"{member.group_id}/{len(member.ranks)}"


def _process_key(record: Record) -> Hashable:
    """Its groups may be on several threads, each with a record. A restart may reuse its pid."""
    return (record.process, record.rank) if record.process else record


def _links(record: Record) -> list[Hashable]:
    return [_process_key(record), *map(_group_key, record.members)]


def _as_process(records: list[Record]) -> Process:
    members: dict[str, Member] = {}
    for record in records:
        for member in record.members:
            # Only a dump has what the other ranks answered.
            old = members.get(member.group_id)
            if old and not member.verdict and record.time - old.record.time < STALE_SECONDS:
                member.verdict = old.verdict
            members[member.group_id] = member
    sigterm = max((record.sigterm for record in records if record.sigterm), default=None)
    return Process(records[-1], list(members.values()), sigterm, any(r.is_live for r in records))


def _renumber(members: list[Member]) -> None:
    """Version 1 has no global ranks, and a group in which they clash has numbers of its own."""
    groups: dict[str, list[Member]] = defaultdict(list)
    for member in members:
        groups[_group_key(member)].append(member)
    largest = max(members, key=lambda member: (len(member.ranks), len(member.addresses)))
    by_address = {address: rank for rank, address in enumerate(largest.addresses)}
    for group in groups.values():
        ranks = list(group[0].ranks)
        if group[0].record.version == 1 and len(ranks) < len(largest.ranks):
            listed = max((member.addresses for member in group), key=len)
            for index, address in enumerate(listed[: len(ranks)]):
                ranks[index] = by_address.get(address, index)
        for member in group:
            ranks[member.index] = member.record.rank
        for member in group:
            member.ranks = ranks


def _line_up_clocks(records: list[Record]) -> None:
    """Ranks end a collective at about one time, which tells how far apart their clocks are."""

    def clock(member: Member) -> Hashable:
        return member.record.clock or member.record

    groups: dict[str, list[Member]] = defaultdict(list)
    for record in records:
        for member in record.members:
            groups[_group_key(member)].append(member)
    ordered = sorted(groups.values(), key=len, reverse=True)
    for group in ordered:
        group.sort(
            key=lambda member: (sum(member.begun.values()), member.record.time), reverse=True
        )
    ahead: dict[Hashable, float] = {clock(ordered[0][0]): 0.0}
    for estimate in (_measured_skew, _least_skew):
        count = 0
        while count != len(ahead):
            count = len(ahead)
            for group in ordered:
                anchor = next((member for member in group if clock(member) in ahead), None)
                for member in group:
                    if anchor is None or clock(member) in ahead:
                        continue
                    if (skew := estimate(member, anchor)) is not None:
                        ahead[clock(member)] = ahead[clock(anchor)] + skew
    for record in records:
        if skew := ahead.get(record.clock or record):
            record.shift(-skew)


def _measured_skew(member: Member, anchor: Member) -> float | None:
    own, theirs = member.record.endings, anchor.record.endings
    gaps = [ended - theirs[call] for call, ended in own.items() if call in theirs]
    return statistics.median(gaps) if gaps else None


def _least_skew(member: Member, anchor: Member) -> float:
    """No call succeeds until all have begun it, so this record is older than such a call's end."""
    later = (
        member.record.time - call.ended
        for call in anchor.operations
        if call.state == "done" and (call.number or 0) > member.begun[call.memory]
    )
    return max([0.0, *later])
