"""Runs torch's PowerSGD hooks, in surroundings that make them safe for any DDP model.

The hooks' code is torch's. It is given other globals, and a stand-in for each bucket, which fix:
collectives started from callbacks, in an order that differs between ranks; a CUDA synchronize that
fails for CPU models; a reseeding of the GPU's generator; and state that one zero or infinite
gradient would spoil for good. The state also follows a GradScaler's scale and skipped steps.
"""

import contextlib
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as theirs

from accl.torch import models, narrowing
from accl.torch.bucket import Bucket
from accl.torch.loss_scale import ScalerWatch

# In float16, the sums of the low-rank factors overflow where the gradients' would not.
DTYPES = (torch.float32, torch.bfloat16, torch.float64)
EPSILON = 1e-20


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: Any, **names: Any) -> None:
        self.__dict__.update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@dataclass
class _Finished:
    """Stands for a finished call and for its future, so that callbacks run at once, in order."""

    result: Any

    def get_future(self) -> "_Finished":
        return self

    def value(self) -> Any:
        return self.result

    wait = value

    def then(self, callback: Callable[["_Finished"], Any]) -> "_Finished":
        return _Finished(callback(self))


def _all_reduce(
    cast: str, tensor: torch.Tensor, group: dist.ProcessGroup, async_op: bool
) -> _Finished:
    """The hook takes its error against this result, so it feeds back the cast's rounding too."""
    if tensor.numel() > 0:
        with narrowing.sending(cast):
            dist.all_reduce(tensor, group=group)
    return _Finished([tensor])


@functools.cache
def _spare_columns(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=dtype, device="cpu").to(device)


def _orthogonalize(matrices: torch.Tensor, epsilon: float = 0) -> None:
    """First replaces zero and non-finite columns, which a warm start would hand on for ever."""
    if matrices.dim() == 2:  # As the batched hook passes it, though torch's function refuses it.
        matrices = matrices.unsqueeze(0)
    norms = torch.linalg.vector_norm(matrices, dim=1, keepdim=True)
    spare = _spare_columns(matrices.shape, matrices.dtype, matrices.device)
    torch.where((norms > 0) & norms.isfinite(), matrices, spare, out=matrices)
    theirs._orthogonalize(matrices, max(epsilon, EPSILON))  # type: ignore[no-untyped-call]


def _rehoused(hook: Any, cast: str) -> Callable[..., Any]:
    surroundings = {
        **hook.__globals__,
        "dist": _Overlay(dist, all_reduce=functools.partial(_all_reduce, cast)),
        # Everything runs on the current stream, so there is nothing to synchronize.
        "torch": _Overlay(
            torch,
            cuda=_Overlay(torch.cuda, synchronize=lambda device: None),
            manual_seed=lambda seed: torch.default_generator.manual_seed(int(seed)),
        ),
        "_orthogonalize": _orthogonalize,
    }
    return types.FunctionType(hook.__code__, surroundings)


class _Bucket(_Overlay):
    def gradients(self) -> list[torch.Tensor]:
        """Torch's hook cannot make a matrix of a scalar, or of an empty tensor."""
        return [part.view(part.shape or 1) for part in self._module.gradients() if part.numel() > 0]


def _in_backward() -> bool:
    """Under join(), a rank that is out of inputs runs its hooks outside any backward pass."""
    return bool(torch._C._current_graph_task_id() >= 0)


def _has_overflowed(values: torch.Tensor) -> torch.Tensor:
    values = values._values() if values.is_sparse else values
    return ~values.sum(dtype=torch.promote_types(values.dtype, torch.float32)).isfinite()


def _copies(tensors: dict[int, torch.Tensor], device: Any) -> dict[int, torch.Tensor]:
    return {index: tensor.to(device, copy=True) for index, tensor in tensors.items()}


