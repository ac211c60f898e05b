"""A rank's record of operations, as read from a dump, a journal or the rank itself."""

import contextlib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from accl import _files
from accl._ranks import MOST_RANKS
from accl.errors import InvalidArgumentError

VERSION = 2
JOURNAL_VERSION = 1
MEMORIES = ("host", "cuda")
UNFINISHED = ("running", "failed")
BETWEEN_FRAMES = ", from "
_SIGNATURE = ("count", "dtype", "op", "root", "compression")
_ORDERS = 2**24  # A call's `order` wraps round.

Value = TypeVar("Value")


@dataclass(slots=True, eq=False)
class Operation:
    member: "Member"
    name: str
    memory: str
    state: str
    number: int | None  # None for a send or a receive, and while it is queued.
    order: int | None  # Among the rank's calls, as its program made them. A batch shares one.
    local_peer: int | None
    tag: int | None
    began: float
    ended: float  # Or the record's time.
    arguments: dict[str, Any]  # Those that all ranks must agree on.
    is_rejected: bool
    is_awaited: bool
    site: str

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    @property
    def is_transfer(self) -> bool:
        return self.tag is not None

    @property
    def peer(self) -> int | None:
        return None if self.local_peer is None else self.member.ranks[self.local_peer]

    @property
    def signature(self) -> str:
        if self.is_rejected:
            return "arguments that it rejected"
        return ", ".join(f"{key} {value}" for key, value in self.arguments.items())

    @property
    def title(self) -> str:
        """It names no rank."""
        name = f"CUDA {self.name}" if self.memory == "cuda" else self.name
        return name if self.number is None else f"{name} #{self.number}"

    @property
    def place(self) -> str:
        return f'{self.title} in group "{self.member.group_name}"'

    def __str__(self) -> str:
        if not self.is_transfer:
            return self.title
        peer = "any rank" if self.peer is None else f"rank {self.peer}"
        return f"{self.title} {'to' if self.name == 'send' else 'from'} {peer} with tag {self.tag}"


@dataclass(eq=False)
class Member:
    """What one rank says of one group. But for `index`, ranks are global ones."""

    group_id: str
    group_name: str
    index: int
    ranks: Sequence[int]
    closed: bool
    begun: dict[str, int]  # The number of its last collective, by memory.
    error: str
    error_kind: str
    error_time: float
    culprits: list[int]
    dead: list[int]
    left_after: str
    verdict: str
    addresses: list[str]  # Every rank's host and pid, or empty.
    record: "Record"
    operations: list[Operation] = field(default_factory=list)

    @property
    def rank(self) -> int:
        return self.ranks[self.index]

    @functools.cached_property
    def unfinished(self) -> list[Operation]:
        return [operation for operation in self.operations if operation.state in UNFINISHED]


@dataclass(frozen=True)
class Peer:
    """A rank's totals for one other."""

    rank: int
    wait_seconds: float
    link_bytes: float
    link_seconds: float


@dataclass(eq=False)
class Record:
    version: int
    time: float
    rank: int
    host: str
    pid: int
    process: str  # These two are empty in version 1.
    clock: str
    main_thread: str
    is_live: bool  # It was renewed for as long as the rank ran.
    calls: float  # These two are totals.
    bytes: float
    peers: list[Peer]
    sigterm: float | None = None
    members: list[Member] = field(default_factory=list)

    @property
    def address(self) -> str:
        return f"host {self.host}, pid {self.pid}"

    @functools.cached_property
    def endings(self) -> dict[tuple[str, str, int], float]:
        """When each collective succeeded, by group, memory and number."""
        return {
            (member.group_id, call.memory, call.number): call.ended
            for member in self.members
            for call in member.operations
            if call.state == "done" and call.number
        }

    def shift(self, seconds: float) -> None:
        self.time += seconds
        if self.sigterm is not None:
            self.sigterm += seconds
        for member in self.members:
            member.error_time += seconds
            for call in member.operations:
                call.began += seconds
                call.ended += seconds


