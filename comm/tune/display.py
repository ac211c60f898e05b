"""Shows a tune's progress, and its results."""

import itertools
import sys
import time
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from accl.sizes import format_bytes
from accl.tune.session import Record, Request

LINE_SECONDS = 10  # Between lines of progress, where a bar cannot be drawn, as under srun.


class Display:
    """Takes rank 0's records."""

    def __init__(self, request: Request):
        self.request = request
        self.outcome: Record | None = None
        errors = Console(stderr=True)
        # It is redrawn between measurements only, and never by a thread that would disturb them.
        self._progress = Progress(
            BarColumn(),
            TextColumn("{task.completed:.0f} of at most {task.total:g} s  {task.description}"),
            console=errors,
            auto_refresh=False,
            transient=True,
            disable=not errors.is_terminal,
        )
        self._task = self._progress.add_task("starting", total=request.budget)
        self._last_line = 0.0

    def __enter__(self) -> "Display":
        self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def take(self, record: Record) -> None:
        if "results" in record:
            self.outcome = record
            return
        doing = f"{_call(record)}, {format_bytes(record['nbytes'])}"
        self._progress.update(self._task, completed=record["at"], description=doing, refresh=True)
        if self._progress.disable and record["at"] - self._last_line >= LINE_SECONDS:
            self._last_line = record["at"]
            spent = f"{record['at']:.0f} of at most {self.request.budget:g} s"
            print(f"accl tune: {spent}  {doing}", file=sys.stderr, flush=True)

    def print_outcome(self) -> None:
        assert self.outcome
        console = Console(markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = 160
        for shape in self.outcome["shapes"]:
            print("; ".join(f"{key}: {value}" for key, value in shape.items() if value))
        if buffer := self.outcome["socket_buffer"]:
            print(
                f"Socket buffers of {format_bytes(buffer['bytes'])} take a large call from "
                f"{_time(buffer['before'])} to {_time(buffer['after'])}. All times below have them."
            )
        rows = self.outcome["results"]
        console.print(_table(rows))
        measured = [row for row in rows if row["before"]]
        improved = sum(row["after"] < row["before"] for row in measured)
        print(
            f"{improved} of {len(measured)} ranges got faster, in "
            f"{time.monotonic() - self.request.began:.0f} s. Saved in {self.request.path}"
        )
        if len(measured) < len(rows):
            print(
                f"{len(rows) - len(measured)} more need a larger --budget, or fewer --collectives."
            )
        if self.request.device is None and not any(row["cuda"] for row in rows):
            print("CUDA calls were not tuned: that needs a GPU, and CuPy or torch, on every rank.")
        if self.outcome["kept_as"]:
            print(f"The file there was no valid profile. It is kept as {self.outcome['kept_as']}")


def describe_rule(rule: Record) -> str:
    words = [rule["algorithm"]] if rule["algorithm"] else []
    if rule["slice_bytes"]:
        words.append(f"slices of {format_bytes(rule['slice_bytes'])}")
    for knob in ("channels", "connections"):
        if rule[knob]:
            words.append(f"{rule[knob]} {knob[:-1] if rule[knob] == 1 else knob}")
    return ", ".join(words) or "the default"


def _table(rows: Sequence[Record]) -> Table:
    table = Table("call", "block", "before", "after", "gain", "by", box=None, pad_edge=False)
    for column in table.columns[1:5]:
        column.justify = "right"
    for row, *rest in (list(run) for _, run in itertools.groupby(rows, _line_of)):
        cells = [_call(row), " to ".join(format_bytes(one["nbytes"]) for one in [row, *rest[-1:]])]
        if row["before"]:
            gain = f"{row['before'] / row['after']:.2f}x" if row["after"] < row["before"] else ""
            cells += [_time(row["before"]), _time(row["after"]), gain, describe_rule(row)]
        else:
            cells += ["", "", "", "not measured"]
        table.add_row(*map(Text, cells))
    return table


def _line_of(row: Record) -> object:
    """Rows that were not measured share a line."""
    return _call(row), row["before"] and row["nbytes"]


def _call(record: Record) -> str:
    return f"{'CUDA ' * record['cuda']}{record['collective']}"


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us"
