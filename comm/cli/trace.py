"""`accl trace`: merges the ranks' traces into one file, with the hosts' clocks lined up."""

import argparse
import contextlib
import gzip
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accl import _files
from accl._text import count
from accl.cli import dump_files
from accl.cli.arguments import new_file
from accl.errors import InvalidArgumentError

VERSION = 1
THREADS_IN_PROCESS = 4096  # More than a rank's trace has rows.
_BETWEEN_EVENTS = ", \t\r\n\0"  # A power cut can leave zeros.

Event = dict[str, Any]
CallKey = tuple[str, str, int]  # The group's id, the memory and the number.


@dataclass
class Trace:
    path: Path
    rank: int
    clock: str  # The same for ranks under one kernel.
    base_seconds: int
    calls: dict[CallKey, tuple[float, float]] = field(default_factory=dict)


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "merge the traces in ACCL_TRACE_DIR into one file for Perfetto"
    parser = subparsers.add_parser("trace", help=summary, description=summary)
    parser.add_argument(
        "paths", metavar="FOLDER", nargs="+", type=Path, help="a folder of traces, or one trace"
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=new_file,
        default=Path("accl-trace.json.gz"),
        help="compressed if its name ends in .gz (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    output: Path = arguments.output
    paths = dump_files.find(arguments.paths, ["trace.json"], "ACCL_TRACE_DIR")
    if os.path.realpath(output) in map(os.path.realpath, paths):
        raise InvalidArgumentError(f"{output} is one of the traces; name another output")
    traces = sorted(dump_files.load_all(paths, "trace", _scan), key=lambda trace: trace.rank)
    with _files.replacing(output) as file, contextlib.ExitStack() as layers:
        is_packed = output.suffix == ".gz"
        packed = is_packed and layers.enter_context(gzip.GzipFile(output.stem, "wb", 6, file))
        spans = _merge(traces, lambda text: (packed or file).write(text.encode()))
    print(
        f"wrote {count(spans, 'span')} of {count(len(traces), 'rank')} to {output}; "
        "open it at ui.perfetto.dev"
    )


def _read(path: Path) -> tuple[Event, list[Event], bool]:
    """What the trace says of itself, its events, and whether it was whole."""
    events, is_whole = _parse(_files.read_text(path))
    head = events[0] if isinstance(events, list) and events else None
    if not _is_event(head) or events[0].get("name") != "accl_trace":
        raise InvalidArgumentError("it is not a trace that one of ACCL's ranks wrote")
    _files.check_version(events[0]["args"].get("version"), VERSION)
    for number, event in enumerate(events, 1):
        if not _is_event(event):
            raise InvalidArgumentError(f"its event {number} is damaged")
    return events[0]["args"], events[1:], is_whole


def _parse(text: str) -> tuple[Any, bool]:
    """Each event has a line. A rank that was killed in the middle of a write leaves part of one."""
    try:
        return _files.parse_json(text), True
    except InvalidArgumentError:
        text = text.rstrip(_BETWEEN_EVENTS)
        for end in (len(text), text.rfind("\n")):
            with contextlib.suppress(InvalidArgumentError):
                return _files.parse_json(text[:end].rstrip(_BETWEEN_EVENTS) + "]"), False
        raise


def _is_event(event: Any) -> bool:
    if not isinstance(event, dict) or not isinstance(event.get("args"), dict):
        return False
    numbers = ["tid", *(["ts", "dur"] if event.get("ph") == "X" else [])]
    return all(
        isinstance(event.get(key), int | float) and 0 <= event[key] < 1e16 for key in numbers
    )


def _scan(path: Path) -> Trace:
    if not path.is_file():
        raise InvalidArgumentError("it is not a regular file, and a trace is read twice")
    about, events, is_whole = _read(path)
    if not is_whole:
        dump_files.warn(f"{path} is cut short, and its whole events are used")
    rank, base = about.get("rank"), about.get("base_unix_seconds")
    if not isinstance(rank, int) or not isinstance(base, int) or not 0 <= base < 1e12:
        raise InvalidArgumentError("its first event lacks the rank or the time")
    trace = Trace(path, rank, str(about.get("clock")), base)
    for event in events:
        call = event["args"]
        is_call = event.get("ph") == "X" and event.get("cat") == "call"
        if is_call and call.get("state") == "done" and isinstance(call.get("number"), int):
            key = str(call.get("group_id")), str(call.get("memory")), call["number"]
            trace.calls[key] = event["ts"], event["ts"] + event["dur"]
    return trace


def _spans_by_clock(traces: list[Trace], base: int) -> dict[str, dict[CallKey, list[float]]]:
    """For each clock and collective, when its last rank began and when its first one ended."""
    spans: dict[str, dict[CallKey, list[float]]] = defaultdict(dict)
    for trace in traces:
        offset = (trace.base_seconds - base) * 1e6
        own = spans[trace.clock]
        for key, (began, ended) in trace.calls.items():
            span = own.setdefault(key, [-math.inf, math.inf])
            span[:] = max(span[0], began + offset), min(span[1], ended + offset)
    return spans


def _clock_shifts(traces: list[Trace], base: int) -> dict[str, float]:
    """In microseconds. No collective ends on one rank before it has begun on all, and that bounds
    how far each host's clock is from the first's."""
    spans = _spans_by_clock(traces, base)
    first = spans[traces[0].clock]
    shifts = {}
    for clock, own in spans.items():
        shared = own.keys() & first.keys() if own is not first else set()
        least = max((first[key][0] - own[key][1] for key in shared), default=0.0)
        most = min((first[key][1] - own[key][0] for key in shared), default=0.0)
        shifts[clock] = 0.0 if least <= 0 <= most else (least + most) / 2
    return shifts


def _moved(trace: Trace, process: int, shift: float) -> Iterator[Event]:
    threads: dict[int, int] = {}
    events = _read(trace.path)[1]
    for thread in sorted({event["tid"] for event in events}):
        threads[thread] = process * THREADS_IN_PROCESS + len(threads)
    for event in events:
        event.update(pid=process, tid=threads[event["tid"]])
        if event.get("ph") == "X":
            event["ts"] = round(event["ts"] + shift, 3)
        yield event


def _merge(traces: list[Trace], write: Callable[[str], object]) -> int:
    # A day early, so that no shift makes a time negative.
    base = min(trace.base_seconds for trace in traces) - 86400
    shifts = _clock_shifts(traces, base)
    about = {"version": VERSION, "base_unix_seconds": base, "clock_shifts_us": shifts}
    write(f'{{"displayTimeUnit": "ns", "accl": {json.dumps(about)}, "traceEvents": [')
    spans, separator = 0, "\n"
    for process, trace in enumerate(traces, 1):
        shift = round((trace.base_seconds - base) * 1e6 + shifts[trace.clock], 3)
        for event in _moved(trace, process, shift):
            write(separator + json.dumps(event))
            spans += event.get("ph") == "X"
            separator = ",\n"
    write("\n]}\n")
    return spans
