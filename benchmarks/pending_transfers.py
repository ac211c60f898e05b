"""Times pending sends and receives by their number, to show that each costs the same.

torchrun --nproc-per-node 2 benchmarks/pending_transfers.py
"""

import time

import numpy as np

import accl


def time_sends(comm: accl.Communicator, count: int) -> float:
    """Seconds for each of `count` sends of 16 bytes, all posted before the first receive."""
    rows = np.zeros((count, 4), "float32")
    comm.barrier()
    start = time.perf_counter()
    for row in rows if comm.rank == 0 else ():
        comm.send(row, 1, async_op=True)
    comm.barrier()
    for row in rows if comm.rank == 1 else ():
        comm.recv(row, 0)
    comm.synchronize()
    return (time.perf_counter() - start) / count


def time_all_reduce(comm: accl.Communicator, receives: int) -> float:
    """The median seconds of a small allreduce, beside `receives` that are never matched."""
    part = comm.split(0)
    assert part is not None
    with part:
        for row in np.zeros((receives, 4), "float32"):
            part.recv(row, 1 - part.rank, async_op=True)
        array, times = np.zeros(256, "float32"), []
        for _ in range(2000):
            start = time.perf_counter()
            part.all_reduce(array)
            times.append(time.perf_counter() - start)
    return float(np.median(times))


def main() -> None:
    with accl.Communicator.from_env() as comm:
        rows = {f"each of {count} sends": time_sends(comm, count) for count in (1500, 15_000)}
        for count in (0, 1, 10_000):
            rows[f"allreduce beside {count} receives"] = time_all_reduce(comm, count)
        for name, seconds in rows.items() if comm.rank == 0 else ():
            print(f"{name}: {seconds * 1e6:.1f} us")


if __name__ == "__main__":
    main()
