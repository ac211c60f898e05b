"""Times how long ranks take to form a group and finish a first small all_reduce.

python benchmarks/start_up.py --ranks 8
python benchmarks/start_up.py --ranks 64 --hosts 8      # In test hosts, which takes root.

The ranks are forks of this process, made after its imports and before it has used the library.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import time
import uuid
from collections.abc import Iterator
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import numpy as np

import accl
from accl.bench import netns

TEST_HOSTS = Path(__file__).parents[1] / "tools" / "test-hosts"
TIMEOUT = 60


@contextlib.contextmanager
def test_hosts(count: int) -> Iterator[list[str | None]]:
    if count == 1:
        yield [None]
        return
    prefix = f"start_{uuid.uuid4().hex[:8]}_"
    environment = {**os.environ, "TEST_HOSTS_PREFIX": prefix}
    try:
        subprocess.run([TEST_HOSTS, "up", str(count), "25gbit"], env=environment, check=True)
        yield [f"{prefix}{host}" for host in range(count)]
    finally:
        subprocess.run([TEST_HOSTS, "down"], env=environment, check=True)


def be_rank(host: str | None, variables: dict[str, str], gate: Barrier, times: Any) -> None:
    os.environ.update(variables)
    if host:
        netns.enter(host)
    array = np.ones(256, np.float32)
    gate.wait(TIMEOUT)
    started = time.monotonic()
    with accl.Communicator.from_env(timeout=TIMEOUT) as comm:
        formed = time.monotonic()
        comm.all_reduce(array)
        summed = time.monotonic()
        np.testing.assert_array_equal(array, comm.size)
        gate.wait(TIMEOUT)  # Closing would take the cores from ranks that are not done.
    times[4 * comm.rank : 4 * comm.rank + 4] = [started, formed, summed, time.monotonic()]


def start_once(size: int, hosts: list[str | None]) -> list[float]:
    """Seconds from the first rank's start until the last has formed, summed and closed."""
    forking = multiprocessing.get_context("fork")
    gate, times = forking.Barrier(size), forking.RawArray("d", 4 * size)
    site, each = netns.survey(hosts[0]), size // len(hosts)
    common = {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(each),
        "MASTER_ADDR": site.address,
        "MASTER_PORT": str(site.port),
        "NCCL_SOCKET_IFNAME": "" if hosts[0] else "lo",
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
    }
    ranks = []
    for rank in range(size):
        variables = {**common, "RANK": str(rank), "LOCAL_RANK": str(rank % each)}
        arguments = (hosts[rank // each], variables, gate, times)
        ranks.append(forking.Process(target=be_rank, args=arguments, daemon=True))
        ranks[-1].start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("a rank failed")
    return [max(times[stage::4]) - min(times[::4]) for stage in (1, 2, 3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--hosts", type=int, default=1, help="more than 1 makes test hosts")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if min(options.ranks, options.hosts, options.repeats) < 1 or options.ranks % options.hosts:
        parser.error("the counts must be positive, and --hosts must divide --ranks")
    with test_hosts(options.hosts) as hosts:
        runs = [start_once(options.ranks, hosts) for _ in range(options.repeats)]
    cores = len(os.sched_getaffinity(0))
    print(f"{options.ranks} ranks, {options.hosts} hosts, {cores} cores, {options.repeats} runs")
    for stage, seconds in zip(("formed", "summed", "closed"), zip(*runs, strict=True), strict=True):
        print(f"{stage}: median {statistics.median(seconds):.3f} s, most {max(seconds):.3f} s")


if __name__ == "__main__":
    main()
