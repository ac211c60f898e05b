"""vLLM's own NCCL communicator on host tensors. usage: vllm_job.py setting|preload"""

import ctypes
import importlib
import os
import sys
import types

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators import pynccl, pynccl_wrapper

# As a torch with CUDA would: NVIDIA's library comes first, unless another is preloaded.
if sys.argv[1] == "setting":
    (folder,) = importlib.import_module("nvidia.nccl").__path__
    ctypes.CDLL(f"{folder}/lib/libnccl.so.2", ctypes.RTLD_GLOBAL)
torch.version.cuda = "13.0"
pynccl.current_stream = lambda: types.SimpleNamespace(synchronize=lambda: None)
pynccl.PyNcclCommunicator._stream_handle = lambda self, stream: 0

dist.init_process_group("gloo")
rank = dist.get_rank()
comm = pynccl.PyNcclCommunicator(dist.group.WORLD, "cpu")
mine = torch.full((4,), rank + 1, dtype=torch.bfloat16)
assert comm.all_reduce(mine).tolist() == [3] * 4
comm.all_gather(out := mine.new_empty(8), mine)
assert out.tolist() == [1] * 4 + [2] * 4
comm.reduce_scatter(out := mine.new_empty(2), mine)
assert out.tolist() == [3] * 2
comm.all_gatherv(out := mine.new_empty(4), mine[: 1 + 2 * rank], [1, 3])
assert out.tolist() == [1, 2, 2, 2]
comm.reduce_scatterv(out := mine.new_empty(1 + 2 * rank), mine, [1, 3])
assert out.tolist() == [3] * (1 + 2 * rank)
comm.broadcast(out := mine.clone(), 1)
assert out.tolist() == [2] * 4
(comm.send if rank == 0 else comm.recv)(mine, 1 - rank)
assert mine.tolist() == [1] * 4

kind = pynccl_wrapper.ncclCommProperties
properties = kind(size=ctypes.sizeof(kind), magic=0xCAFEBEEF, version=22809, ginType=9)
comm.nccl.NCCL_CHECK(comm.nccl._funcs["ncclCommQueryProperties"](comm.comm, properties))
assert (properties.rank, properties.nRanks, properties.ginType) == (rank, 2, 0)
os.write(1, f"NCCL {comm.nccl.ncclGetVersion()} works\n".encode())
dist.destroy_process_group()
