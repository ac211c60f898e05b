"""Runs a report's jobs one at a time, and keeps each one's result in a file of its own."""

import argparse
import datetime
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import accl
from accl import _files
from accl._spawn.processes import end_all, end_with_parent, scratch_folder
from accl.bench.mpi_runs import LOCAL_MPI
from accl.bench.report import pages, stored
from accl.bench.report.jobs import HOSTS, Job, Schedule, make_schedule
from accl.bench.report.machine import Machine
from accl.bench.report.testbeds import CHECKOUT
from accl.errors import InvalidArgumentError

LONGEST_SCRIPT = 900  # Seconds. The other jobs watch their own progress.
GRACE = 40  # Seconds for a job to end its own ranks, which takes torchrun up to 30.


def report(flags: argparse.Namespace) -> int:
    """Returns the exit status: 1 if a job failed. Being slower than a peer is no failure."""
    folder, machine = flags.output, Machine(flags.nccl_lib)
    with scratch_folder() as scratch:
        schedule = Schedule() if flags.redraw else make_schedule(flags, machine)
        for what, why in schedule.skipped.items():
            print(f"skipped {what}: {why}")
        if flags.list:
            print(*(f"{job.name}: {job.command}" for job in schedule.jobs), sep="\n")
            return 0
        skipped = stored.earlier_skipped(folder, () if flags.redraw else flags.testbed)
        try:
            (folder / "jobs").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidArgumentError(f"cannot make {folder}: {error.strerror}") from None
        try:
            failed = _run_all(schedule, flags, machine, scratch)
        finally:  # Even after Ctrl-C, what has been measured is worth its tables.
            if no_plots := machine.lacks("matplotlib"):
                schedule.skipped["plots"] = no_plots
            skipped |= schedule.skipped
            print(pages.write(folder, skipped, None if no_plots else flags.plot_format))
    return int(failed)


def _run_all(
    schedule: Schedule, flags: argparse.Namespace, machine: Machine, scratch: Path
) -> bool:
    start, failed = time.monotonic(), False
    kept = stored.load(flags.output) if flags.resume else {}
    for number, job in enumerate(schedule.jobs, 1):
        print(f"[{number}/{len(schedule.jobs)}] {job.name}: ", end="", flush=True)
        identity = {"command": job.command, "machine": machine.describe(), "accl": accl.__version__}
        old = kept.get(job.name)
        if old and not old["failure"] and identity.items() <= old.items():
            print("kept")
        elif flags.budget and time.monotonic() - start > flags.budget:
            schedule.skipped[job.name] = "the budget was spent; --resume goes on from here"
            print("over the budget")
        else:
            entry = _run(job, machine, flags.output / "jobs" / f"{job.name}.log", scratch)
            _files.write_json(flags.output / "jobs" / f"{job.name}.json", entry | identity)
            print(f"FAILED: {entry['failure']}" if entry["failure"] else f"{entry['seconds']} s")
            failed |= bool(entry["failure"])
    return failed


def _run(job: Job, machine: Machine, log: Path, scratch: Path) -> stored.Entry:
    is_script, output = job.testbed.kind == "script", scratch / f"{job.name}.json"
    actual = {HOSTS: f"{machine.prefix}0,{machine.prefix}1", "python": sys.executable}
    words = [actual.get(word, word) for word in job.words]
    environment = dict(os.environ)
    if is_script:
        environment = LOCAL_MPI | environment
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment.get('PATH', '')}"
    else:
        words = [sys.executable, "-m", *words, "-J", str(output)]
    start = time.monotonic()
    with machine.hosts(job.testbed.network), log.open("wb") as file:
        child = subprocess.Popen(
            words,
            env=environment,
            cwd=CHECKOUT if is_script else None,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=end_with_parent,
        )
        try:
            status = child.wait(LONGEST_SCRIPT if is_script else None)
            failure = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            failure = f"not done after {LONGEST_SCRIPT} s"
        finally:
            end_all([child], GRACE)
    result = log.read_text(errors="replace") if is_script else None
    return {
        "format": stored.FORMAT,
        "version": stored.VERSION,
        "bed": job.testbed.name,
        "date": datetime.date.today().isoformat(),
        "seconds": round(time.monotonic() - start),
        "failure": failure and f"{failure}; see jobs/{log.name}",
        "result": json.loads(output.read_bytes()) if output.exists() else result,
    }
