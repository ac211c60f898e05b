"""Fits a line on four processes, kills rank 0 half-way, and finishes on the other three.

    python examples/shrink.py

It starts its own ranks, because torchrun and mpirun end a whole job when one rank dies.
"""

import multiprocessing
import os
import signal

import numpy as np

import accl

RANKS = 4
STEPS = 200
TRUTH = np.array([2.0, -3.0, 0.5])


def gradient(comm: accl.Communicator, step: int, weights: np.ndarray) -> np.ndarray:
    inputs = np.random.default_rng(step).normal(size=(60, len(TRUTH)))[comm.rank :: comm.size]
    total = inputs.T @ (inputs @ weights - inputs @ TRUTH) / 60
    comm.all_reduce(total)  # If it fails, `total` is garbage, and `weights` are still good.
    return total


def catch_up(comm: accl.Communicator, step: int, weights: np.ndarray) -> tuple[int, np.ndarray]:
    """The last call may have succeeded on some ranks only, so all take rank 0's state."""
    state = np.append(weights, step)
    comm.broadcast(state, 0)
    return int(state[-1]), state[:-1]


def train(id: bytes, rank: int) -> None:
    comm = accl.Communicator(id, rank, RANKS, timeout=60)
    step, weights, in_step = 0, np.zeros_like(TRUTH), True
    while step < STEPS:
        if rank == 0 and step == STEPS // 2:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            if not in_step:
                step, weights = catch_up(comm, step, weights)
                in_step = True
                continue
            weights = weights - 0.1 * gradient(comm, step, weights)
            step += 1
        except (accl.PeerLostError, accl.TimedOutError, accl.AbortedError) as error:
            with comm as failed:
                comm = failed.shrink()  # Raises if the others have gone on without this rank.
            in_step = False
            if comm.rank == 0:
                print(f"lost {error.ranks} at step {step}; going on with {comm.parent_ranks}")
    if comm.rank == 0:
        print(f"{comm.size} ranks found {weights.round(4).tolist()}")
    comm.close()


def main() -> None:
    id = accl.unique_id()
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=train, args=(id, rank)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    raise SystemExit(any(process.exitcode for process in ranks[1:]))


if __name__ == "__main__":
    main()
