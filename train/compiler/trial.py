"""Runs forward and backward passes on the job's own inputs, without the job being able to tell."""

import contextlib
import copy
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from accl.train import _models, _stages
from accl.train._job_state import JobState
from accl.train._snapshot import preserved
from accl.train.compiler import comparison
from accl.train.compiler.comparison import Numbers
from accl.train.compiler.modes import Runner

WARM_UPS = 3  # CUDA graphs are recorded in the second pass.
ROUNDS = 5
OTHER_SEEDS = (101, 102, 103, 104)
LEAST_ROUND_SECONDS = 0.02
FLOAT32_ROUNDING = 2.0**-16  # What long sums in another order add up to.
TF32_ROUNDING = 2.0**-10
FP16_LOSS_SCALE = 256
COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")


class Unfit(Exception):
    """Why a module or a mode must not be used."""


class Trial:
    """Making one runs eager mode, and raises if the module cannot be run on the side."""

    def __init__(self, module: nn.Module, forward: _stages.Forward, args: Any, kwargs: Any):
        if _models.has_hooks_of_the_job(module):
            raise Unfit("the job has hooks on its layers, which would see the trials")
        self._module, self._forward = module, forward
        self._leaves, self._structure = tree_flatten((args, kwargs))
        self.device = _models.device_of(module)
        self._weights: dict[str, torch.Tensor] = {}
        self._cotangents: list[torch.Tensor] = []
        self.held_bytes = 0  # Of GPU memory, by a step.
        self._loss_scale = 1
        guard = _Guard(module)
        self._job_state = JobState()
        with self._isolated() as snapshot:
            with guard, self._job_state.watching():
                self._call(None)
            self.has_side_effects = self._job_state.restore() or snapshot.attributes_changed()
            self._draws = snapshot.random.torch_has_drawn()
        self._loss_scale = FP16_LOSS_SCALE if torch.float16 in guard.dtypes else 1
        # Convolutions on a GPU round their float32 inputs to TF32.
        least = TF32_ROUNDING if self.device.type == "cuda" else FLOAT32_ROUNDING
        self._rounding = max([least, *(torch.finfo(dtype).eps for dtype in guard.dtypes)])
        self._eager = self._numbers(None)
        self._nudged = self._numbers(None, nudge=self._rounding)

    def check(self, runner: Runner) -> bool:
        """Compiles and warms up. Returns whether it has eager mode's dropout masks.

        Raises unless it gives eager mode's numbers, or those of other masks.
        """
        for _ in range(WARM_UPS - 1):
            with self._isolated():
                self._step(runner)
        got = self._numbers(runner)
        fault = comparison.first_difference(got, self._eager, self._nudged, self._rounding)
        if fault and not (
            self._draws and comparison.is_another_draw(got, self._eager, self._reseeded)
        ):
            raise Unfit(fault)
        return not fault

    @functools.cached_property
    def _reseeded(self) -> list[Numbers]:
        return [self._numbers(None, self._rounding, seed) for seed in OTHER_SEEDS]

    def time(self, runners: Mapping[str, Runner | None]) -> dict[str, float]:
        """Seconds for a step. The runners take turns, so that a busy spell slows all alike."""
        passes = math.ceil(LEAST_ROUND_SECONDS / self._seconds(None, 1))
        rounds = [
            {name: self._seconds(runner, passes) for name, runner in runners.items()}
            for _ in range(ROUNDS)
        ]
        return {name: statistics.median(each[name] for each in rounds) for name in runners}

    def _seconds(self, runner: Runner | None, passes: int) -> float:
        with self._isolated():
            _models.synchronize(self.device)
            start = time.perf_counter()
            for _ in range(passes):
                self._step(runner)
            _models.synchronize(self.device)
            return (time.perf_counter() - start) / passes

    def _numbers(self, runner: Runner | None, nudge: float = 0, seed: int = 0) -> Numbers:
        with self._isolated(nudge) as snapshot:
            if seed:
                snapshot.random.seed_torch(seed)
            outputs, gradients = self._step(runner, nudge)
            named: dict[str, Any] = {
                f"output {index}": output for index, output in enumerate(outputs)
            }
            named |= {f"the gradient of {name}": each for name, each in gradients.items()}
            named |= {f"buffer {name}": each for name, each in self._module.named_buffers()}
            return {
                name: comparison.sample(tensor.to_dense())
                for name, tensor in named.items()
                if tensor is not None and (tensor.is_floating_point() or tensor.is_complex())
            }

    def _call(
        self, runner: Runner | None, nudge: float = 0
    ) -> tuple[list[torch.Tensor], dict[str, torch.Tensor]]:
        """The outputs, and the inputs that want gradients. The module may change its inputs."""
        sources: dict[str, torch.Tensor] = {}
        twins: dict[int, Any] = {}  # An input that is passed twice stays one.
        for index, leaf in enumerate(self._leaves):
            if id(leaf) in twins:
                continue
            if not isinstance(leaf, torch.Tensor):
                twins[id(leaf)] = leaf if callable(leaf) else copy.deepcopy(leaf)
                continue
            source = _nudged(leaf.detach(), nudge).requires_grad_(leaf.requires_grad)
            twins[id(leaf)] = _clone(source)
            if source.requires_grad:
                sources[f"input {index}"] = source
        args, kwargs = tree_unflatten([twins[id(leaf)] for leaf in self._leaves], self._structure)
        try:
            if runner:
                return _models.tensors_in(
                    runner(self._module, self._forward, args, kwargs)
                ), sources
            return _models.tensors_in(self._forward(*args, **kwargs)), sources
        finally:
            torch.clear_autocast_cache()

    def _step(
        self, runner: Runner | None, nudge: float = 0
    ) -> tuple[list[torch.Tensor], dict[str, torch.Tensor | None]]:
        measures = not self.held_bytes and self.device.type == "cuda"
        before = torch.cuda.memory_allocated(self.device) if measures else 0
        outputs, sources = self._call(runner, nudge)
        sources |= self._weights
        if measures:
            self.held_bytes = torch.cuda.memory_allocated(self.device) - before
            self.held_bytes += sum(source.nbytes for source in sources.values())
        # If the module returns a loss, that is what the job will differentiate.
        roots = [output for output in outputs if output.requires_grad]
        roots = [root for root in roots if root.dim() == 0] or roots
        if not roots or not sources:
            raise Unfit("it returns no tensor that has a gradient")
        self._cotangents = self._cotangents or [self._cotangent(root) for root in roots]
        with torch.autocast(self.device.type, enabled=False):
            gradients = torch.autograd.grad(
                roots, list(sources.values()), self._cotangents, allow_unused=True
            )
        return outputs, dict(zip(sources, gradients, strict=True))

    def _cotangent(self, root: torch.Tensor) -> torch.Tensor:
        if root.dim() == 0:
            return torch.full_like(root, self._loss_scale)
        generator = torch.Generator(root.device).manual_seed(0)
        scale = math.sqrt(self._loss_scale / max(root.numel(), 1))
        return torch.empty_like(root).normal_(std=scale, generator=generator)

    @contextlib.contextmanager
    def _isolated(self, nudge: float = 0) -> Iterator[Any]:
        """Aliases stand in for the weights and buffers, without their hooks and gradients."""
        module = self._module
        aliases: dict[int, torch.Tensor] = {id(each): each.data for each in module.buffers()}
        self._weights = {}
        for name, weight in module.named_parameters():
            if weight.requires_grad:
                self._weights[name] = aliases[id(weight)] = nn.Parameter(
                    _nudged(weight.data, nudge)
                )
        tables: list[Any] = [
            t for each in module.modules() for t in (each._parameters, each._buffers)
        ]
        with contextlib.ExitStack() as stack:
            stack.callback(self._weights.clear)
            stack.callback(self._job_state.restore)
            for table in tables:
                stack.callback(table.update, dict(table))
                table.update({name: aliases.get(id(each), each) for name, each in table.items()})
            if torch._C._autograd._top_saved_tensors_default_hooks(False):
                # A checkpoint around the module would count these passes' tensors as its own.
                hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda each: each)
                stack.enter_context(hooks)
            yield stack.enter_context(preserved(module))