def innermost(site: str) -> str:
    return site.partition(BETWEEN_FRAMES)[0]


def load(path: Path) -> Record:
    text = _files.read_text(path)
    return _from_journal(text) if path.suffix == ".journal" else parse(_files.parse_json(text))


def parse(document: Any) -> Record:
    if not isinstance(document, dict) or document.get("format") != "accl-record":
        raise InvalidArgumentError("it is not a record of ACCL's")
    if document.get("version") != 1:
        _files.check_version(document.get("version"), VERSION)
    stats = _optional(document, "stats", dict) or {}
    totals = _optional(stats, "calls", list) or []
    record = Record(
        version=document["version"],
        time=_seconds(document, "time"),
        rank=0,
        host=_get(document, "host", str),
        pid=_get(document, "pid", int),
        process=_optional(document, "process", str) or "",
        clock=_optional(document, "clock", str) or "",
        main_thread=_optional(document, "main_thread", str) or "",
        is_live=document.get("reason") == "live",
        calls=sum(_amount(row, "calls") for row in totals),
        bytes=sum(_amount(row, "bytes") for row in totals),
        peers=[_peer(row) for row in _optional(stats, "peers", list) or []],
    )
    members = [_member(group, record) for group in _get(document, "groups", list)]
    record.members = [member for member in members if member.ranks]  # The others never formed.
    by_id = {member.group_id: member for member in record.members}
    sites = _optional(document, "sites", dict) or {}
    for entry in _get(document, "operations", list):
        if member := by_id.get(_get(entry, "group", str)):
            member.operations.append(_operation(entry, member, sites))
    if record.version == 1:
        for member in record.members:
            _correct_begun(member)
    _unwrap_orders([call for member in record.members for call in member.operations])
    largest = max(record.members, key=lambda member: len(member.ranks), default=None)
    rank = _optional(document, "rank", int)
    record.rank = rank if rank is not None else largest.rank if largest else 0
    return record


def _from_journal(text: str) -> Record:
    lines = []
    for line in re.findall(r"[^\0\n]+", text):
        # Lines are overwritten in place, which leaves the scraps of longer ones.
        with contextlib.suppress(InvalidArgumentError):
            if isinstance(value := _files.parse_json(line), dict):
                lines.append(value)
    if not lines or lines[0].get("format") != "accl-journal":
        raise InvalidArgumentError("it is not a journal of ACCL's")
    _files.check_version(lines[0].get("version"), JOURNAL_VERSION)
    states = [line for line in lines if "record" in line and line.get("serial") == line.get("end")]
    if not states:
        raise InvalidArgumentError("its rank ended before it had written anything")
    document = _get(max(states, key=lambda line: _get(line, "serial", int)), "record", dict)
    recorded = _get(document, "recorded", int)
    ended = {_get(line, "index", int): line for line in lines if "index" in line}
    kept = [ended[index] for index in sorted(ended) if index < recorded]
    record = parse(document | {"operations": kept + _get(document, "operations", list)})
    for line in lines:
        if "sigterm_ns" in line:
            record.sigterm = _amount(line, "sigterm_ns") / 1e9
    return record


def _get(entry: Any, key: str, kind: type[Value]) -> Value:
    value = entry.get(key) if isinstance(entry, dict) else None
    if type(value) is not kind:
        raise InvalidArgumentError(f'"{key}" is missing, or is not of type {kind.__name__}')
    return value


def _optional(entry: dict[str, Any], key: str, kind: type[Value]) -> Value | None:
    return None if entry.get(key) is None else _get(entry, key, kind)


def _seconds(entry: dict[str, Any], key: str) -> float:
    value = entry.get(key)
    if not isinstance(value, int | float) or not 0 <= value < 1e12:
        raise InvalidArgumentError(f'"{key}" is missing, or is not a time')
    return value


