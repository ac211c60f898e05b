"""Runs a test's body on every rank of a job that is started once.

@on_ranks
def test_sum(me):                 # Once on CPU tensors and, marked `gpu`, once on CUDA tensors.
    tensor = me.put(sample(me.rank))
    dist.all_reduce(tensor)
    same(tensor, sum(me.each(sample)))
"""

import contextlib
import functools
import importlib
import inspect
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ranks import Ranks

TIMEOUT = timedelta(seconds=20)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

cpu_only = pytest.mark.parametrize("job", ["cpu"], indirect=True)
cuda_only = pytest.mark.parametrize(
    "job", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
both_modes = pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])


@dataclass
class Rank:
    rank: int
    size: int
    device: torch.device

    @property
    def next(self) -> int:
        return (self.rank + 1) % self.size

    @property
    def previous(self) -> int:
        return (self.rank - 1) % self.size

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, copy=True)

    def blank(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Filled with a value that no sample holds."""
        return self.put(torch.full(shape, 99).to(dtype))

    def each(self, function: Callable, *args, **kwargs) -> list:
        return [function(rank, *args, **kwargs) for rank in range(self.size)]


def sample(seed: int, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Small whole numbers, so that sums are exact in any order."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-20, 21, shape or (37,), generator=generator).to(dtype)


def same(actual, expected) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def finish(work: dist.Work | None) -> None:
    if work is not None:
        work.wait()


@contextlib.contextmanager
def fails(*patterns: str) -> Iterator[None]:
    with pytest.raises(dist.DistBackendError) as caught:
        yield
    for pattern in patterns:
        caught.match(pattern)


@contextlib.contextmanager
def spare_group(timeout: timedelta = TIMEOUT) -> Iterator[dist.ProcessGroup]:
    """A group to break. Its failed CUDA calls raise, where by default they end the process."""
    with mock.patch.dict(os.environ, TORCH_NCCL_BLOCKING_WAIT="1"):
        group = dist.new_group(timeout=timeout)
    dist.barrier()  # Or a quick rank could break it under one that is still joining.
    yield group
    dist.barrier()  # Or a slow rank would hear that the others have left, and not the cause.
    dist.destroy_process_group(group)


def join(me, kind: str = "cpu") -> Rank:
    device = torch.device("cuda:0" if kind == "cuda" else "cpu")
    if not dist.is_initialized():
        if kind == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.init()
        bound = device if kind == "cuda" else None
        dist.init_process_group("accl", timeout=TIMEOUT, device_id=bound)
    return Rank(me.rank, me.size, device)


def _run_case(me, kind: str, module: str, name: str, arguments: dict) -> None:
    case = getattr(importlib.import_module(module), name).__wrapped__
    case(join(me, kind), **arguments)
    dist.barrier()  # So that a late failure is blamed on this case, and not on the next.


class Job:
    """Ranks in a default group. After a failure they are replaced, so cases fail one by one."""

    MOST_SECONDS_FAILING = 200

    def __init__(self, kind: str, size: int):
        self.kind = kind
        self.size = size
        self._ranks: Ranks | None = None
        self._seconds_failing = 0.0

    def run(self, case: Callable, arguments: dict) -> None:
        __tracebackhide__ = True
        if self._seconds_failing > self.MOST_SECONDS_FAILING:
            pytest.fail(f"not run: failed {self.kind} cases have taken too long", pytrace=False)
        start = time.monotonic()
        self._ranks = self._ranks or Ranks(self.size, LOOPBACK)
        try:
            self._ranks.run(
                _run_case, self.kind, case.__module__, case.__name__, arguments, timeout=60
            )
        except BaseException:
            self._seconds_failing += time.monotonic() - start
            self.close()
            raise

    def close(self) -> None:
        if self._ranks:
            self._ranks.close()
        self._ranks = None


def on_ranks(case: Callable) -> Callable:
    @functools.wraps(case)
    def test(job: Job, **arguments) -> None:
        __tracebackhide__ = True
        job.run(case, arguments)

    me, *others = inspect.signature(case).parameters.values()
    test.__signature__ = inspect.Signature([me.replace(name="job"), *others])
    return test
