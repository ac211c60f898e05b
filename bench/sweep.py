"""Runs ACCL and then each peer, reporting as it goes so that a late failure loses nothing."""

import functools
import json
import signal
import sys
import tempfile
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from accl.bench import table
from accl.bench.comparison import Comparison
from accl.bench.native_runs import NativeRuns
from accl.bench.options import Options
from accl.bench.python_runs import PythonRuns
from accl.bench.results import Record, Run


def sweep(options: Options) -> int:
    """Returns the exit status."""
    previous = signal.getsignal(signal.SIGTERM)
    if options.api == "native" or not options.launch:
        # Unwinding ends the children and removes the scratch folder.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="accl-bench-") as scratch:
            return _Sweep(options, Path(scratch)).run()
    finally:
        signal.signal(signal.SIGTERM, previous)


class _Sweep:
    def __init__(self, options: Options, scratch: Path):
        self.options = options
        self.reports = not options.launch or options.launch.rank == 0
        self.runner = (NativeRuns if options.api == "native" else PythonRuns)(options, scratch)
        self.unprinted = deque(table.rows(options))

    def run(self) -> int:
        options, runner = self.options, self.runner
        runs = runner.plan()
        comparison = Comparison(options, runs, None, [])
        self.say(table.header(options, runner.gpus if isinstance(runner, NativeRuns) else []))
        for run in runs:
            is_ours = run is runs[0]
            runner.execute(run, functools.partial(self.take, run) if is_ours else run.take)
            if run.failure:
                print(f"accl bench: {run.library} failed: {run.failure}", file=sys.stderr)
            if is_ours:
                begun = [row for row in self.unprinted if run.results.keys() & row.values()]
                self.say(table.row(options, run, row) for row in begun)
                self.say(table.footer(options, run))
            self.save(comparison)
        if self.reports and isinstance(runner, NativeRuns) and runner.gpus:
            comparison.pcie = runner.measure_pcie()
            comparison.links = [rank % len(runner.gpus) for rank in range(runner.local_ranks)]
            self.save(comparison)
        self.say(comparison.lines())
        # One of a peer's settings may fail: that is part of finding its best.
        finished = {run.library for run in runs if not run.failure}
        return int(any(run.wrong or run.library not in finished for run in runs))

    def take(self, run: Run, record: Record) -> None:
        run.take(record)
        while self.unprinted and all(index in run.results for index in self.unprinted[0].values()):
            self.say([table.row(self.options, run, self.unprinted.popleft())])

    def say(self, lines: Iterable[str]) -> None:
        if self.reports:
            for line in lines:
                print(line, flush=True)

    def save(self, comparison: Comparison) -> None:
        if self.reports and self.options.json_file:
            self.options.json_file.write_text(json.dumps(comparison.as_json(), indent=1) + "\n")
