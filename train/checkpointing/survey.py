"""Measures steps in which every block is checkpointed, since a step without might not fit.

Each block also runs once on the side, to show what it would keep. Memory is cut into spans at the
blocks' edges. To keep a block is to add its activations to every span between its forward pass and
its recomputation.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

from accl.errors import InvalidArgumentError
from accl.train import _models, _stages
from accl.train._kv_cache import skip_kv_cache
from accl.train._snapshot import preserved
from accl.train.checkpointing import meters, stage
from accl.train.checkpointing.advice import Advice, Profile, advise
from accl.train.checkpointing.stage import Checkpoint
from accl.train.compiler.regions import name_kind

TIMED_PASSES = 2  # The first pays for whatever is set up lazily.


def obstacle(model: nn.Module) -> str | None:
    if any(
        getattr(each, "gradient_checkpointing", False) or _models.is_a(each, "CheckpointWrapper")
        for each in model.modules()
    ):
        return "it already uses gradient checkpointing"
    if not (blocks := _models.repeated_blocks(model)):
        return "it has no list of repeated blocks"
    if any(map(_models.gathers_inside, blocks.values())):
        return "its blocks' weights are gathered layer by layer as they run"
    return None


class Survey:
    """The first step that follows is timed. A later one runs within measuring_memory()."""

    def __init__(self, model: nn.Module):
        self._model = model
        self._blocks = _models.repeated_blocks(model)
        self._earlier = [_stages.find(block, Checkpoint) for block in self._blocks.values()]
        self._device = _models.device_of(model)
        self._meter: meters.Meter | None = None
        self._groups: list[Any] = []
        self._seconds = np.zeros(len(self._blocks))
        self._stateful = [False] * len(self._blocks)
        self._dropped = np.zeros(len(self._blocks), np.int64)  # Bytes, at this point of the step.
        self._spans: list[tuple[int, Any]] = []  # Each one's peak, and what was dropped.
        self.resting = 0
        skip_kv_cache(model)
        for index, block in enumerate(self._blocks.values()):
            _stages.add(block, _Measured(self, index))

    @contextlib.contextmanager
    def measuring_memory(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._device.type == "cuda":
                self._meter = meters.AllocatorMeter(self._device)
            else:
                self._meter = stack.enter_context(meters.TensorMeter(self._model))
            yield

    def begin_step(self) -> None:
        """Only the last step that is begun counts."""
        assert self._meter
        self._meter.take_peak()
        self._spans, self._dropped[:], self.resting = [], 0, self._meter.live()

    @property
    def has_run(self) -> bool:
        return bool(self._seconds.any())

    def advise(self, budget: int) -> Advice:
        """The same on all ranks that share the model, or blocks that communicate would hang."""
        if not self.has_run:
            raise InvalidArgumentError(
                "the step did not run any of the model's blocks with gradients"
            )
        peaks, dropped = zip(*self._spans, strict=True)
        kinds = np.array([name_kind(block) for block in self._blocks.values()])
        # Like blocks differ only by noise, which should not pick among them.
        seconds = np.array([np.median(self._seconds[kinds == kind]) for kind in kinds])
        profiles = [Profile(np.array(peaks), np.array(dropped), seconds, self.resting, budget)]
        for group in self._groups or _mesh_groups(self._model):
            gathered: list[Any] = [None] * group.size()
            dist.all_gather_object(gathered, profiles, group)
            profiles = [profile for theirs in gathered for profile in theirs]
        return advise(list(self._blocks), profiles)

    def apply(self, advice: Advice) -> None:
        for (name, block), stateful in zip(self._blocks.items(), self._stateful, strict=True):
            _stages.remove(block, _Measured)
            if name in advice.blocks:
                _stages.add(block, Checkpoint(stateful))

    def abandon(self) -> None:
        for block, earlier in zip(self._blocks.values(), self._earlier, strict=True):
            _stages.remove(block, _Measured)
            if earlier:
                _stages.add(block, earlier)

    def run(self, index: int, module: Any, forward: _stages.Forward, args: Any, kwargs: Any) -> Any:
        if ddp := _models.running_ddp():
            self._groups = [ddp.process_group]
        self.end_span()
        passes = [
            self._run_aside(index, module, forward, (args, kwargs))
            for _ in range(1 if self._meter else TIMED_PASSES)
        ]
        seconds, kept = min(passes)
        if self._meter:
            self._meter.take_peak()
        else:
            self._seconds[index] += seconds

        def shift(change: int) -> None:
            self.end_span()
            self._dropped[index] += change

        def on_recompute() -> None:
            nonlocal kept
            shift(-kept)
            kept = 0  # With retain_graph there may be another.

        outputs = stage.run(module, forward, args, kwargs, self._stateful[index], on_recompute)
        shift(kept)
        return outputs

    def _run_aside(
        self, index: int, module: nn.Module, forward: _stages.Forward, inputs: Any
    ) -> tuple[float, int]:
        """Its seconds, and the bytes that it keeps for the backward pass."""
        with preserved(module) as snapshot, stage.no_autocast_cache():
            before = self._meter.live() if self._meter else 0
            _models.synchronize(self._device)
            start = time.perf_counter()
            outputs = forward(*inputs[0], **inputs[1])
            _models.synchronize(self._device)
            seconds = time.perf_counter() - start
            self._stateful[index] |= snapshot.anything_changed()
            if not self._meter:
                return seconds, 0
            with_graph = self._meter.live()
            outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)
            return seconds, with_graph - max(self._meter.live(), before)

    def end_span(self) -> None:
        if self._meter:
            self._spans.append((self._meter.take_peak(), self._dropped.copy()))


class _Measured(_stages.Stage):
    order = _stages.Order.CHECKPOINT

    def __init__(self, survey: Survey, index: int):
        self._survey, self._index = survey, index

    def __call__(self, module: Any, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or not stage.can_repeat(args, kwargs):
            return forward(*args, **kwargs)
        return torch.compiler.disable(self._survey.run)(self._index, module, forward, args, kwargs)


def _mesh_groups(model: nn.Module) -> list[Any]:
    sharded: Any = next(filter(_models.is_sharded, model.parameters()), None)
    return [] if sharded is None else list(sharded.device_mesh.get_all_groups())
