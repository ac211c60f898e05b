"""Times how long ranks take to form a group and finish a first small all_reduce.

python benchmarks/start_up.py --ranks 8
python benchmarks/start_up.py --ranks 64 --hosts 8      # In test hosts, which takes root.

The ranks are forks of this process, made after its imports and before it has used the library.
"""

import argparse
import contextlib
import multiprocessing
import os
import select
import statistics
import subprocess
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import accl
from accl._spawn import netns

TEST_HOSTS = Path(__file__).parents[1] / "tools" / "test-hosts"
TIMEOUT = 60


@contextlib.contextmanager
def make_hosts(count: int) -> Iterator[list[str]]:
    if count == 1:
        yield []
        return
    prefix = f"start_{uuid.uuid4().hex[:8]}_"
    environment = {**os.environ, "TEST_HOSTS_PREFIX": prefix}
    try:
        subprocess.run([TEST_HOSTS, "up", str(count), "25gbit"], env=environment, check=True)
        yield [f"{prefix}{host}" for host in range(count)]
    finally:
        subprocess.run([TEST_HOSTS, "down"], env=environment, check=True)


class StartBarrier:
    """Lets all ranks go at one instant. A multiprocessing.Barrier wakes them one by one."""

    def __init__(self) -> None:
        self._came = multiprocessing.get_context("fork").Semaphore(0)
        self._opened = os.eventfd(0)

    def wait(self) -> None:
        self._came.release()
        select.select([self._opened], [], [], TIMEOUT)

    def open_for(self, count: int) -> float:
        if not all(self._came.acquire(timeout=TIMEOUT) for _ in range(count)):
            raise SystemExit("a rank failed")
        now = time.monotonic()
        os.eventfd_write(self._opened, 1)
        os.close(self._opened)
        return now


def be_rank(
    host: str | None, variables: dict[str, str], barriers: list[StartBarrier], times: Any
) -> None:
    os.environ.update(variables)
    if host:
        netns.enter(host)
        netns.forget_real_host(os.environ)
    else:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    array = np.ones(256, np.float32)
    barriers[0].wait()
    with accl.Communicator.from_env(timeout=TIMEOUT) as comm:
        formed = time.monotonic()
        comm.all_reduce(array)
        summed = time.monotonic()
        assert (array == comm.size).all()
        barriers[1].wait()  # Closing would take the cores from ranks that are not done.
    times[3 * comm.rank : 3 * comm.rank + 3] = [formed, summed, time.monotonic()]


def start_once(size: int, hosts: list[str]) -> list[float]:
    """Seconds until the last rank has formed and has summed, and then those that closing takes."""
    forking = multiprocessing.get_context("fork")
    barriers, times = [StartBarrier(), StartBarrier()], forking.RawArray("d", 3 * size)
    placement = netns.deal(size, hosts)
    ranks = []
    for host, variables in zip(
        placement, netns.as_torchrun(hosts, placement, uuid.uuid4().hex), strict=True
    ):
        arguments = (hosts[host] if hosts else None, variables, barriers, times)
        ranks.append(forking.Process(target=be_rank, args=arguments, daemon=True))
        ranks[-1].start()
    start, end = (barrier.open_for(size) for barrier in barriers)
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("a rank failed")
    return [max(times[0::3]) - start, max(times[1::3]) - start, max(times[2::3]) - end]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--hosts", type=int, default=1, help="more than 1 makes test hosts")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if min(options.ranks, options.hosts, options.repeats) < 1 or options.ranks % options.hosts:
        parser.error("the counts must be positive, and --hosts must divide --ranks")
    with make_hosts(options.hosts) as hosts:
        runs = [start_once(options.ranks, hosts) for _ in range(options.repeats)]
    cores = len(os.sched_getaffinity(0))
    print(f"{options.ranks} ranks, {options.hosts} hosts, {cores} cores, {options.repeats} runs")
    for stage, seconds in zip(
        ("formed", "summed", "closing"), zip(*runs, strict=True), strict=True
    ):
        print(f"{stage}: median {statistics.median(seconds):.3f} s, most {max(seconds):.3f} s")


if __name__ == "__main__":
    main()
