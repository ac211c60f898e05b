"""A rank's record as a dump of torch's flight recorder, which `torchfrtrace` reads."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from accl.diagnose.records import BETWEEN_FRAMES, Member, Operation, Record

VERSION = "2.10"
# The analyser refuses any backend that it does not know.
BACKEND = "nccl"
_STATES = {"queued": "scheduled", "running": "started", "failed": "started", "cancelled": "started"}
_DTYPES = {
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "Float",
    "float64": "Double",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}


def convert(records: Iterable[Record], most_entries: int | None = None) -> dict[str, Any]:
    """`records` are those of one process, in any order."""
    members = {m.group_id: m for r in sorted(records, key=lambda r: r.time) for m in r.members}
    calls = [call for member in members.values() for call in member.operations]
    calls.sort(key=lambda call: (call.member.record.process, call.order or 0, call.began))
    config: dict[str, dict[str, str]] = {}
    status: dict[str, dict[str, int]] = {}
    transfers: Counter[str] = Counter()
    numbers: dict[str, int] = {}
    entries: list[dict[str, Any]] = []
    for call in calls:
        if call.is_transfer and call.local_peer is None:
            continue  # The format has no receive from any rank.
        group = _group_name(call.member, call.memory)
        ranks = str(list(call.member.ranks))
        config.setdefault(group, {"name": group, "desc": call.member.group_name, "ranks": ranks})
        if call.is_transfer:
            transfers[group] += 1
        else:  # One that is queued has no number yet.
            last = numbers.get(group, call.member.begun[call.memory])
            numbers[group] = call.number or last + 1
            own = status.setdefault(group, {"last_completed_collective": -1})
            own["last_enqueued_collective"] = numbers[group]
            own["last_started_collective"] = call.member.begun[call.memory]
            if call.state == "done":
                own["last_completed_collective"] = numbers[group]
        entry = _entry(call, group) | {
            "record_id": len(entries) if call.order is None else call.order,
            "op_id": len(entries),
            "pg_id": list(config).index(group),
            "collective_seq_id": numbers.get(group, 0),
            "p2p_seq_id": transfers[group],
        }
        entries.append(entry)
    return {
        "version": VERSION,
        "pg_config": config,
        "pg_status": {
            str(number): status[group] for number, group in enumerate(config) if group in status
        },
        "entries": entries[-most_entries:] if most_entries else entries,
    }


def _group_name(member: Member, memory: str) -> str:
    """Host and CUDA calls are numbered apart, so each kind passes for a group."""
    return f"{member.group_id}-{memory}"


def _entry(call: Operation, group: str) -> dict[str, Any]:
    """The record keeps a count of elements, so every tensor has one dimension."""
    member = call.member
    name = "all_gather" if call.name == "set_up" else call.name
    if call.name == "send":
        name = f"send {member.index}->{call.local_peer}"
    elif call.name == "receive":
        name = f"recv {member.index}<-{call.local_peer}"
    count = call.arguments.get("count", 0)
    whole = count * len(member.ranks) if isinstance(count, int) else count
    dtype = str(call.arguments.get("dtype"))
    dtypes = [_DTYPES.get(dtype, dtype.capitalize())]
    state = _STATES.get(call.state, "completed")
    began = int(call.began * 1e9)
    return {
        "process_group": (group, member.group_name),
        "profiling_name": f"{BACKEND}:{name}",
        "is_p2p": call.is_transfer,
        "input_sizes": [[whole if name in ("reduce_scatter", "scatter") else count]],
        "output_sizes": [[whole if name in ("all_gather", "gather") else count]],
        "input_dtypes": dtypes,
        "output_dtypes": dtypes,
        "state": state,
        "retired": call.state not in ("queued", "running"),
        "time_created_ns": began,
        "time_discovered_started_ns": None if state == "scheduled" else began,
        "time_discovered_completed_ns": int(call.ended * 1e9) if state == "completed" else None,
        "frames": [
            {"filename": found[1], "line": int(found[2]), "name": found[3]}
            for frame in call.site.split(BETWEEN_FRAMES)
            if (found := re.fullmatch(r"(.*):(-?\d{1,9}) in (.*)", frame))
        ],
    }
