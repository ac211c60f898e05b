"""ACCL beside MPI on host memory, with inputs that stay the same and with ones that are rewritten.

    mpirun -n 2 python benchmarks/fresh_inputs.py

A size sweep sends the same bytes again and again. A library that reads its neighbour's buffer then
finds them in the reader's own cache, which a program that computes between calls never does. A
time here is for the rewriting, the call and a barrier, since the call also slows the next writes.
"""

import mmap
import time
from collections.abc import Callable
from statistics import median

import numpy as np
from mpi4py import MPI

import accl
from accl.sizes import format_bytes

SIZES = [64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20]  # Of a block.
ROUNDS = 15
WORLD = MPI.COMM_WORLD


def allocate(size: int) -> np.ndarray:
    """In small pages, as torch's tensors are. NumPy would ask for huge ones."""
    memory = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
    memory[:] = 1
    return memory


def ratio(comm: accl.Communicator, collective: str, size: int, rewrites: bool) -> float:
    """MPI's time over ACCL's, from rounds in which they take turns."""
    source = allocate(size * comm.size if collective == "all_to_all" else size)
    target = allocate(size * comm.size)
    ours, theirs = {
        "all_gather": (
            lambda: comm.all_gather(source, target),
            lambda: WORLD.Allgather(source, target),
        ),
        "broadcast": (lambda: comm.broadcast(source, 0), lambda: WORLD.Bcast(source, 0)),
        "all_to_all": (
            lambda: comm.all_to_all(source, target),
            lambda: WORLD.Alltoall(source, target),
        ),
    }[collective]

    def seconds(call: Callable[[], object]) -> float:
        times = []
        comm.barrier()
        for _ in range(max(5, min(60, (20 << 20) // size))):
            start = time.perf_counter()
            if rewrites and (collective != "broadcast" or comm.rank == 0):
                np.add(source, 1, out=source)
            call()
            comm.barrier()
            times.append(time.perf_counter() - start)
        return median(times)

    return median(seconds(theirs) / seconds(ours) for _ in range(ROUNDS))


def main() -> None:
    with accl.Communicator.from_mpi(WORLD) as comm:
        lines = [f"{'MPI over ACCL':24}" + "".join(f"{format_bytes(size):>9}" for size in SIZES)]
        for collective in ("all_gather", "broadcast", "all_to_all"):
            for rewrites in (False, True):
                ratios = "".join(f"{ratio(comm, collective, n, rewrites):9.2f}" for n in SIZES)
                lines.append(f"{collective:12}{'rewritten' if rewrites else 'the same':12}{ratios}")
        if comm.rank == 0:
            print("\n".join(lines))


if __name__ == "__main__":
    main()
