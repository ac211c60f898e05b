"""Uses each native part of an installed wheel, on two ranks. With a GPU, it runs on that too."""

import ctypes
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import accl.torch
from accl import _paths
from accl.torch import build

start = time.perf_counter()
dist.init_process_group("gloo")  # Under `accl run`.
seconds = time.perf_counter() - start


def train(device: torch.device) -> None:
    model = DistributedDataParallel(torch.nn.Linear(4, 1, bias=False, device=device))
    accl.torch.autotune(model)
    for _ in range(5):
        model.zero_grad()
        model(torch.full((1, 4), dist.get_rank() + 1.0, device=device)).backward()
        assert model.module.weight.grad.tolist() == [[1.5] * 4]


def fail_and_go_on() -> None:
    """The error crosses from the core through the adapter and torch to Python."""
    try:
        dist.all_gather([torch.ones(1)] * 2, torch.ones(2))
    except dist.DistBackendError as error:
        assert "has 1 elements, but needs 2" in str(error), error
    else:
        raise AssertionError("a bad call succeeded")
    dist.barrier()


facts = accl.build_info()
assert str(facts.cuda_toolkit).startswith("12"), facts
assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "accl"
for name in ("cpu", "cuda:0") if torch.cuda.is_available() else ("cpu",):
    train(torch.device(name))
fail_and_go_on()
for library in ("libnccl.so.2", "libnccl-net-accl.so"):
    ctypes.CDLL(str(_paths.lib_dir() / library))
for module in (build.load(), build.load_reducer()):
    assert module.__file__.startswith(str(_paths.shipped_torch_dir())), module
print(
    f"torch {torch.__version__}, rank {dist.get_rank()}: init_process_group took {seconds:.2f} s\n",
    end="",
)
dist.destroy_process_group()
