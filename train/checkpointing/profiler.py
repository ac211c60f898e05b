"""Measures steps in which every block is checkpointed, since a step without might not fit.

Each kind of block also runs on the side, to show what it would keep. Memory is cut into spans at
the blocks' edges. To keep a block is to add its activations to every span between its forward pass
and its recomputation.
"""

import contextlib
import gc
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

from accl.errors import InvalidArgumentError
from accl.train import _models, _stages
from accl.train._kv_cache import skip_kv_cache
from accl.train.checkpointing import meters, probe, stage
from accl.train.checkpointing.advice import Advice, Profile, advise
from accl.train.checkpointing.elementwise import Elementwise
from accl.train.checkpointing.probe import ELEMENTWISE, Probe, Timing
from accl.train.checkpointing.stage import Checkpoint
from accl.train.compiler.regions import name_kind, signature

TIMED_PASSES = 3  # The first pays for whatever is set up lazily.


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


class Profiler:
    """The first step that follows is timed. A later one runs within measuring_memory()."""

    def __init__(self, model: nn.Module):
        self._model = model
        blocks = _models.repeated_blocks(model)
        # What may be recomputed: each block, its cheap results, and each part, named within it.
        self._units = [
            (block, name, unit)
            for block, whole in blocks.items()
            for name, unit in {"": whole, ELEMENTWISE: whole, **probe.parts_of(whole)}.items()
        ]
        self._places = {(block, name): place for place, (block, name, _) in enumerate(self._units)}
        self._earlier = [_stages.find(unit, Checkpoint) for *_, unit in self._units]
        self._device = _models.device_of(model)
        self._meter: meters.Meter | None = None
        self._groups: list[Any] = []
        self._timings: dict[Hashable, Timing] = {}  # By kind of block, and its input.
        self._weights: dict[Hashable, dict[str, int]] = {}
        self._seconds = np.zeros(len(self._units))
        self._stateful: set[str] = set()
        self._unfit: set[tuple[str, str]] = set()
        self._dropped = np.zeros(len(self._units), np.int64)  # Bytes, at this point of the step.
        self._spans: list[tuple[int, Any]] = []  # Each one's peak, and what was dropped.
        self.resting = 0
        skip_kv_cache(model)
        self._install([None if name else _Measured(self, block) for block, name, _ in self._units])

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
        gc.collect()  # Or garbage would count.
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
        profiles = [
            Profile(np.array(peaks), np.array(dropped), self._seconds, self.resting, budget)
        ]
        for group in self._groups or _mesh_groups(self._model):
            gathered: list[Any] = [None] * group.size()
            dist.all_gather_object(gathered, profiles, group)
            profiles = [profile for theirs in gathered for profile in theirs]
        names = [f"{block}.{name}".rstrip(".") for block, name, _ in self._units]
        owners = [self._places[block, ""] for block, *_ in self._units]
        is_part = [name not in ("", ELEMENTWISE) for _, name, _ in self._units]
        return advise(names, owners, is_part, profiles)

    def apply(self, advice: Advice) -> None:
        self._install(
            [
                (Elementwise if name == ELEMENTWISE else Checkpoint)(block in self._stateful)
                if f"{block}.{name}".rstrip(".") in advice.blocks
                else None
                for block, name, _ in self._units
            ]
        )

    def abandon(self) -> None:
        self._install(self._earlier)

    def _install(self, stages: list[Any]) -> None:
        for *_, unit in self._units:
            _stages.remove(unit, _Measured)
            _stages.remove(unit, Checkpoint)
        for (*_, unit), each in zip(self._units, stages, strict=True):
            if each:
                _stages.add(unit, each)

    def run(self, block: str, module: Any, forward: _stages.Forward, args: Any, kwargs: Any) -> Any:
        if ddp := _models.running_ddp():
            self._groups = [ddp.process_group]
        kind = name_kind(module), signature(module, args, kwargs)
        aside = Probe(module, forward, args, kwargs)
        if not self._meter:
            self._time(block, kind, aside)
            if (block, "") in self._unfit:
                return forward(*args, **kwargs)
            # The job may yet change the block's inputs in place. This step shows whether it does.
            before = probe.versions((args, kwargs))

            def check_inputs() -> None:
                if probe.versions((args, kwargs)) != before:
                    self._unfit |= {place for place in self._places if place[0] == block}

            copies = tree_map_only(
                torch.Tensor,
                lambda each: each.clone() if each.requires_grad else each,
                (args, kwargs),
            )
            return stage.run(
                module, forward, copies[0], copies[1], block in self._stateful, check_inputs
            )

        if (block, "") in self._unfit:
            return forward(*args, **kwargs)
        self.end_span()
        if kind not in self._weights:
            unfit = [name for owner, name in self._unfit if owner == block]
            self._weights[kind] = aside.weigh(self._meter, unfit)
            self._meter.take_peak()
        kept = np.zeros_like(self._dropped)
        for name, size in self._weights[kind].items():
            kept[self._places[block, name]] = size

        def on_recompute() -> None:
            self.end_span()
            self._dropped -= kept
            kept[:] = 0  # With retain_graph there may be another.

        outputs = stage.run(module, forward, args, kwargs, block in self._stateful, on_recompute)
        self.end_span()
        self._dropped += kept
        return outputs

    def _time(self, block: str, kind: Hashable, aside: Probe) -> None:
        """Like blocks share one time, so that noise does not pick among them."""
        if kind not in self._timings:
            timings = [aside.time() for _ in range(TIMED_PASSES)]
            self._timings[kind] = timing = timings[-1]
            for name in timing.seconds:
                timing.seconds[name] = min(each.seconds.get(name, np.inf) for each in timings)
        timing = self._timings[kind]
        for name, seconds in timing.seconds.items():
            self._seconds[self._places[block, name]] += seconds
        self._unfit |= {(block, name) for name in timing.unfit}
        if timing.stateful:
            self._stateful.add(block)

    def end_span(self) -> None:
        if self._meter:
            self._spans.append((self._meter.take_peak(), self._dropped.copy()))


class _Measured(_stages.Stage):
    order = _stages.Order.CHECKPOINT

    def __init__(self, profiler: Profiler, block: str):
        self._profiler, self._block = profiler, block

    def __call__(self, module: Any, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or not stage.can_repeat(args, kwargs):
            return forward(*args, **kwargs)
        run = torch.compiler.disable(self._profiler.run)  # type: ignore[no-untyped-call]
        return run(self._block, module, forward, args, kwargs)


def _mesh_groups(model: nn.Module) -> list[Any]:
    sharded: Any = next(filter(_models.is_sharded, model.parameters()), None)
    return [] if sharded is None else list(sharded.device_mesh.get_all_groups())
