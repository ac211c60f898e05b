"""Runs ACCL and then each peer, reporting as it goes so that a late failure loses nothing."""

import functools
import os
import sys
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from accl import _files
from accl._spawn.processes import Record, scratch_folder
from accl.bench import table
from accl.bench.comparison import Comparison
from accl.bench.limits import BEYOND_CACHES, measure_copy_rate
from accl.bench.native_runs import NativeRuns
from accl.bench.options import Options
from accl.bench.python_runs import PythonRuns
from accl.bench.results import Run


def sweep(options: Options) -> int:
    """Returns the exit status."""
    # The checked data shrinks more than tensors do, which would flatter ACCL.
    os.environ.setdefault("ACCL_LOSSLESS", "0")
    with scratch_folder(unwind=options.api == "native" or not options.launch) as scratch:
        return _Sweep(options, scratch).run()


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
        if self.reports:
            comparison.copy_rate = self.copy_rate(comparison)
        self.save(comparison)
        self.say(comparison.lines())
        if self.reports and options.plot_file:
            from accl.bench.plots import draw_sweep

            draw_sweep(comparison.as_json(), options.plot_file)
        # One of a peer's settings may fail: that is part of finding its best.
        finished = {run.library for run in runs if not run.failure}
        return int(any(run.wrong or run.library not in finished for run in runs))

    def copy_rate(self, comparison: Comparison) -> float | None:
        """None unless the ranks share one memory, and it could be what limits a comparison."""
        options = self.options
        if options.launch or options.netns or options.no_peer_access or not options.against:
            return None
        if options.sizes[-1] < BEYOND_CACHES:
            return None
        if options.device == "cpu":
            return measure_copy_rate(min(options.ranks, len(os.sched_getaffinity(0))))
        return comparison.pcie.within_gpu if comparison.pcie and not any(comparison.links) else None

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
            _files.write_json(self.options.json_file, comparison.as_json())
