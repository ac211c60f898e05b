"""`accl trace`: merges the ranks' traces into one file, with the hosts' clocks lined up."""

import argparse
import gzip
import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from accl import dump_files
from accl.errors import InvalidArgumentError, SystemCallError

VERSION = 1
THREADS_IN_PROCESS = 4096  # More than a rank's trace has rows.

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
        type=Path,
        default=Path("accl-trace.json.gz"),
        help="compressed if its name ends in .gz (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from accl.topo.text import printable

    output: Path = arguments.output
    traces = []
    for path in dump_files.find(arguments.paths, "trace", "ACCL_TRACE_DIR"):
        if path.resolve() == output.resolve():
            raise InvalidArgumentError(f"{output} is one of the traces; name another output")
        try:
            traces.append(_survey(path))
        except InvalidArgumentError as error:
            print(printable(f"accl: warning: leaving out {path}: {error}"), file=sys.stderr)
    if not traces:
        raise InvalidArgumentError("none of the traces could be read")
    draft = output.with_name(f"{output.name}.part")
    try:
        opener: Any = gzip.open if output.suffix == ".gz" else open
        with opener(draft, "wt", encoding="ascii") as file:
            count = _merge(sorted(traces, key=lambda trace: trace.rank), file)
        draft.replace(output)
    except OSError as error:
        raise SystemCallError(f"cannot write {output}: {error.strerror}") from None
    finally:
        if draft.is_file():
            draft.unlink()
    print(f"wrote {count} spans of {len(traces)} ranks to {output}; open it at ui.perfetto.dev")


def _events(path: Path) -> list[Event]:
    data = dump_files.read(path)
    text = data.decode(json.detect_encoding(data), errors="replace")
    # A rank that was killed in the middle of a write leaves part of a line.
    for is_cut in (False, True):
        try:
            events = json.loads(text[: text.rfind("}},")] + "}}]" if is_cut else text)
        except (ValueError, RecursionError):
            continue
        if isinstance(events, list) and events and all(map(_is_event, events)):
            return events
    raise InvalidArgumentError("it is not a trace of ACCL's")


def _is_event(event: Any) -> bool:
    if not isinstance(event, dict) or not isinstance(event.get("args"), dict):
        return False
    numbers = ["tid", *(["ts", "dur"] if event.get("ph") == "X" else [])]
    return all(
        isinstance(event.get(key), int | float) and 0 <= event[key] < 1e16 for key in numbers
    )


def _survey(path: Path) -> Trace:
    head, *events = _events(path)
    about = head["args"]
    if head.get("name") != "accl_trace":
        raise InvalidArgumentError("it is not the trace of one rank")
    dump_files.check_version(about.get("version"), VERSION)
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
    events = _events(trace.path)[1:]
    for thread in sorted({event["tid"] for event in events}):
        threads[thread] = process * THREADS_IN_PROCESS + len(threads)
    for event in events:
        event.update(pid=process, tid=threads[event["tid"]])
        if event.get("ph") == "X":
            event["ts"] = round(event["ts"] + shift, 3)
        yield event


def _merge(traces: list[Trace], file: TextIO) -> int:
    # A day early, so that no shift makes a time negative.
    base = min(trace.base_seconds for trace in traces) - 86400
    shifts = _clock_shifts(traces, base)
    about = {"version": VERSION, "base_unix_seconds": base, "clock_shifts_us": shifts}
    file.write(f'{{"displayTimeUnit": "ns", "accl": {json.dumps(about)}, "traceEvents": [')
    count, separator = 0, "\n"
    for process, trace in enumerate(traces, 1):
        shift = round((trace.base_seconds - base) * 1e6 + shifts[trace.clock], 3)
        for event in _moved(trace, process, shift):
            file.write(separator + json.dumps(event))
            count += event.get("ph") == "X"
            separator = ",\n"
    file.write("\n]}\n")
    return count
