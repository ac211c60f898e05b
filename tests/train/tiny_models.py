"""Small models of plain torch, and a loop that trains them."""

import ctypes
import time
import types

import torch
from torch import nn

from accl.train.checkpointing import probe
from accl.train.compiler import trial

WIDTH = 16

# A busy machine can outlast any short sleep, so slow code moves the trials' clock on instead. They
# would take a write to a plain global for the job's own, and undo it.
_lost = ctypes.c_double()
trial.time = probe.time = types.SimpleNamespace(
    perf_counter=lambda: time.perf_counter() + _lost.value
)


def lose_time(seconds=1.0):
    _lost.value += seconds


def slow_in_eager_mode():
    """So that a backend which compiles nothing still wins, however busy the machine is."""
    if not torch.compiler.is_compiling():
        lose_time()


class Block(nn.Module):
    def __init__(self, width=WIDTH, inner=2 * WIDTH, norm=nn.BatchNorm1d, dropout=0.2, slow=False):
        super().__init__()
        self.up, self.norm = nn.Linear(width, inner), norm(inner)
        self.dropout, self.down = nn.Dropout(dropout), nn.Linear(inner, width)
        self.slow = slow

    def forward(self, x):
        if self.slow:
            slow_in_eager_mode()
        return x + self.down(self.dropout(self.norm(self.up(x)).tanh()))


class Net(nn.Module):
    def __init__(self, depth=2, slow=False, breaks=False, **block):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(slow=slow and breaks, **block) for _ in range(depth))
        self.head = nn.Linear(block.get("width", WIDTH), 1)
        self.slow, self.breaks = slow and not breaks, breaks

    def forward(self, x):
        if self.slow:
            slow_in_eager_mode()
        for block in self.blocks:
            x = block(x)
        if self.breaks and x.sum().isnan():
            raise ValueError("not a number")
        return self.head(x)


def batch(seed, rows=8, device="cpu", width=WIDTH):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)).to(device)


def fit(model, steps=6, optimizer=None, rows=lambda step: 8, first_seed=0):
    """Returns each step's loss. Dropout's masks come from one seed."""
    device = next(model.parameters()).device
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    torch.manual_seed(1)
    losses = []
    for step in range(steps):
        loss = model(batch(first_seed + step, rows(step), device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def assert_same_state(one, other, **tolerance):
    assert list(one.state_dict()) == list(other.state_dict())
    torch.testing.assert_close(one.state_dict(), other.state_dict(), **tolerance)


class Counting:
    """A backend that runs the graph as it is, and counts."""

    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*arguments):
            self.calls += 1
            return graph(*arguments)

        return run


def broken(graph, inputs):
    raise OSError("no compiler here\nand a second line")
