"""A job that knows nothing of ACCL. usage: job.py BACKEND [FOLDER]

With a folder it spawns two ranks, which meet there. Otherwise a launcher has started it.
"""

import os
import sys

import torch
import torch.distributed as dist


def train(rank, backend, init_method):
    place = {"rank": rank, "world_size": 2} if init_method else {}
    dist.init_process_group(backend, init_method, **place)
    dist.new_group([1])
    total = torch.tensor(dist.get_rank() + 0.5)
    dist.all_reduce(total)
    carrier = dist.group.WORLD._get_backend(torch.device("cpu")).name()
    report = f"{dist.get_backend()} on {carrier}: {total.item()}\n"
    os.write(1, report.encode())  # In one piece, since the ranks share the stream.
    dist.destroy_process_group()


def spawn(backend, folder):
    torch.multiprocessing.spawn(train, (backend, f"file://{folder}/store"), nprocs=2)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        spawn(*sys.argv[1:])
    else:
        train(int(os.environ["LOCAL_RANK"]), sys.argv[1], None)
