"""The JSON of `accl topo --json`, which people keep and load again.

A reader ignores the keys that it does not know. VERSION rises only when an old one would misread.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from accl._files import check_version, parse_number
from accl.errors import InvalidArgumentError
from accl.topo.machine import Gpu, Link, Machine, Nic, NumaNode, ordered_links
from accl.topo.pci import parse_bus_id
from accl.topo.text import MAX_DEPTH, MAX_LANES, fault, quote

VERSION = 1


def to_json(machine: Machine) -> dict[str, Any]:
    return {
        "version": VERSION,
        "gpus": [
            {
                "index": gpu.index,
                **asdict(gpu),
                "nearest_nics": [nic.index for nic in machine.nearest_nics(gpu)],
            }
            for gpu in machine.gpus
        ],
        "nics": [{"index": nic.index, **asdict(nic)} for nic in machine.nics],
        "links": [
            {"kind": "nvswitch" if link.target is None else "nvlink", **asdict(link)}
            for link in machine.links
        ],
        "numa_nodes": [asdict(node) for node in machine.numa_nodes],
        "notes": machine.notes,
    }


def _is_whole(value: object) -> bool:
    return type(value) is int and 0 <= value < 10**9


def _are_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


_Form = tuple[str, Callable[[Any], object]]
_WHOLE: _Form = "a whole number", _is_whole
_TEXT: _Form = "a string", lambda value: isinstance(value, str)
_TEXTS: _Form = "a list of strings", _are_texts
_CPUS: _Form = (
    'a list such as "0-3,8"',
    lambda v: isinstance(v, str) and re.fullmatch("[0-9,-]*", v),
)
_DEVICE: dict[str, _Form] = {
    "index": _WHOLE,
    "bus_id": ("like 0000:07:00.0", lambda v: v == "" or (isinstance(v, str) and parse_bus_id(v))),
    "numa_node": _WHOLE,
    "pcie_path": (f"at most {MAX_DEPTH} strings", lambda v: _are_texts(v) and len(v) <= MAX_DEPTH),
    "pcie_generation": _WHOLE,
    "pcie_width": _WHOLE,
}
_LISTS: dict[str, dict[str, _Form]] = {
    "gpus": {**_DEVICE, "name": _TEXT, "uuid": _TEXT, "cpus": _CPUS},
    "nics": {
        **_DEVICE,
        "names": _TEXTS,
        "gbps": ("a speed", lambda value: type(value) in (int, float) and 0 < value < 10**9),
        "up": ("true or false", lambda value: isinstance(value, bool)),
    },
    "links": {
        "kind": ('"nvlink" or "nvswitch"', lambda value: value in ("nvlink", "nvswitch")),
        "source": _WHOLE,
        "target": _WHOLE,
        "lanes": (f"from 1 to {MAX_LANES}", lambda v: _is_whole(v) and 0 < v <= MAX_LANES),
    },
    "numa_nodes": {"index": _WHOLE, "cpus": _CPUS},
}
_REQUIRED = ("index", "kind", "source", "lanes")


def parse(lines: list[str], skipped: int) -> Machine:
    """From the object that starts after `skipped` lines."""
    top = _decode(lines, skipped)
    check_version(top.get("version", VERSION), VERSION)
    for key in ("version", "gpus"):
        if key not in top:
            raise InvalidArgumentError(f'it lacks the "{key}" of `accl topo --json`')
    gpus = tuple(Gpu(**fields) for fields in _entries(top, "gpus"))
    notes = top.get("notes") or []
    if not _are_texts(notes):
        raise InvalidArgumentError("notes must be a list of strings")
    return Machine(
        gpus,
        tuple(Nic(**fields) for fields in _entries(top, "nics")),
        ordered_links(_links(top, {gpu.index for gpu in gpus})),
        tuple(NumaNode(**fields) for fields in _entries(top, "numa_nodes")),
        tuple(notes),
    )


def _decode(lines: list[str], skipped: int) -> dict[str, Any]:
    text = "\n".join(lines[skipped:]).strip()
    try:
        top, end = json.JSONDecoder(parse_float=parse_number).raw_decode(text)
    except json.JSONDecodeError as error:
        what = "is cut off" if error.pos >= len(text) else f"is not valid: {error.msg}"
        raise fault(skipped + error.lineno, f"the JSON {what}") from None
    except (RecursionError, ValueError):
        raise InvalidArgumentError("the JSON is nested too deeply, or has a huge number") from None
    if second := re.compile(r'\{\s*"').search(text, end):
        line = skipped + text.count("\n", 0, second.start()) + 1
        raise fault(line, "a second object starts here; keep one machine in a file")
    return dict(top)


def _entries(top: dict[str, Any], name: str) -> Iterator[dict[str, Any]]:
    """The known fields of each entry in a list, checked. A null counts as left out."""
    entries = top.get(name, [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InvalidArgumentError(f"{name} must be a list of objects")
    indices = set()
    for place, entry in enumerate(entries):
        fields = {}
        for key, (form, fits) in _LISTS[name].items():
            value = entry.get(key)
            if value is None and key not in _REQUIRED:
                continue
            if not fits(value):
                found = quote(json.dumps(value)) if key in entry else "missing"
                raise InvalidArgumentError(f"{name}[{place}].{key} is {found}, and must be {form}")
            fields[key] = tuple(map(str.strip, value)) if isinstance(value, list) else value
        if "gbps" in fields:
            fields["gbps"] = float(entry["gbps"])
        if fields.get("bus_id"):
            fields["bus_id"] = parse_bus_id(entry["bus_id"])
        if (index := fields.get("index", place)) in indices:
            raise InvalidArgumentError(f"{name}[{place}] repeats the index {index}")
        indices.add(index)
        yield fields


def _links(top: dict[str, Any], gpus: set[int]) -> Iterator[Link]:
    seen = set()
    for place, fields in enumerate(_entries(top, "links")):
        link = Link(fields["source"], fields.get("target"), fields["lanes"])
        ends = frozenset((link.source, link.target))
        if (link.target is None) != (fields["kind"] == "nvswitch"):
            raise InvalidArgumentError(f"links[{place}]: an nvlink has a target, an nvswitch none")
        if len(ends) < 2 or not ends - {None} <= gpus:
            raise InvalidArgumentError(f"links[{place}] must join different GPUs that are in gpus")
        if ends in seen:
            raise InvalidArgumentError(f"links[{place}] joins the same ends as an earlier link")
        seen.add(ends)
        yield link
