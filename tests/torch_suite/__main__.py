"""Runs PyTorch's own distributed suite, which ships in its wheel, on ACCL."""

import argparse
import collections
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import fork_server
from ranks import Ranks
from torch_suite import cases
from torch_suite.cases import Setup
from torch_suite.exceptions import CANNOT_PASS

# A test runs with the first name and size for which it does not skip itself.
NAMES = ("accl", "gloo", "nccl")
SIZES = (3, 4, 2, 8)
WANTS_SIZE = re.compile(r"world size")
WANTS_NAME = re.compile(r"requires backend|only supported on|nccl metadata|NCCL only")
LOADING_SECONDS = 600  # The adapter may have to be compiled.


class Result(NamedTuple):
    verdict: str
    detail: str


class Shard:
    """Ranks that run one test after another, until one fails."""

    def __init__(self, timeout: float, on_gloo: bool):
        self.names = ("gloo",) if on_gloo else NAMES
        self._timeout = timeout
        self._on_gloo = on_gloo
        self._ranks: Ranks | None = None
        self._prepared: dict[Setup, list[str]] = {}

    def prepare(self, setup: Setup) -> list[str]:
        self._ranks = self._ranks or Ranks(max(SIZES))
        if setup not in self._prepared:
            on = range(setup.size)
            lists = self._ranks.run(
                cases.prepare, setup, self._on_gloo, on=on, timeout=LOADING_SECONDS
            )
            self._prepared[setup] = lists[0]
        return self._prepared[setup]

    def run(self, name: str) -> Result:
        for backend in self.names:
            for size in SIZES:
                result = self._run_as(Setup(backend, size), name)
                if result.verdict != "skipped" or not WANTS_SIZE.search(result.detail):
                    break
            if result.verdict != "skipped" or not WANTS_NAME.search(result.detail):
                break
        return result

    def close(self) -> None:
        if self._ranks:
            self._ranks.close()
        self._ranks = None
        self._prepared.clear()

    def _run_as(self, setup: Setup, name: str) -> Result:
        self.prepare(setup)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
            folder = Path(temporary)
            for part in ("barrier", "test_dir"):
                (folder / part).mkdir()
            self._ranks.start(cases.run, setup, name, folder, on=range(setup.size))
            outcomes = self._collect(setup.size)
            if not all(outcome.ok for outcome in outcomes):
                self.close()
                logs = (str(outcome)[:4000] for outcome in outcomes)
                return Result("FAILED", "\n".join([str(setup), *logs]))
        reason = outcomes[0].value
        return Result("passed", str(setup)) if reason is None else Result("skipped", reason)

    def _collect(self, size: int) -> list:
        """Once a rank has failed, the others would only wait for it."""
        outcomes, deadline = {}, time.monotonic() + self._timeout
        while waiting := [rank for rank in range(size) if rank not in outcomes]:
            late = time.monotonic() > deadline
            ready = waiting if late else self._ranks.ready(waiting, 0.2)
            for outcome in self._ranks.collect(ready, timeout=0 if late else 10):
                outcomes[outcome.rank] = outcome
                if not outcome.ok:
                    deadline = min(deadline, time.monotonic() + 0.5)
        return list(outcomes.values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "tools/torch-suite",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("pattern", nargs="?", default="", type=re.compile, help="of tests' names")
    parser.add_argument("--jobs", type=int, default=1, help="tests at a time")
    parser.add_argument("--timeout", type=float, default=200, help="seconds for one test")
    parser.add_argument("--gloo", action="store_true", help="run on torch's Gloo, as a control")
    parser.add_argument("--verbose", action="store_true", help="print a line for every test")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    fork_server.expect(torch=True)
    start = time.monotonic()
    results: dict[str, Result] = {}

    def work() -> None:
        shard = Shard(arguments.timeout, arguments.gloo)
        try:
            for name in filter(
                arguments.pattern.search, shard.prepare(Setup(shard.names[0], SIZES[0]))
            ):
                claim = Result("not finished", "")
                if results.setdefault(name, claim) is not claim:
                    continue
                began = time.monotonic()
                reason = None if arguments.gloo else CANNOT_PASS.get(name)
                result = results[name] = (
                    Result("cannot pass", reason) if reason else shard.run(name)
                )
                if arguments.verbose or result.verdict == "FAILED":
                    seconds = time.monotonic() - began
                    print(f"{result.verdict} {name} ({seconds:.1f} s): {result.detail}")
        finally:
            shard.close()

    with ThreadPoolExecutor(arguments.jobs) as pool:
        for job in [pool.submit(work) for _ in range(arguments.jobs)]:
            job.result()

    print(f"{len(results)} tests in {time.monotonic() - start:.0f} s")
    failed = [name for name, result in results.items() if result.verdict == "FAILED"]
    others = collections.Counter(results[name] for name in results if name not in failed)
    for (verdict, detail), count in sorted(others.items()):
        print(f"{count:5} {verdict}: {detail}")
    if failed:
        print(f"{len(failed):5} FAILED: {' '.join(failed)}")
    return 1 if failed or not results else 0


sys.exit(main())
