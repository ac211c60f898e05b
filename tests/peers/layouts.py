"""Ways to place ranks on one GPU that between them take every path of the device executor."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import accl
from places import Place
from ranks import Ranks

# NVLinks between pairs of GPUs. The kite has no ring, and needs trees two levels deep.
KITE = {(0, 1): 2, (0, 2): 1, (1, 2): 2, (2, 3): 2}
PAIRS = {(0, 1): 4, (2, 3): 4}
PAIR_AND_ONE = {(0, 2): 4}
TRIANGLE = {(0, 1): 2, (0, 2): 2, (1, 2): 2}


class Layout(NamedTuple):
    processes: int
    threads: int
    chosen: str  # Words in the log for a large all_reduce.
    links: dict | None = None
    env: tuple = ()
    hosts: str = ""


LAYOUTS = {
    "2 threads": Layout(1, 2, "direct"),
    "5 threads": Layout(1, 5, "direct"),
    "one hardware queue": Layout(1, 3, "direct", env=(("CUDA_DEVICE_MAX_CONNECTIONS", "1"),)),
    "threads on a mesh": Layout(1, 4, "ntrees", KITE),
    "threads on bridged pairs": Layout(1, 4, "inside islands", PAIRS),
    "threads on uneven islands": Layout(
        1, 3, "inside islands", PAIR_AND_ONE, (("ACCL_ALGO", "ntrees"),)
    ),
    "threads without peer access": Layout(1, 3, "cpu_reduce", env=(("NCCL_P2P_DISABLE", "1"),)),
    "time-sliced processes": Layout(2, 1, "direct", env=(("ACCL_ALGO", "direct"),)),
    # With a file, processes act as if each had a GPU of its own, which here is slow.
    "processes": Layout(2, 1, "direct", {(0, 1): 4}),
    "processes on two hosts": Layout(
        3, 1, "hybrid .* inside islands", TRIANGLE, (("ACCL_ALGO", "ntrees"),), "aab"
    ),
}


def smi_text(links, gpus):
    """The matrix that `nvidia-smi topo -m` would print."""
    names = [f"GPU{gpu}" for gpu in range(gpus)]
    rows = ["\t" + "\t".join(names)]
    for a, name in enumerate(names):
        lanes = (links.get((min(a, b), max(a, b))) for b in range(gpus))
        cells = [f"NV{count}" if count else "SYS" for count in lanes]
        cells[a] = " X "
        rows.append("\t".join([name, *cells]))
    return "\n".join(rows) + "\n"


def start(layout, folder, prefix=()):
    # A transfer is not paced, so sibling threads need hardware queues of their own.
    env = {"ACCL_LOG": "info", "CUDA_DEVICE_MAX_CONNECTIONS": "32", "NCCL_SOCKET_IFNAME": "lo"}
    if layout.links:
        file = folder / "topo.txt"
        file.write_text(smi_text(layout.links, layout.processes * layout.threads))
        env["ACCL_TOPO_FILE"] = str(file)
    env |= dict(layout.env)
    return Ranks(
        layout.processes,
        lambda rank: env | {"NCCL_HOSTID": layout.hosts[rank : rank + 1]},
        lambda rank: prefix,
    )


def on_each_rank(me, threads, device, function, *args):
    """Calls `function(comm, place, *args)` on each of this process's ranks, in a new group."""
    place = Place(device)
    id = accl.unique_id() if threads > 1 else None
    # Freeing GPU memory waits for the siblings' kernels, so no thread closes before all are done.
    done = threading.Barrier(threads, timeout=30)

    def run(rank):
        stream = (
            place.cupy.cuda.Stream(non_blocking=True) if place.on_gpu else contextlib.nullcontext()
        )
        comm = (
            accl.Communicator(id, rank, threads, timeout=10, hold_streams=False)
            if id
            else accl.Communicator.from_env(timeout=10, hold_streams=False)
        )
        with comm, stream:
            try:
                return function(comm, place, *args)
            except BaseException:
                comm.abort("a check failed")
                raise
            finally:
                done.wait()

    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(run, rank) for rank in range(threads)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, accl.AbortedError))
    return [future.result() for future in futures]
