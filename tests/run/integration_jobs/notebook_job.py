"""Runs cells in a Jupyter kernel, and prints what a notebook would show."""

import threading

from jupyter_client.manager import start_new_kernel

TRAIN = """
import os, torch, torch.distributed as dist

def train():
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
    assert total == 3 and accl.in_use(dist.group.WORLD)
    dist.destroy_process_group()

def start(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    train()

torch.multiprocessing.start_processes(start, nprocs=2, start_method="fork")
"""
THREADS = """
from concurrent.futures import ThreadPoolExecutor

def join():
    id = accl.unique_id()
    other = pool.submit(accl.Communicator, id, 1, 2)
    return accl.Communicator(id, 0, 2), other.result()

pool = ThreadPoolExecutor(1)
comm, peer = join()
"""
GO_ON = """
comm.close(), peer.close()
comm, peer = join()
pool.submit(peer.all_reduce, 2)
assert comm.all_reduce(1) == 3
"""

manager, client = start_new_kernel(startup_timeout=120)


def error_of(cell):
    reply = client.execute_interactive(cell, timeout=200, output_hook=show)
    return reply["content"].get("ename")


def show(message):
    content = message["content"]
    print(content.get("text", ""), *content.get("traceback", []), end="")


try:
    for cell in ["import accl; accl.enable()", TRAIN] * 2 + [THREADS]:  # Cells get run again.
        assert error_of(cell) is None
    threading.Timer(2, manager.interrupt_kernel).start()
    assert error_of("comm.barrier()") == "KeyboardInterrupt"
    assert error_of(GO_ON) is None
finally:
    manager.shutdown_kernel()
