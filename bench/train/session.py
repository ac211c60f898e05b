"""Makes each run in turn, saving as it goes so that a late failure loses nothing."""

import functools
import os
import sys
import time
from pathlib import Path

from accl import _files
from accl._spawn import netns
from accl._spawn.processes import Record, scratch_folder
from accl.bench.train import table
from accl.bench.train.options import Case, Options
from accl.bench.train.runs import Run, plan
from accl.bench.train.summary import summarize
from accl.errors import PeerLostError


def train(options: Options) -> int:
    """Returns the exit status."""
    for name in options.netns:
        netns.probe(name)  # Refuses a missing one before the slow imports.
    # Imports ask whether there is a GPU, and must not start CUDA to find out: see runner.py.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    from torch._C import _DistError

    with scratch_folder() as scratch:
        try:
            return _train(options, scratch)
        except _DistError as error:
            cause = str(error).partition("\n")[0]
            raise PeerLostError(f"lost touch with the launcher's other ranks: {cause}") from None


def _train(options: Options, scratch: Path) -> int:
    from accl.bench.train.runner import Runner

    reports = not options.launch or options.launch.rank == 0
    runs, runner, start = plan(options), Runner(options, scratch), time.monotonic()

    def take(run: Run, record: Record) -> None:
        run.take(record)
        if reports and "case" in record:
            case = Case(*record["case"])
            print(
                f"[{time.monotonic() - start:4.0f} s] {run.name}: {' '.join(case)}, "
                f"{run.outcomes[case].seconds * 1e3:.1f} ms a step",
                file=sys.stderr,
            )
            if options.json_file:
                _files.write_json(options.json_file, summarize(options, runs))

    for run in runs:
        runner.execute(run, functools.partial(take, run))
        if run.failure:
            print(f"accl bench train: {run.name} failed: {run.failure}", file=sys.stderr)
            if run.role == "compute" and not run.facts:
                break  # The ranks cannot even start, on any backend.
    summary = summarize(options, runs)
    if reports:
        print(*table.lines(summary), sep="\n", flush=True)
        if options.json_file:
            _files.write_json(options.json_file, summary)
        if options.plot_file and summary["results"]:
            from accl.bench.train.plot import draw

            draw(summary, options.plot_file)
    # A launcher ends every rank when one exits with an error, even one that writes.
    runner.rendezvous()
    return int(not summary["okay"])
