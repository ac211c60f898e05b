"""Random operations on overlapping groups, all checked; then faults, joins and leaves."""

import argparse
import collections
import os
import queue
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import fork_server
from soak import faults, membership, steady, usage
from soak.workload import LAYOUTS, layout_of


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "tools/soak", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--operations", type=int, default=1_000_000, help="over all runs")
    parser.add_argument("--runs", type=int, default=len(LAYOUTS), help="each with its own ranks")
    parser.add_argument("--faults", type=int, default=200, help="how many trials")
    parser.add_argument("--changes", type=int, default=500, help="of membership, over all runs")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="the first")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda needs CuPy")
    parser.add_argument("--jobs", type=int, default=2, help="runs or trials at a time")
    arguments = parser.parse_args()
    counts = arguments.operations, arguments.faults, arguments.changes
    if min(counts) < 0 or min(arguments.runs, arguments.jobs) < 1:
        parser.error("counts cannot be negative, and --runs and --jobs must be at least 1")
    return arguments


class Soak:
    def __init__(self, arguments: argparse.Namespace):
        self.arguments = arguments
        self.failures = 0

    def operations(self) -> None:
        arguments = self.arguments
        each = -(-arguments.operations // arguments.runs)

        def run(seed: int) -> usage.Usage:
            return steady.run(seed, each, arguments.device)

        flags = f"--operations {each} --runs 1 --faults 0 --changes 0"
        grown, seconds = self._run_all(run, arguments.runs, layout_of, flags)
        print(f"{each * len(grown):,} operations were right, in {seconds:.0f} s")
        if grown:
            print(f"  the most that a rank grew: {usage.worst(list(grown.values()))}")

    def faults(self) -> None:
        testbeds = [faults.Testbed(self.arguments.device) for _ in range(self.arguments.jobs)]
        free: queue.SimpleQueue[faults.Testbed] = queue.SimpleQueue()
        for testbed in testbeds:
            free.put(testbed)

        def run(seed: int) -> float | None:
            testbed = free.get()
            try:
                return testbed.run(faults.Trial.draw(seed))
            finally:
                free.put(testbed)

        def describe(seed: int) -> str:
            return f"{layout_of(seed)}, {faults.Trial.draw(seed)}"

        try:
            delays, seconds = self._run_all(
                run, self.arguments.faults, describe, "--operations 0 --faults 1 --changes 0"
            )
        finally:
            for testbed in testbeds:
                testbed.close()
        print(f"{len(delays)} of {self.arguments.faults} faults were met, in {seconds:.0f} s")
        for kind, count in collections.Counter(faults.Trial.draw(s).kind for s in delays).items():
            print(f"  {count:4}  {kind}")
        if known := [delay for delay in delays.values() if delay is not None]:
            print(f"  the longest that a survivor took to hear of a kill: {max(known):.2f} s")

    def changes(self) -> None:
        each = -(-self.arguments.changes // self.arguments.runs)
        results, seconds = self._run_all(
            lambda seed: membership.run(seed, each),
            self.arguments.runs,
            membership.layout_of,
            f"--operations 0 --faults 0 --changes {each} --runs 1",
        )
        print(f"{each * len(results)} changes of membership were met, in {seconds:.0f} s")
        if results:
            counts, grown = zip(*results.values(), strict=True)
            for kind, count in sorted(sum(counts, collections.Counter()).items()):
                print(f"  {count:4}  {kind}")
            print(f"  the most that a rank grew: {usage.worst(list(grown))}")

    def _run_all(
        self, run: Callable[[int], object], count: int, describe: Callable[[int], str], flags: str
    ) -> tuple[dict, float]:
        """The results of the seeds that passed, and the time that all took."""
        results, start = {}, time.monotonic()

        def attempt(seed: int) -> None:
            try:
                results[seed] = run(seed)
            except AssertionError as failure:
                self.failures += 1
                command = f"tools/soak --seed {seed} {flags} --device {self.arguments.device}"
                print(f"FAILED ({describe(seed)}): {failure}\nTo repeat it: {command}\n")

        pool = ThreadPoolExecutor(self.arguments.jobs)
        try:
            list(pool.map(attempt, range(self.arguments.seed, self.arguments.seed + count)))
        finally:
            pool.shutdown(cancel_futures=True)
        return results, time.monotonic() - start


def main() -> int:
    arguments = parse_arguments()
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    os.environ.pop("ACCL_TIMEOUT", None)  # It would override the trials' own.
    fork_server.expect(torch=False)
    print(f"seed {arguments.seed}")
    soak = Soak(arguments)
    if arguments.operations:
        soak.operations()
    if arguments.faults:
        soak.faults()
    if arguments.changes:
        soak.changes()
    return 1 if soak.failures else 0


sys.exit(main())
