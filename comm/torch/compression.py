"""Compression of DDP's gradients: casts by way of the adapter, int8 and PowerSGD by a comm hook."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import GradBucket, _register_comm_hook

from accl import InvalidArgumentError
from accl.torch import build, models, narrowing
from accl.torch.bucket import Bucket
from accl.torch.int8 import Int8
from accl.torch.narrowing import CASTS
from accl.torch.powersgd import DTYPES, PowerSgd

LOW_RANK = ("powersgd", "batched_powersgd")
STACKS = tuple(f"{low_rank}+{cast}" for low_rank in LOW_RANK for cast in CASTS)
METHODS = ("none", *narrowing.FORMS, *LOW_RANK, *STACKS)
# A model's method, PowerSGD rank and start. They are plain values, so that a copy of the model
# has them too, and a pickle of it loads without ACCL.
CHOICE = "_accl_compression"
_OWN_HOOK = "it has a comm hook of its own, which wins"


class _Hook:
    """Our comm hook. DDP takes only one, for good, so this one can hand over to the user's."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)
        self.compressor: PowerSgd | Int8 | None = None
        self.users: Callable[[GradBucket], Any] | None = None
        _register_comm_hook(model.reducer, None, models.untraced(self.run))

    def run(self, state: None, bucket: GradBucket) -> Any:
        if self.users:
            return self.users(bucket)
        model: Any = self._model()
        size = model.process_group.size()
        # Under join(), DDP may divide by the number of ranks that still have inputs.
        divisor = build.load_reducer().divisor(model.reducer)
        divisor = divisor if divisor > 0 else size
        compressor, ours = self.compressor, Bucket(model.reducer, bucket)
        if not (compressor and compressor.takes(ours)):
            bucket.buffer().mul_(1 / divisor)
            watch = compressor.watch_whole() if isinstance(compressor, PowerSgd) else lambda x: x
            summed = model.reducer._run_allreduce_hook(bucket)
            return summed.then(lambda done: watch(done.value()[0]))
        if isinstance(compressor, Int8):
            return compressor.average(ours, divisor)
        average = compressor.average(ours)
        if divisor != size:
            average.mul_(size / divisor)
        future: Any = torch.futures.Future(devices=[average.device] if average.is_cuda else None)
        future.set_result(average)
        return future


_hooks: weakref.WeakKeyDictionary[Any, _Hook] = weakref.WeakKeyDictionary()


def check(method: str, rank: int, start: int) -> None:
    if method not in METHODS:
        raise InvalidArgumentError(f"compression {method!r} is not one of: {', '.join(METHODS)}")
    # DDP rebuilds its buckets during the first two steps.
    for name, value, least in (("powersgd_rank", rank, 1), ("powersgd_start", start, 2)):
        if not isinstance(value, int) or not least <= value < 2**31:
            raise InvalidArgumentError(f"{name} must be a whole number from {least}, not {value!r}")


def low_rank_of(method: str) -> str | None:
    first, *_ = method.split("+")
    return first if first in LOW_RANK else None


def compressor_of(model: Any) -> PowerSgd | Int8 | None:
    """What carries error from step to step, if anything does."""
    return _hooks[model].compressor if model in _hooks else None


def fixes_buckets(model: Any) -> bool:
    """Whether a hook may keep state by bucket that it cannot do without."""
    return isinstance(compressor_of(model), PowerSgd) or models.has_user_hook(model)


def apply(model: Any, method: str, rank: int, start: int) -> bool:
    """Local. Returns whether gradients will be compressed, and warns if that was wanted in vain."""
    setattr(model, CHOICE, (method, rank, start))
    reason = models.obstacle(model)
    if reason is None:
        reason = _obstacle(model, method)
        _install(model, "none" if reason else method, rank, start)
    elif model in _hooks:
        _hooks[model].compressor = None  # It is of a group that the model has left.
    if reason and method != "none":
        _warn(model, method, reason)
    return reason is None and method != "none"


def give_way(model: Any, hook: Callable[[GradBucket], Any]) -> bool:
    """Comes before the user's `hook` is registered. Returns whether ours will call it instead."""
    method, *_ = getattr(model, CHOICE, ("none",))
    if method != "none" and not models.obstacle(model) and not _obstacle(model, method):
        _warn(model, method, _OWN_HOOK)
        _install(model, "none")
    ours = _hooks.get(model)
    if ours is None or ours.users:  # Torch refuses a second hook.
        return False
    ours.users = hook
    return True


def _warn(model: Any, method: str, reason: str) -> None:
    message = f"{method} compression is off for a DDP model, because {reason}"
    models.warn_once(model.process_group, message)


def _obstacle(model: Any, method: str) -> str | None:
    if models.has_user_hook(model):
        return _OWN_HOOK
    access = build.load_reducer()
    kinds = zip(access.parameters(model.reducer), access.sparse(model.reducer), strict=True)
    dtypes = {parameter.dtype for parameter, sparse in kinds if not sparse}
    if low_rank_of(method) and dtypes.isdisjoint(DTYPES):
        return "it has no dense gradients in float32, bfloat16 or float64"
    if method in CASTS and dtypes.isdisjoint((torch.float32, torch.complex64)):
        return "it has no dense gradients in float32"
    if method == "int8" and not any(narrowing.takes(method, dtype.to_real()) for dtype in dtypes):
        return "it has no dense gradients in float32, bfloat16 or float16"
    if method in narrowing.FORMS and not narrowing.crosses_hosts(models.backend_of(model)):
        return models.ONE_HOST
    return None


def _install(model: Any, method: str, rank: int = 1, start: int = 2) -> None:
    group = model.process_group
    cast = next((part for part in method.split("+") if part in CASTS), "none")
    if cast != "none":
        adapter = build.load()
        group = adapter.gradient_group(group, getattr(adapter.Compression, cast))
    model.reducer._update_process_group(group)
    compressor: PowerSgd | Int8 | None = None
    if low_rank := low_rank_of(method):
        compressor = PowerSgd(model, low_rank == "batched_powersgd", rank, start, cast)
    elif method == "int8":
        compressor = Int8(model)
    if compressor and model not in _hooks:
        _hooks[model] = _Hook(model)
    if model in _hooks:
        _hooks[model].compressor = compressor
