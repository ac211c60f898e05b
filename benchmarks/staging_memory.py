"""Reports the memory that ACCL adds to a rank. Run it under mpirun or torchrun.

mpirun -n 8 python benchmarks/staging_memory.py [--cuda]
"""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np

import accl

MIB = 2**20
GROUPS = 20


def host_bytes() -> int:
    """This process's private memory, and its share of the shared memory that it maps."""
    rollup = Path("/proc/self/smaps_rollup").read_text()
    return 1024 * sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem):\s+(\d+)", rollup, re.MULTILINE)))


def exercise(comm: accl.Communicator, array: Any) -> None:
    comm.all_reduce(array)
    comm.all_to_all(array, out=array)
    comm.broadcast(array, root=0)
    comm.synchronize()


def mean_over_ranks(comm: accl.Communicator, value: float) -> float:
    values = np.array([value], dtype=np.float64)
    comm.all_reduce(values, op="avg")
    return float(values[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="also use CuPy arrays, on one GPU")
    cuda = parser.parse_args().cuda
    arrays: list[Any] = [
        np.ones(840 * 80_000, dtype=np.float32)
    ]  # 256 MiB; 1 to 8 ranks divide it.
    if cuda:
        import cupy

        arrays.append(cupy.asarray(arrays[0]))
    start = host_bytes()
    with accl.Communicator.from_env() as comm:
        free_on_gpu = cupy.cuda.runtime.memGetInfo()[0] if cuda else 0
        comm.barrier()
        for array in arrays:
            exercise(comm, array)
        comm.barrier()
        staging = mean_over_ranks(comm, host_bytes() - start)
        on_gpu = (free_on_gpu - cupy.cuda.runtime.memGetInfo()[0]) / comm.size if cuda else 0

        start = host_bytes()
        groups = [comm.split(color=0, key=0) for _ in range(GROUPS)]
        for group in groups:
            assert group is not None
            for count in range(840, 840 * 400, 840 * 40):  # Sizes that between them use every slot.
                exercise(group, arrays[0][:count])
        comm.barrier()
        per_group = mean_over_ranks(comm, host_bytes() - start) / GROUPS
        if comm.rank == 0:
            print(f"host memory a rank: {staging / MIB:.1f} MiB")
            print(f"for each further group: {per_group / MIB:.2f} MiB")
            if cuda:
                print(f"GPU memory a rank: {on_gpu / MIB:.1f} MiB")


if __name__ == "__main__":
    main()