def _amount(entry: Any, key: str) -> float:
    value = entry.get(key, 0) if isinstance(entry, dict) else None
    if not isinstance(value, int | float) or not 0 <= value < 1e30:
        raise InvalidArgumentError(f'"{key}" is not an amount')
    return value


def _ranks(entry: dict[str, Any], key: str) -> list[int]:
    ranks = _optional(entry, key, list) or []
    if not all(type(rank) is int and 0 <= rank < 2**31 for rank in ranks):
        raise InvalidArgumentError(f'"{key}" is not a list of ranks')
    return ranks


def _peer(row: Any) -> Peer:
    waits = _amount(row, "collective_wait_seconds") + _amount(row, "transfer_wait_seconds")
    link = _amount(row, "link_bytes"), _amount(row, "link_seconds")
    return Peer(_get(row, "rank", int), waits, *link)


def _member(group: Any, record: Record) -> Member:
    rank, size = _get(group, "rank", int), _get(group, "size", int)
    ranks = _ranks(group, "global_ranks")
    if not (0 <= rank < size <= MOST_RANKS or rank == size == 0) or len(ranks) not in (0, size):
        raise InvalidArgumentError(f"it claims to be of rank {rank} in a group of {size}")
    return Member(
        group_id=_get(group, "id", str),
        group_name=_get(group, "name", str),
        index=rank,
        ranks=ranks or range(size),
        closed=_get(group, "closed", bool),
        begun={memory: _get(_get(group, "begun", dict), memory, int) for memory in MEMORIES},
        error=_optional(group, "error", str) or "",
        error_kind=_optional(group, "error_kind", str) or "",
        error_time=_seconds(group, "error_time") if "error_time" in group else record.time,
        culprits=_ranks(group, "culprits"),
        dead=_ranks(group, "dead"),
        left_after=_optional(group, "left_after", str) or "",
        verdict=_optional(group, "verdict", str) or "",
        addresses=[
            f"host {_get(one, 'host', str)}, pid {_get(one, 'pid', int)}"
            for one in _get(group, "members", list)
        ],
        record=record,
    )


def _operation(entry: dict[str, Any], member: Member, sites: dict[str, Any]) -> Operation:
    now = member.record.time
    began, ended = (now if entry.get(k) is None else _seconds(entry, k) for k in ("began", "ended"))
    if (memory := _get(entry, "memory", str)) not in MEMORIES:
        raise InvalidArgumentError(f'"memory" is {memory!r:.40}, and must be host or cuda')
    peer = _optional(entry, "peer", int)
    if peer is not None and not 0 <= peer < len(member.ranks):
        raise InvalidArgumentError(f"it names a peer outside a group of {len(member.ranks)}")
    arguments = {key: entry[key] for key in _SIGNATURE if key in entry}
    if "global_root" in entry:
        arguments["root"] = entry["global_root"]
    return Operation(
        member=member,
        name=_get(entry, "operation", str),
        memory=memory,
        state=_get(entry, "state", str),
        number=_optional(entry, "number", int),
        order=_optional(entry, "order", int),
        local_peer=peer,
        tag=_optional(entry, "tag", int),
        began=began,
        ended=ended,
        arguments=arguments,
        is_rejected=bool(entry.get("rejected")),
        is_awaited=not entry.get("unawaited"),
        site=_optional(sites, _optional(entry, "site", str) or "", str) or "",
    )


def _correct_begun(member: Member) -> None:
    """After a failure, version 1 may give the number of an earlier collective as the last."""
    for call in member.operations:
        if call.state in ("done", *UNFINISHED):
            member.begun[call.memory] = max(member.begun[call.memory], call.number or 0)


def _unwrap_orders(calls: list[Operation]) -> None:
    ordered = [call for call in calls if call.order is not None]
    lowest = (max(ordered, key=lambda call: call.began).order or 0) - _ORDERS // 2 if ordered else 0
    for call in ordered:
        call.order = lowest + ((call.order or 0) - lowest) % _ORDERS
