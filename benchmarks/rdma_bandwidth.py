"""Compares ACCL's one-way rate over RDMA with ib_write_bw's. Any launcher may start its two ranks.

Rank 1 sends an array of its own to rank 0, so ACCL's rate includes a copy at each end.
Arguments after `--` go to ib_write_bw, such as `-d mlx5_0`, or `-R`, which iWARP needs.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import time

import numpy as np

import accl

PERFTEST_MESSAGE = 256 << 10  # As large as ACCL's writes.
PERFTEST_SECONDS = 120


def time_accl(comm: accl.Communicator, size: int) -> float:
    """Bytes a second, on rank 1. A send this large ends when the receiver has all of it."""
    sent = np.arange(size // 8, dtype=np.int64)
    received = np.full_like(sent, -1)
    comm.barrier()
    start = time.perf_counter()
    if comm.rank == 1:
        comm.send(sent, 0)
    else:
        comm.recv(received, 1)
    seconds = time.perf_counter() - start
    comm.barrier()
    if comm.rank == 0 and not np.array_equal(received, sent):
        raise SystemExit("the data arrived wrong")
    return sent.nbytes / seconds


def time_perftest(comm: accl.Communicator, size: int, server: str, extra: list[str]) -> float:
    """Bytes a second, on rank 1."""
    count = max(5, size // PERFTEST_MESSAGE)
    command = ["ib_write_bw", "-F", "-s", str(PERFTEST_MESSAGE), "-n", str(count), *extra]
    if comm.rank == 0:
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as listener:
            try:
                comm.barrier()
                comm.barrier()
                listener.wait(PERFTEST_SECONDS)
            finally:
                listener.kill()
        return 0.0
    comm.barrier()
    time.sleep(2)  # Nothing tells when the server has begun to listen.
    client = subprocess.run(
        [*command, server], capture_output=True, text=True, timeout=PERFTEST_SECONDS, check=False
    )
    rows = [line.split() for line in client.stdout.splitlines()]
    rates = [float(row[3]) for row in rows if row[:1] == [str(PERFTEST_MESSAGE)]]
    if client.returncode != 0 or not rates:
        raise SystemExit(f"ib_write_bw failed:\n{client.stdout}{client.stderr}")
    comm.barrier()
    return rates[0] * 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", help="rank 0's address; with -R, the one on its RDMA NIC")
    parser.add_argument("--mib", type=int, default=1024, help="the array's size (default: 1024)")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("perftest", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if min(options.mib, options.repeats) < 1:
        parser.error("--mib and --repeats must be at least 1")
    if shutil.which("ib_write_bw") is None:
        parser.error("ib_write_bw is not on PATH; install perftest")

    os.environ["ACCL_TRANSPORT"] = "rdma"
    size = options.mib << 20
    with accl.Communicator.from_env() as comm:
        if comm.size != 2:
            parser.error(f"this needs 2 ranks, not {comm.size}")
        time_accl(comm, size)  # Connects and registers.
        rounds = [
            (time_accl(comm, size), time_perftest(comm, size, options.server, options.perftest))
            for _ in range(options.repeats)
        ]
        if comm.rank == 1:
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            print(f"ACCL {ours / 1e6:.1f} MB/s, ib_write_bw {theirs / 1e6:.1f} MB/s", end=", ")
            print(f"ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
