"""Runs a block under torch's checkpoint."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from accl.train import _models, _stages
from accl.train._snapshot import Snapshot, preserved


class Checkpoint(_stages.Stage):
    order = _stages.Order.CHECKPOINT

    def __init__(self, stateful: bool):
        self.stateful = stateful  # Whether its forward changes anything, as batch norm's does.

    def __call__(self, module: Any, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if not torch.compiler.is_compiling():
            repeats = can_repeat(args, kwargs)
            return (
                run(module, forward, args, kwargs, self.stateful)
                if repeats
                else forward(*args, **kwargs)
            )
        if self.stateful:  # Where Dynamo gives up on a checkpoint, side effects happen twice.
            return torch.compiler.disable(self.__call__)(module, forward, *args, **kwargs)  # type: ignore[no-untyped-call]
        return checkpoint(lambda *given: forward(*given, **kwargs), *args, use_reentrant=False)

    def for_copy(self) -> "Checkpoint":
        return Checkpoint(self.stateful)


def can_repeat(args: Any, kwargs: Any) -> bool:
    """Not with a key-value cache, which would grow twice."""
    return not any(_models.is_a(leaf, "Cache") for leaf in tree_leaves((args, kwargs)))


def run(
    module: nn.Module,
    forward: _stages.Forward,
    args: Any,
    kwargs: Any,
    stateful: bool,
    on_recompute: Callable[[], None] = lambda: None,
) -> Any:
    before = Snapshot(module) if stateful else None
    calls = 0

    @contextlib.contextmanager
    def again() -> Iterator[None]:
        on_recompute()
        with preserved(module) if before else contextlib.nullcontext():
            if before:
                before.restore()
            yield

    # Checkpoint's own keywords must not meet the block's, and it finds the device in `args`.
    def call(*_: torch.Tensor) -> Any:
        nonlocal calls
        calls += 1
        with again() if calls > 1 else contextlib.nullcontext(), no_autocast_cache():
            return forward(*args, **kwargs)

    return checkpoint(call, *_models.tensors_in((args, kwargs)), use_reentrant=False)


@contextlib.contextmanager
def no_autocast_cache() -> Iterator[None]:
    """Or a block's cast weights would stay until the whole forward pass ends."""
    was = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was)
