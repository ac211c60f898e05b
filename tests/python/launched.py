"""The script that test_start_up.py gives to real launchers. Each rank writes a file."""

import sys
from pathlib import Path

import numpy as np

import accl

if __name__ == "__main__":
    how, folder = sys.argv[1:]
    if how == "mpi":
        from mpi4py import MPI

        reversed_world = MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank)
        groups = [accl.Communicator.from_mpi(comm) for comm in (MPI.COMM_WORLD, reversed_world)]
        assert groups[1].rank == reversed_world.rank
    else:
        groups = [accl.Communicator.from_env() for _ in range(2)]
        assert not {"torch", "cupy", "mpi4py"} & sys.modules.keys()
    array = np.array([groups[0].rank + 1])
    for group in groups:
        group.all_reduce(array)
    Path(folder, str(groups[0].rank)).write_text(str(array[0]))
