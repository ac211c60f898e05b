"""Times an allreduce between two test hosts, with and without TLS. Needs root.

`quick` uses wires of 2, 10 and 25 Gbit/s. `far` uses a round trip of 50 ms that loses 0.1% of its
packets each way, beside Gloo, and then with one host behind NAT; it needs torch.
"""

import argparse
import contextlib
import datetime
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import accl

HOSTS = Path(__file__).parents[1] / "tools" / "test-hosts"
PREFIX = f"wide{os.getpid()}_"

AllReduce = Callable[[np.ndarray], object]


def start_accl(encrypt: str) -> AllReduce:
    os.environ["ACCL_ENCRYPT"] = encrypt
    return accl.Communicator.from_env(timeout=60).all_reduce


def start_gloo() -> AllReduce:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    return lambda array: dist.all_reduce(torch.from_numpy(array))


def run_rank(size: int, repeats: int, with_gloo: bool) -> None:
    """The libraries take turns, so that all meet the same noise."""
    libraries = {"ACCL, clear": start_accl("0"), "ACCL, TLS": start_accl("1")}
    if with_gloo:
        libraries["Gloo, clear"] = start_gloo()
    # One small call alone would time how far apart the ranks are.
    for array, calls in ((np.empty(256, np.float32), 20), (np.empty(size // 4, np.float32), 1)):
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in libraries}
        for _ in range(2 + repeats):
            for name, all_reduce in libraries.items():
                array.fill(1)
                all_reduce(np.zeros(1, np.float32))
                began, cpu = time.perf_counter(), time.process_time()
                for _ in range(calls):
                    all_reduce(array)
                spent = time.perf_counter() - began, time.process_time() - cpu
                times[name].append((spent[0] / calls, spent[1] / calls))
                if not (array == 2**calls).all():
                    sys.exit(f"{name} gave a wrong sum")
        for name, samples in times.items() if os.environ["RANK"] == "0" else ():
            seconds, cpu = map(statistics.median, zip(*samples[2:], strict=True))
            rate = 8e-9 * array.nbytes / seconds  # Each host sends the array's size.
            print(
                f"  {name:12} {array.nbytes >> 10:6} KiB {1e3 * seconds:9.3f} ms "
                f"{rate:7.3f} Gbit/s {1e3 * cpu:8.2f} ms of CPU",
                flush=True,
            )


def hosts(*arguments: str) -> None:
    subprocess.run([HOSTS, *arguments], env=os.environ | {"TEST_HOSTS_PREFIX": PREFIX}, check=True)


def run_job(title: str, *flags: str) -> None:
    print(title, flush=True)
    common = {
        **os.environ,
        **dict.fromkeys(["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"], "eth0"),
        "MASTER_ADDR": "198.18.0.1",
        "MASTER_PORT": "29500",
        "WORLD_SIZE": "2",
        "ACCL_LOSSLESS": "0",
    }
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = ["ip", "netns", "exec", PREFIX + rank, sys.executable, __file__, "rank"]
            ranks.append(subprocess.Popen([*command, *flags], env=common | {"RANK": rank}))
            stack.callback(ranks[-1].kill)
        if any(rank.wait(900) for rank in ranks):
            sys.exit("a rank failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["quick", "far", "rank"])
    parser.add_argument("--mib", type=int, help="the large size (64 for quick, 16 for far)")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--gloo", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    mib = arguments.mib or (16 if arguments.part == "far" else 64)
    if arguments.part == "rank":
        run_rank(mib << 20, arguments.repeats, arguments.gloo)
        return
    flags = [f"--mib={mib}", f"--repeats={arguments.repeats}"]
    try:
        if arguments.part == "quick":
            for rate in ("2gbit", "10gbit", "25gbit"):
                hosts("up", "2", rate)
                run_job(rate, *flags)
            return
        hosts("up", "2", "1gbit")
        hosts("delay", "1", "25", "0.1")
        run_job("50 ms, 0.1% lost", *flags, "--gloo")
        hosts("up", "2", "1gbit")
        hosts("nat", "1")
        hosts("delay", "1", "25", "0.1")
        run_job("the same, with one host behind NAT", *flags)
    finally:
        hosts("down")


if __name__ == "__main__":
    main()
