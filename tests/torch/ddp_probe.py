"""A model whose gradients are its inputs, so that every rank knows what all the others sent."""

import contextlib
import io
import os
from collections.abc import Iterator
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from accl.torch import models
from torch_ranks import TIMEOUT, sample

SHAPES = [(40, 30), (30,), (), (50, 20), (8, 4, 3, 3), (40, 30), (1500,), (33, 31)]


class Probe(nn.Module):
    def __init__(self, shapes=SHAPES, dtype=torch.float32):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in shapes)
        self.register_buffer("kept", torch.zeros(1000))

    def forward(self, gradients):
        """A gradient of None leaves its parameter unused."""
        pairs = zip(self.weights, gradients, strict=True)
        return sum((w * g.to(w)).sum() for w, g in pairs if g is not None)


def wrap(me, group, module=None, **options):
    options.setdefault("bucket_cap_mb", 0.004)
    module = (module or Probe()).to(me.device)
    return DistributedDataParallel(module, process_group=group, **options)


def gradients_of(rank, step=0, shapes=SHAPES):
    """Multiples of 12, so that they and their means over up to 4 ranks are exact."""
    sizes = [torch.Size(shape).numel() for shape in shapes]
    parts = (12 * sample(10 * step + rank, sum(sizes))).split(sizes)
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def mean_of(lists, divisor=None):
    """Of each parameter. None if no rank used it."""
    used = [[g for g in column if g is not None] for column in zip(*lists, strict=True)]
    return [sum(column) / (divisor or len(lists)) if column else None for column in used]


def take_gradients(model):
    found = [None if p.grad is None else p.grad.to("cpu", copy=True) for p in model.parameters()]
    model.zero_grad()
    return found


def reduce(model, gradients):
    model(gradients).backward()
    return take_gradients(model)


@contextlib.contextmanager
def group_with(me, hosts=2, **settings: str) -> Iterator[dist.ProcessGroup]:
    """A group of all ranks, spread over `hosts`, with the settings in force while it lasts."""
    with mock.patch.dict(os.environ, NCCL_HOSTID=f"host{me.rank * hosts // me.size}", **settings):
        group = dist.new_group(timeout=TIMEOUT)
        yield group
    dist.barrier()
    dist.destroy_process_group(group)


@contextlib.contextmanager
def printing(me, *patterns: str) -> Iterator[None]:
    """Rank 0 must print one line for each pattern, and the others nothing."""
    models._said.clear()
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        yield
    lines = [line for line in printed.getvalue().splitlines() if line.startswith("ACCL")]
    assert len(lines) == (len(patterns) if me.rank == 0 else 0), lines
    assert all(pattern in line for pattern, line in zip(patterns, lines, strict=False)), lines
