"""Holds the cost model against calls that this machine's CPUs limit, with and without their rates.

python benchmarks/cost_model_cpu.py [--each]

The rates come from NumPy's copies, plain sockets and a group of one rank, so none is fitted to the
sweeps. Hosts are ranks with ACCL_TRANSPORT=tcp, on loopback, which has no limit of its own.
"""

import argparse
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from cost_model import LARGE, points, row, summary

import accl
from accl.bench.limits import measure_copy_rate

NO_LIMIT = 1e12
CACHED_BYTES = 2 << 20  # Beyond a core's own cache, as what passes between ranks is.
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
# Ranks, whether each is a host, and the compression.
TESTBEDS = {
    "one host, 2 ranks": (2, False, None),
    "2 hosts": (2, True, None),
    "4 hosts": (4, True, None),
    "2 hosts, bf16": (2, True, "bf16"),
}


def seconds_for(action: Callable[[], object], count: int) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        for _ in range(count):
            action()
        times.append((time.perf_counter() - start) / count)
    return median(times)


def cache_rate(_: int) -> float:
    target, source = np.ones((2, CACHED_BYTES), np.uint8)
    return CACHED_BYTES / seconds_for(lambda: np.copyto(target, source), 200)


def socket_rate(_: int) -> float:
    """One thread both sends and receives."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as receiver,
    ):
        sender.setblocking(False)
        sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        data = memoryview(bytearray(CACHED_BYTES))

        def pass_all() -> None:
            done = 0
            while done < len(data):
                sent = sender.send(data[done : done + (256 << 10)])
                done += receiver.recv_into(data[done:], sent, socket.MSG_WAITALL)

        return len(data) / seconds_for(pass_all, 30)


def call_seconds() -> float:
    with accl.Communicator(accl.unique_id(), 0, 1) as comm:
        array = np.ones(1, np.float32)
        return seconds_for(lambda: comm.all_reduce(array), 2000)


def last_cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip("K\n")) << 10 for size in sizes), default=0)


def cpu_rates(ranks: int) -> dict[str, float]:
    """As one of `ranks` gets them, while all are busy."""
    busy = min(ranks, len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("spawn").Pool(busy) as pool:
        rates = {
            name: sum(pool.map(measure, range(busy), 1)) / ranks
            for name, measure in (("cache", cache_rate), ("socket", socket_rate))
        }
    return rates | {"cache_bytes": last_cache_bytes() / ranks, "call_seconds": call_seconds()}


def sweep(collective: str, ranks: int, apart: bool, compression: str | None) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile() as file:
        words = f"bench {collective} --np {ranks} -b 1K -e 64M -f 4 --seconds 0.05 --repeats 5"
        words += f" --only out-of-place -J {file.name}"
        words += f" --compression {compression}" if compression else ""
        settings = {"ACCL_TRANSPORT": "tcp" if apart else "auto", "ACCL_PROFILE": "none"}
        subprocess.run(
            [sys.executable, "-m", "accl", *words.split()],
            env=os.environ | settings | {"NCCL_SOCKET_IFNAME": "lo", "ACCL_LOSSLESS": "0"},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return json.loads(Path(file.name).read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--each", action="store_true", help="also list every size")
    options = parser.parse_args()
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    print("An error is the predicted time over the measured one, less 1. Large is from 1 MiB.\n")
    row("testbed", "rates", "small: median", "worst", "large: median", "worst")
    print("|---|---|--:|---|--:|---|")
    for name, (ranks, apart, compression) in TESTBEDS.items():
        plain = {"network": NO_LIMIT, "memory": measure_copy_rate(ranks) / ranks}
        rates = {"memory's": plain, "all": plain | cpu_rates(ranks)}
        served = [one for one in COLLECTIVES if not compression or one != "all_gather"]
        sweeps = [sweep(collective, ranks, apart, compression) for collective in served]
        for which, given in rates.items():
            found = [one for done in sweeps for one in points(done, given, ranks if apart else 1)]
            small, large = ([o for o in found if (o.size >= LARGE) == big] for big in (False, True))
            row(name, which, *summary(small), *summary(large))
        if options.each:
            print({rate: f"{value:.3g}" for rate, value in given.items()})
            for one in found:
                print(f"{one.label:28}{one.predicted * 1e6:10.1f}{one.measured * 1e6:10.1f} µs")


if __name__ == "__main__":
    main()
