"""Breaks a job at a seeded rank, step and place, and checks whom `accl verdict` names first."""

import argparse
import collections
import contextlib
import io
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from parallel_job import COLLECTIVES, FRONTS, PLACES, SIZE, STEPS, Fault, train

import fork_server
from accl import cli
from ranks import Ranks

# Each kind of fault, and what the verdict's opening must say of it.
KINDS = {
    "size": r"passed \d+ elements to ",
    "skip": "skipped its|at a different line|left the job without making",
    "kill": "died first",
    "hang": r"did not make .*\n  its main thread is at .*parallel_job.py:\d+ in count_at",
    "hang, then SIGKILL": "did not make",
    "slow": "is slow",
    "freeze": "went silent",
    "raise": "left after ValueError",
}
LIMIT_SECONDS = 120


@dataclass(frozen=True)
class Run:
    front: str
    fault: Fault
    launcher_delay: float

    @classmethod
    def draw(cls, number, seed=0):
        """Consecutive numbers go through every kind of fault on every front."""
        chance = random.Random(f"{seed}/{number}")
        kind = list(KINDS)[number % len(KINDS)]
        front = list(FRONTS)[(number + number // len(KINDS)) % len(FRONTS)]
        place = chance.choice(COLLECTIVES if kind == "skip" else PLACES)
        # Before one step is over, a record may hold nothing to tell two ranks apart by.
        fault = Fault(kind, chance.randrange(SIZE), chance.randrange(1, STEPS), place)
        return cls(front, fault, chance.uniform(0, 0.1))


def launch(run, folder):
    """As torchrun under a scheduler: all get SIGTERM once one has failed, or the time is up."""
    fork_server.expect(torch=run.front == "torch")
    flag = folder / "time_limit"
    deadline = time.monotonic() + LIMIT_SECONDS
    with Ranks(SIZE, {"ACCL_DUMP_DIR": str(folder)}) as ranks:
        ranks.start(train, run.front, run.fault, flag)
        running, outcomes = list(range(SIZE)), []
        ending = signal.SIGKILL if "SIGKILL" in run.fault.kind else signal.SIGTERM
        while running and not any(outcome.exit_code for outcome in outcomes):
            assert time.monotonic() < deadline, "the job neither broke nor ended"
            if flag.exists() and time.monotonic() > float(flag.read_text() or "inf"):
                break
            if ended := ranks.ready(running, 0.02):
                outcomes += ranks.collect(ended)
                running = [rank for rank in running if rank not in ended]
        time.sleep(run.launcher_delay)
        for rank in running:
            ranks.signal(rank, ending)
        frozen = run.fault.rank if run.fault.kind == "freeze" else None
        return outcomes + ranks.collect([rank for rank in running if rank != frozen], 20)


def named_in(text):
    """The ranks in such words as "rank 3" and "ranks 0-2, 5"."""
    named = set()
    for spans in re.findall(r"ranks? (\d+(?:-\d+)?(?:, \d+(?:-\d+)?)*)", text):
        for span in spans.split(", "):
            first, _, last = span.partition("-")
            named |= set(range(int(first), int(last or first) + 1))
    return named


def check(run, folder):
    """Returns the verdict's opening."""
    outcomes = launch(run, folder)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        cli.main(["verdict", str(folder)])
    opening = out.getvalue().split("\n\n")[0].rstrip()
    story = "\n".join([str(run), out.getvalue(), *map(str, outcomes)])
    assert opening.startswith(f"rank {run.fault.rank} (host "), story
    assert named_in(opening) == {run.fault.rank} and len(opening.splitlines()) <= 3, story
    assert re.search(KINDS[run.fault.kind], opening), story
    return opening


def main():
    parser = argparse.ArgumentParser(prog="tools/break-jobs", description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the number of the first run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print each verdict's opening")
    arguments = parser.parse_args()
    right = collections.Counter()
    for number in range(arguments.first, arguments.first + arguments.runs):
        run = Run.draw(number, arguments.seed)
        folder = Path(tempfile.mkdtemp(prefix="accl-broken-"))
        try:
            opening = check(run, folder)
        except AssertionError as error:
            print(f"run {number} is WRONG, and its records are in {folder}: {error}")
            continue
        shutil.rmtree(folder)
        right[run.front] += 1
        print(
            f"run {number} is right: {run.front}, {run.fault}",
            *[opening] * arguments.verbose,
            sep="\n",
        )
    print(f"{right.total()} of {arguments.runs} are right: {dict(right)}")
    return right.total() != arguments.runs


if __name__ == "__main__":
    sys.exit(main())
