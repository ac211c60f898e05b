"""A region is a module that is compiled as one. Those of a kind share their code and mode."""

import contextlib
import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_leaves

from accl._text import log
from accl.train import _models, _stages
from accl.train.compiler.modes import EAGER, Runner


@dataclass
class Kind:
    name: str
    dynamic: bool
    count: int = 0  # Of calls in a step.
    signatures: set[Hashable] = field(default_factory=set)
    candidates: dict[str, Runner] = field(default_factory=dict)  # Those that passed their trial.
    seconds: dict[str, float] = field(default_factory=dict)  # For one call, by mode.
    cannot_compile: bool = False
    mode: str = EAGER
    missed: bool = False  # Whether a call in this step had shapes that it was not compiled for.

    def choose(self, mode: str) -> None:
        for name in self.candidates.keys() - {mode}:
            self.candidates.pop(name).close()
        self.mode = mode if mode in self.candidates else EAGER

    def run(self, module: nn.Module, forward: _stages.Forward, args: Any, kwargs: Any) -> Any:
        if self.mode == EAGER:
            return forward(*args, **kwargs)
        if not self.dynamic and signature(module, args, kwargs) not in self.signatures:
            # An epoch's short last batch is not worth a compilation.
            self.missed = True
            with _statistics_apart(module):
                return forward(*args, **kwargs)
        try:
            return self.candidates[self.mode](module, forward, args, kwargs)
        except Exception as error:
            if torch._C._current_graph_task_id() != -1:
                raise  # A checkpoint ends its recomputation with an exception.
            reason = describe(error)
        # If the fault is the model's or its input's, this raises it as eager mode would.
        outputs = forward(*args, **kwargs)
        log(f"compile: {type(module).__name__} goes back to eager mode: {reason}")
        self.choose(EAGER)
        return outputs


class Block(_stages.Stage):
    """A region inside the model."""

    order = _stages.Order.COMPILE

    def __init__(self) -> None:
        self.kind: Kind | None = None
        self.try_out: Callable[..., Kind] | None = None  # Set for the step of the trials.

    def __call__(self, module: Any, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if self.try_out:
            self.kind = self.try_out(module, forward, args, kwargs)
        return (
            self.kind.run(module, forward, args, kwargs) if self.kind else forward(*args, **kwargs)
        )


@contextlib.contextmanager
def _statistics_apart(module: nn.Module) -> Iterator[None]:
    """An eager batch norm saves its running statistics, and a compiled one marks them as changed.

    With both in one step, backward() would fail. An alias has a mark of its own.
    """
    with contextlib.ExitStack() as stack:
        for norm in module.modules():
            if isinstance(norm, _NormBase) and norm.track_running_stats:
                table: Any = norm._buffers
                stack.callback(table.update, dict(table))
                table.update({name: buffer.data for name, buffer in table.items()})
        yield


def signature(module: nn.Module, args: Any, kwargs: Any) -> Hashable:
    """What commonly makes Dynamo compile again."""
    inputs = tuple(
        (tuple(leaf.shape), leaf.dtype, leaf.requires_grad)
        if isinstance(leaf, torch.Tensor)
        else type(leaf).__name__
        for leaf in tree_leaves((args, kwargs))
    )
    autocast = tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    )
    return module.training, autocast, tuple(kwargs), inputs


def name_kind(module: nn.Module) -> str:
    """The same on every rank and in every run."""
    weights = [(name, tuple(each.shape), each.dtype) for name, each in module.named_parameters()]
    return f"{_models.kind_of(module)}:{digest(weights)[:6]}"


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def describe(error: BaseException) -> str:
    """In one line. Dynamo wraps a backend's error in pages of advice."""
    cause = getattr(error, "inner_exception", error)
    first = next((line.strip() for line in str(cause).splitlines() if line.strip()), "")
    return first if type(cause).__name__ == "Unfit" else f"{type(cause).__name__}: {first[:200]}"