class _Guard(TorchDispatchMode):
    """Stops a pass before it does what cannot be undone, and notes the types that it uses."""

    supports_higher_order_operators = True

    def __init__(self, module: nn.Module):
        super().__init__()  # type: ignore[no-untyped-call]
        if any(map(_models.is_sharded, module.parameters())):
            raise Unfit("its weights are split between ranks as it runs")
        self._weights = {weight.data_ptr() for weight in module.parameters() if weight.numel()}
        self.dtypes: set[torch.dtype] = set()

    def __torch_dispatch__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "namespace", None) in COLLECTIVES:
            raise Unfit("it communicates with other ranks as it runs")
        if (schema := getattr(function, "_schema", None)) and schema.is_mutable:
            for formal, given in zip(schema.arguments, args, strict=False):
                written = _models.tensors_in(given) if formal.is_write else []
                if any(tensor.data_ptr() in self._weights for tensor in written):
                    raise Unfit("it changes its weights as it runs")
        result = function(*args, **kwargs or {})
        self.dtypes |= {
            each.dtype for each in _models.tensors_in(result) if each.is_floating_point()
        }
        return result


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, on which compiled code depends."""
    if tensor.layout != torch.strided or tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.clone()
    if 0 in tensor.stride():
        return tensor.view_as(tensor)  # Nothing can write to an expanded tensor.
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _nudged(tensor: torch.Tensor, nudge: float) -> torch.Tensor:
    if not nudge or not tensor.is_floating_point():
        return tensor
    generator = torch.Generator(tensor.device).manual_seed(tensor.numel())
    noise = torch.empty_like(tensor).uniform_(-nudge, nudge, generator=generator)
    # Masks hold the type's lowest value, which must not overflow.
    return noise.mul_(tensor).add_(tensor).clamp_(min=torch.finfo(tensor.dtype).min)