class _Carried:
    """A tensor for each bucket that goes from step to step, and a checkpoint to go back to."""

    def __init__(self, by_bucket: dict[int, torch.Tensor]) -> None:
        self.by_bucket = by_bucket
        self._checkpoint: dict[int, torch.Tensor] = {}

    def forget(self, index: int) -> None:
        self.by_bucket.pop(index, None)
        self._checkpoint.pop(index, None)

    def restore_if(self, condition: torch.Tensor) -> None:
        """To zeros, for a bucket that has no checkpoint."""
        for index, tensor in self.by_bucket.items():
            if index in self._checkpoint:
                torch.where(condition, self._checkpoint[index], tensor, out=tensor)
            else:
                tensor.masked_fill_(condition, 0)

    def copy_as_restored_if(self, condition: bool) -> dict[int, torch.Tensor]:
        """What restore_if would leave, on the CPU."""
        if not condition:
            return _copies(self.by_bucket, "cpu")
        zeros = {index: torch.zeros_like(tensor) for index, tensor in self.by_bucket.items()}
        return _copies(zeros | self._checkpoint, "cpu")

    def replace(self, by_bucket: dict[int, torch.Tensor]) -> None:
        self._checkpoint.clear()
        self.by_bucket.clear()  # Torch's state holds the same dict.
        self.by_bucket.update(by_bucket)

    def save_if(self, condition: torch.Tensor) -> None:
        for index, tensor in self.by_bucket.items():
            if index not in self._checkpoint:
                self._checkpoint[index] = torch.zeros_like(tensor)
            saved = self._checkpoint[index]
            torch.where(condition, tensor, saved, out=saved)


