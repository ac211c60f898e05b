"""A rank's record of operations, as read from its file."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from accl import _files
from accl._ranks import MOST_RANKS
from accl.errors import InvalidArgumentError

VERSION = 1
MEMORIES = ("host", "cuda")
UNFINISHED = ("running", "failed")
_SIGNATURE = ("count", "dtype", "op", "root", "compression")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Operation:
    name: str
    memory: str
    state: str
    number: int | None  # None for a send or a receive, and while it is queued.
    peer: int | None
    tag: int | None
    began: float
    ended: float  # Or the record's time.
    signature: str

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    @property
    def is_transfer(self) -> bool:
        return self.tag is not None

    def __str__(self) -> str:
        name = f"CUDA {self.name}" if self.memory == "cuda" else self.name
        if self.is_transfer:
            peer = "any rank" if self.peer is None else f"rank {self.peer}"
            return f"{name} {'to' if self.name == 'send' else 'from'} {peer} with tag {self.tag}"
        return name if self.number is None else f"{name} #{self.number}"


@dataclass
class Member:
    """What one rank says of one group."""

    group_id: str
    group_name: str
    rank: int
    size: int
    closed: bool
    begun: dict[str, int]  # The number of its last collective, by memory.
    error: str
    verdict: str
    addresses: list[str]  # Every rank's host and pid, or empty.
    record: "Record"
    operations: list[Operation] = field(default_factory=list)

    def unfinished(self) -> list[Operation]:
        return [operation for operation in self.operations if operation.state in UNFINISHED]


@dataclass
class Record:
    time: float
    address: str
    members: list[Member] = field(default_factory=list)

    @functools.cached_property
    def endings(self) -> dict[tuple[str, str, int], float]:
        """When each collective succeeded, by group, memory and number."""
        return {
            (member.group_id, call.memory, call.number): call.ended
            for member in self.members
            for call in member.operations
            if call.state == "done" and call.number
        }


def load(path: Path) -> Record:
    document = _files.parse_json(_files.read_text(path))
    if not isinstance(document, dict) or document.get("format") != "accl-record":
        raise InvalidArgumentError("it is not a record of ACCL's")
    _files.check_version(document.get("version"), VERSION)
    record = Record(_seconds(document, "time"), _address(document))
    members = [_member(group, record) for group in _get(document, "groups", list)]
    by_id = {member.group_id: member for member in members}
    for entry in _get(document, "operations", list):
        if member := by_id.get(_get(entry, "group", str)):
            member.operations.append(_operation(entry, record.time))
    record.members = [member for member in members if member.size]  # The others never formed.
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


def _address(entry: Any) -> str:
    return f"host {_get(entry, 'host', str)}, pid {_get(entry, 'pid', int)}"


def _member(group: Any, record: Record) -> Member:
    rank, size = _get(group, "rank", int), _get(group, "size", int)
    if not (0 <= rank < size <= MOST_RANKS or rank == size == 0):
        raise InvalidArgumentError(f"it claims to be of rank {rank} in a group of {size}")
    return Member(
        group_id=_get(group, "id", str),
        group_name=_get(group, "name", str),
        rank=rank,
        size=size,
        closed=_get(group, "closed", bool),
        begun={memory: _get(_get(group, "begun", dict), memory, int) for memory in MEMORIES},
        error=_optional(group, "error", str) or "",
        verdict=_optional(group, "verdict", str) or "",
        addresses=[_address(member) for member in _get(group, "members", list)],
        record=record,
    )


def _operation(entry: dict[str, Any], now: float) -> Operation:
    began, ended = (now if entry.get(k) is None else _seconds(entry, k) for k in ("began", "ended"))
    if (memory := _get(entry, "memory", str)) not in MEMORIES:
        raise InvalidArgumentError(f'"memory" is {memory!r:.40}, and must be host or cuda')
    signature = ", ".join(f"{key} {entry[key]}" for key in _SIGNATURE if key in entry)
    return Operation(
        name=_get(entry, "operation", str),
        memory=memory,
        state=_get(entry, "state", str),
        number=_optional(entry, "number", int),
        peer=_optional(entry, "peer", int),
        tag=_optional(entry, "tag", int),
        began=began,
        ended=ended,
        signature="arguments that it rejected" if entry.get("rejected") else signature,
    )
