"""Runs a block on the side, to learn what checkpointing it, or a part of it, would save and cost.

Parts differ much in that: a transformer's MLP holds more bytes for its time than its attention.
"""

import contextlib
import functools
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from accl.train import _models, _stages
from accl.train._job_state import JobState
from accl.train._snapshot import preserved
from accl.train.checkpointing import elementwise, stage
from accl.train.checkpointing.meters import Meter

OVERHEAD_SECONDS = 1e-4  # Of any checkpoint.
LEAST_PART_SHARE = 0.02  # Of its block's bytes.
ELEMENTWISE = "(elementwise)"  # Stands among a block's parts for its cheap results.


def parts_of(block: nn.Module) -> dict[str, nn.Module]:
    """Its children that have weights. A list, or an only child, stands for its own children."""
    children = {
        name: child
        for name, child in block.named_children()
        if next(child.parameters(), None) is not None
    }
    parts: dict[str, nn.Module] = {}
    for name, child in children.items():
        if len(children) == 1 or isinstance(child, nn.ModuleList | nn.ModuleDict):
            parts |= {f"{name}.{inner}": part for inner, part in parts_of(child).items()}
        else:
            parts[name] = child
    return parts


def copied(inputs: Any) -> Any:
    """For a pass that may change them in place."""
    return tree_map_only(torch.Tensor, torch.clone, inputs)


def versions(inputs: Any) -> list[int]:
    return [tensor._version for tensor in _models.tensors_in(inputs)]


@dataclass
class Timing:
    """By the name of a part, or "" for the whole block."""

    seconds: dict[str, float] = field(default_factory=dict)
    unfit: set[str] = field(default_factory=set)  # Their inputs change before they are recomputed.
    stateful: bool = False


class Probe:
    def __init__(self, block: nn.Module, forward: _stages.Forward, args: Any, kwargs: Any):
        self._block, self._forward, self._inputs = block, forward, (args, kwargs)
        self._parts = parts_of(block)
        self._job_state = JobState()

    @functools.cached_property
    def _writes_outside(self) -> bool:
        """As to a global list. Asking also lets _aside() undo that."""
        args, kwargs = copied(self._inputs)
        with stage.no_autocast_cache(), preserved(self._block):
            with self._job_state.watching():
                self._forward(*args, **kwargs)
            return self._job_state.restore()

    def time(self) -> Timing:
        timing, device = Timing(), _models.device_of(self._block)
        calls: list[tuple[str, Any, list[int]]] = []

        def timed(name: str, forward: _stages.Forward, args: Any, kwargs: Any) -> Any:
            calls.append((name, (args, kwargs), versions((args, kwargs))))
            _models.synchronize(device)
            start = time.perf_counter()
            outputs = forward(*args, **kwargs)
            _models.synchronize(device)
            spent = time.perf_counter() - start + OVERHEAD_SECONDS
            timing.seconds[name] = timing.seconds.get(name, 0) + spent
            return outputs

        # Apart, since waiting for each part would slow the whole.
        with self._aside({name: _Through(timed, name) for name in self._parts}):
            args, kwargs = copied(self._inputs)
            self._forward(*args, **kwargs)
        with self._aside({}) as snapshot:
            timed("", self._forward, *copied(self._inputs))
            timing.stateful = snapshot.anything_changed()
        timing.unfit = {name for name, inputs, before in calls if versions(inputs) != before}
        if self._writes_outside:  # It would write again, in the backward pass.
            timing.unfit |= {"", *self._parts}
        with self._aside({}), contextlib.closing(elementwise.Rehearsal()) as rehearsal:
            args, kwargs = copied(self._inputs)
            rehearsal.run(self._forward, *args, **kwargs)
            timed(ELEMENTWISE, rehearsal.remake, (), {})
            if not rehearsal.is_exact():
                timing.unfit.add(ELEMENTWISE)
        return timing

    def weigh(self, meter: Meter, unfit: Collection[str]) -> dict[str, int]:
        """The bytes that a checkpoint would save."""
        whole = self._kept(meter, ())
        saved = {
            name: whole - self._kept(meter, [name]) for name in self._parts if name not in unfit
        }
        saved = {name: size for name, size in saved.items() if size > LEAST_PART_SHARE * whole}
        if len(saved) > 1:  # One part's checkpoint may keep what another's let go.
            share = min((whole - self._kept(meter, saved)) / sum(saved.values()), 1)
            saved = {name: int(size * share) for name, size in saved.items()}
        cheap = 0 if ELEMENTWISE in unfit else whole - self._kept(meter, [ELEMENTWISE])
        if cheap > LEAST_PART_SHARE * whole:
            saved[ELEMENTWISE] = cheap
        return saved | {"": 0 if "" in unfit else whole}

    def _kept(self, meter: Meter, checkpointed: Collection[str]) -> int:
        """For the backward pass, beside its inputs and outputs."""
        parts = self._parts.keys() & checkpointed
        with self._aside({name: stage.Checkpoint(stateful=False) for name in parts}):
            args, kwargs = copied(self._inputs)
            if ELEMENTWISE in checkpointed:
                outputs = elementwise.Hooks().run(self._forward, *args, **kwargs)
            else:
                outputs = self._forward(*args, **kwargs)
            with_graph = meter.live()
            outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)
            return with_graph - meter.live()

    @contextlib.contextmanager
    def _aside(self, stages: dict[str, Any]) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            if self._writes_outside:
                stack.callback(self._job_state.restore)
            for name, each in stages.items():
                _stages.add(self._parts[name], each)
                stack.callback(_stages.remove, self._parts[name], type(each))
            stack.enter_context(stage.no_autocast_cache())
            yield stack.enter_context(preserved(self._block))


class _Through(_stages.Stage):
    order = _stages.Order.CHECKPOINT

    def __init__(self, function: _stages.Forward, name: str):
        self._function, self._name = function, name

    def __call__(self, module: Any, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._name, forward, args, kwargs)