class _Uses:
    """Which parameters have had a gradient. DDP knows, but is locked while its hooks run."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        used: set[int] = set()
        self._used = used
        note = models.untraced(lambda parameter: used.add(id(parameter)))
        for parameter in parameters:
            if parameter.requires_grad:
                handle = parameter.register_post_accumulate_grad_hook(note)  # type: ignore[no-untyped-call]
                weakref.finalize(self, handle.remove)

    def take(self, bucket: Bucket) -> list[bool]:
        """For each of its parameters, whether it was used since the bucket was last reduced."""
        ids = [id(parameter) for parameter in bucket.parameters()]
        used = [one in self._used for one in ids]
        self._used.difference_update(ids)
        return used


class PowerSgd:
    """One model's compressor. Torch's state is kept by bucket, from the step when it starts.

    A rank's error means nothing alone: only the sum over the ranks is what has yet to be applied.
    So all ranks must scale it, and take it back after a skipped step, alike.
    """

    def __init__(self, model: Any, batched: bool, rank: int, start: int, cast: str) -> None:
        hook = theirs.batched_powerSGD_hook if batched else theirs.powerSGD_hook
        self._hook = _rehoused(hook, cast)
        self._state: Any = theirs.PowerSGDState(model.process_group, rank, start)
        # Torch would count steps only in the buckets that it sees.
        self._state.iter = start
        self._start = start
        self._step = 0
        self._last_index = -1
        self._shapes: dict[int, list[torch.Size]] = {}
        # Below this, the batched hook's factors would be no smaller than the bucket.
        self._fewest = 4 * rank * rank + 1 if batched else 1
        self._device = model.device
        self._errors = _Carried(self._state.error_dict)  # Between steps, without the loss scale.
        self._warm_starts = _Carried(self._state.q_memory_dict)
        self._overflows: list[torch.Tensor] = []  # One for each bucket of the last step.
        self._scaler = ScalerWatch(model.parameters(), model.device)
        self._scale: torch.Tensor | None = None  # Until a GradScaler has been seen.
        self._uses = _Uses(model.parameters()) if model.find_unused_parameters else None
        self._used: list[bool] = []  # For the present bucket.

    def takes(self, bucket: Bucket) -> bool:
        """Whether to compress this bucket. It must be asked of every bucket, to count steps."""
        is_first = bucket.index() <= self._last_index
        self._step += is_first
        self._last_index = bucket.index()
        self._used = self._uses.take(bucket) if self._uses else []
        if self._step < self._start:
            return False
        if is_first:
            self._begin_step()
        buffer = bucket.buffer()
        return (
            not buffer.is_sparse
            and buffer.dtype in DTYPES
            and buffer.numel() >= self._fewest
            and not bucket.parameters()[0].is_complex()
        )

    def watch_whole(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """For the mean of a bucket that goes whole, whose overflow spoils the step as well."""
        if self._step < self._start:
            return lambda mean: mean
        overflow = torch.zeros((), dtype=torch.bool, device=self._device)
        self._overflows.append(overflow)

        def watch(mean: torch.Tensor) -> torch.Tensor:
            overflow.copy_(_has_overflowed(mean))
            return mean

        return watch

    def average(self, bucket: Bucket) -> torch.Tensor:
        """Blocks for CPU buckets; CUDA buckets are done in the current stream's order."""
        index, errors = bucket.index(), self._errors.by_bucket
        shapes = [gradient.shape for gradient in bucket.gradients()]
        if self._shapes.get(index) != shapes:  # DDP has rebuilt its buckets.
            self._shapes[index] = shapes
            self._errors.forget(index)
            self._warm_starts.forget(index)
            self._state.p_memory_dict.pop(index, None)
        with torch.no_grad(), torch.autocast(bucket.buffer().device.type, enabled=False):
            if self._scale is not None and index in errors:
                errors[index].mul_(self._scale)
            with self._sparing_unused(bucket):
                result: torch.Tensor = self._hook(self._state, _Bucket(bucket)).wait()
            if self._scale is not None:
                errors[index].div_(self._scale)
            self._overflows.append(_has_overflowed(result))
        return result

    def state_dict(self) -> dict[str, Any]:
        """As the next step will find it, once it has taken back a spoilt one."""
        spoilt = bool(torch.stack([self._scaler.has_skipped, *self._overflows]).any())
        return {
            "steps": self._step + (self._last_index >= 0),
            "shapes": {index: list(map(list, shapes)) for index, shapes in self._shapes.items()},
            "errors": self._errors.copy_as_restored_if(spoilt),
            "warm_starts": self._warm_starts.copy_as_restored_if(spoilt),
            "left_factors": _copies(self._state.p_memory_dict, "cpu"),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        steps = int(state["steps"])
        shapes = {index: list(map(torch.Size, held)) for index, held in state["shapes"].items()}
        errors, warm_starts, left_factors = (
            _copies(state[key], self._device) for key in ("errors", "warm_starts", "left_factors")
        )
        # As if the last bucket of the step before had just gone.
        self._step, self._last_index, self._shapes = steps - 1, sys.maxsize, shapes
        self._errors.replace(errors)
        self._warm_starts.replace(warm_starts)
        self._state.p_memory_dict = left_factors
        self._overflows = []
        self._scaler.begin_backward()  # So that it forgets a step that was skipped before now.

    def _begin_step(self) -> None:
        """A collective, since a rank that join() has idled runs no GradScaler of its own."""
        news = self._scaler.begin_backward()
        dist.all_reduce(news, dist.ReduceOp.MAX, self._state.process_group)
        scale, skipped, accumulating = news
        is_scaled = self._scaler.is_scaled if _in_backward() else bool(scale)
        if is_scaled or self._scale is not None:
            self._scale = torch.where(scale > 0, scale, 1)
        spoilt = torch.stack([skipped > 0, *self._overflows]).any()
        self._overflows = []
        self._errors.restore_if(spoilt)
        self._warm_starts.restore_if(spoilt)
        self._warm_starts.save_if(accumulating == 0)
        if self._scale is not None:  # Without a GradScaler, overflows are too rare for the memory.
            self._errors.save_if(accumulating == 0)

    @contextlib.contextmanager
    def _sparing_unused(self, bucket: Bucket) -> Iterator[None]:
        """DDP drops the mean for a parameter that no rank used, so its error must wait."""
        if not self._used:
            yield
            return
        used = torch.tensor(self._used, dtype=torch.uint8, device="cpu")
        used = used.to(self._device, non_blocking=True)
        dist.all_reduce(used, dist.ReduceOp.MAX, self._state.process_group)
        buffer, errors = bucket.buffer(), self._errors.by_bucket
        gradients = buffer.clone()
        earlier = errors.get(bucket.index(), torch.zeros_like(buffer))  # The hook makes a new one.
        yield
        end = 0
        for is_used, gradient in zip(used > 0, bucket.gradients(), strict=True):
            part = slice(end, end := end + gradient.numel())
            for now, before in ((buffer, gradients), (errors[bucket.index()], earlier)):
                torch.where(is_used, now[part], before[part], out=now[part])
