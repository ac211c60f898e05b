"""One rank, as a scenario sees it, through torch.distributed. See fronts.py."""

import os
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import reference
from accl.torch import build
from fronts import LONG, Rank

build.load()  # Before any clock starts.

OPS = {"prod": "PRODUCT"}


class TorchRank(Rank):
    dtypes = tuple(
        name for name in reference.ALL_TYPES if name not in ("uint16", "uint32", "uint64")
    )

    def new_stream(self):
        self.stream = torch.cuda.Stream()
        torch.cuda.set_stream(self.stream)

    def put(self, array):
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
        if array.size:
            tensor.view(torch.uint8).numpy()[...] = array.view(np.uint8)
        return tensor.cuda() if self.on_gpu else tensor

    def get(self, buffer):
        dtype = str(buffer.dtype).removeprefix("torch.")
        if buffer.numel() == 0:
            return np.empty(buffer.shape, dtype)
        return buffer.cpu().contiguous().view(torch.uint8).numpy().view(dtype)

    def ticket(self):
        return str(Path(tempfile.mkdtemp(dir=os.environ["STORE_FOLDER"]), "store"))

    def form(self, ticket, rank, size, timeout):
        dist.distributed_c10d._world.group_count = 0  # Torch counts a start-up that failed.
        store = dist.FileStore(ticket)
        dist.init_process_group("accl", None, timedelta(seconds=timeout), size, rank, store)
        return TorchGroup(self, dist.group.WORLD)

    def divide(self, name, members, timeout):
        group = dist.new_group(members, timedelta(seconds=LONG))
        return TorchGroup(self, group) if self.rank in members else None


class TorchGroup:
    def __init__(self, me, group):
        self.me, self.group, self.rank, self.size = me, group, group.rank(), group.size()
        self.abort = group.abort
        self.works = []

    def limit(self, timeout):
        if timeout:
            self.group.set_timeout(timedelta(seconds=timeout))

    def _call(self, function, *arguments, **options):
        if work := function(*arguments, group=self.group, async_op=not self.me.blocking, **options):
            self.works.append(work)

    def finish(self):
        while self.works:
            self.works.pop(0).wait()

    def all_reduce(self, buffer, op="sum"):
        self._call(dist.all_reduce, buffer, getattr(dist.ReduceOp, OPS.get(op, op.upper())))

    def broadcast(self, buffer, root):
        self._call(dist.broadcast, buffer, group_src=root)

    def all_gather(self, buffer, out):
        self._call(dist.all_gather_into_tensor, out, buffer)

    def all_to_all(self, blocks, out_blocks):
        self._call(dist.all_to_all, out_blocks, blocks)

    def receive_from_any(self, buffer):
        dist.recv(buffer, group=self.group)

    def batch(self, transfers):
        kinds = {"send": dist.isend, "recv": dist.irecv}
        self.works += dist.batch_isend_irecv(
            [
                dist.P2POp(kinds[kind], buffer, None, self.group, *tag, group_peer=peer)
                for kind, buffer, peer, *tag in transfers
            ]
        )
        if self.me.blocking:
            self.finish()

    def close(self):
        dist.destroy_process_group(self.group)
