"""`recompute`: checkpoints just enough of a model's blocks for a step to fit in memory."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from accl.errors import InvalidArgumentError, UnsupportedError
from accl.sizes import parse_size
from accl.train import _models
from accl.train._snapshot import preserved
from accl.train.checkpointing import meters
from accl.train.checkpointing.advice import Advice
from accl.train.checkpointing.profiler import Profiler, obstacle
from accl.train.compiler import tuner

ADAM_COPIES = 2  # Of the weights, in the state that the optimizer has yet to make.


def recompute(model: nn.Module, step: Callable[[], Any], memory: str | int | None = None) -> Advice:
    """Measures three calls of `step`, and checkpoints the blocks that make it fit in `memory`.

    `step` runs a forward and a backward pass on the largest batch, and leaves no trace in the
    model. `memory` is bytes, or a size such as "20GiB". By default it is what the device has free,
    less a margin and room for Adam's state. Under DDP or FSDP2 all ranks must call this together.
    """
    inner = _models.unwrap(model, "recompute")
    if not callable(step):
        raise InvalidArgumentError(f"step must be a function, not {type(step).__name__}")
    budget = None if memory is None else _bytes(memory)
    if reason := obstacle(inner):
        raise UnsupportedError(f"cannot recompute {_models.kind_of(inner)}: {reason}")
    profiler = Profiler(inner)
    try:
        with tuner.held(), torch.enable_grad(), _gradients_aside(inner):
            _rehearse(inner, step)
            with profiler.measuring_memory():
                # In the second, DDP lays its buckets out anew, and the meter learns what lasts.
                for _ in range(2):
                    profiler.begin_step()
                    _rehearse(inner, step)
                    profiler.end_span()
        if budget is None:
            trained = (_models.local(each) for each in inner.parameters() if each.requires_grad)
            state = ADAM_COPIES * sum(weight.nbytes for weight in trained)
            budget = meters.available(_models.device_of(inner), profiler.resting) - state
        advice = profiler.advise(budget)
        advice.check()
    except BaseException:
        profiler.abandon()
        raise
    profiler.apply(advice)
    for line in str(advice).splitlines():
        _models.say(line)
    return advice


def _bytes(memory: str | int) -> int:
    try:
        size = parse_size(memory) if isinstance(memory, str) else memory
    except argparse.ArgumentTypeError:
        size = 0
    if not isinstance(size, int | float) or not 1 <= size < 2**63:
        raise InvalidArgumentError(f'memory takes bytes or a size such as "20GiB", not {memory!r}')
    return int(size)


def _rehearse(model: nn.Module, step: Callable[[], Any]) -> None:
    with preserved(model):
        step()
    model.zero_grad()


@contextlib.contextmanager
def _gradients_aside(model: nn.Module) -> Iterator[None]:
    """In host memory, where they do not count towards the peak."""
    kept = [
        (weight, _models.local(weight.grad).to("cpu", copy=True))
        for weight in model.parameters()
        if weight.grad is not None
    ]
    model.zero_grad()
    try:
        yield
    finally:
        model.zero_grad()
        for weight, values in kept:
            if _models.is_sharded(weight):
                weight.grad = torch.empty_like(weight, dtype=values.dtype)
                _models.local(weight.grad).copy_(values)
            else:
                weight.grad = values.to(weight.device)
