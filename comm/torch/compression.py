"""Compression of DDP's gradients: casts by way of the adapter, and PowerSGD by a comm hook."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import GradBucket, _register_comm_hook

from accl import InvalidArgumentError
from accl.torch import build, models
from accl.torch.powersgd import DTYPES, PowerSgd

CASTS = ("fp16", "bf16")
LOW_RANK = ("powersgd", "batched_powersgd")
METHODS = ("none", *CASTS, *LOW_RANK)
# A model's method, PowerSGD rank and start. They are plain values, so that a copy of the model
# has them too, and a pickle of it loads without ACCL.
CHOICE = "_accl_compression"
_OWN_HOOK = "it has a comm hook of its own, which wins"


class _Hook:
    """Our comm hook. DDP takes only one, for good, so this one can hand over to the user's."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)
        self.powersgd: PowerSgd | None = None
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
        if not (self.powersgd and self.powersgd.takes(bucket)):
            bucket.buffer().mul_(1 / divisor)
            watch = self.powersgd.watch_whole() if self.powersgd else lambda mean: mean
            summed = model.reducer._run_allreduce_hook(bucket)
            return summed.then(lambda done: watch(done.value()[0]))
        average = self.powersgd.average(bucket)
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


def has_hook(model: Any) -> bool:
    return model in _hooks or models.has_user_hook(model)


def apply(model: Any, method: str, rank: int, start: int) -> bool:
    """Local. Returns whether gradients will be compressed, and warns if that was wanted in vain."""
    setattr(model, CHOICE, (method, rank, start))
    reason = models.obstacle(model)
    if reason is None:
        reason = _obstacle(model, method)
        _install(model, "none" if reason else method, rank, start)
    elif model in _hooks:
        _hooks[model].powersgd = None  # It is of a group that the model has left.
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
    models.warn_once(model, f"{method} compression is off for a DDP model, because {reason}")


def _obstacle(model: Any, method: str) -> str | None:
    if models.has_user_hook(model):
        return _OWN_HOOK
    access = build.load_reducer()
    kinds = zip(access.parameters(model.reducer), access.sparse(model.reducer), strict=True)
    dtypes = {parameter.dtype for parameter, sparse in kinds if not sparse}
    if method in LOW_RANK and dtypes.isdisjoint(DTYPES):
        return "it has no dense gradients in float32, bfloat16 or float64"
    if method in CASTS and dtypes.isdisjoint((torch.float32, torch.complex64)):
        return "it has no dense gradients in float32"
    if method in CASTS and models.backend_of(model).cluster_shape()["transport"] == "shm":
        return "all its ranks are on one host, and only what crosses the network is cast"
    return None


def _install(model: Any, method: str, rank: int = 1, start: int = 2) -> None:
    group = model.process_group
    if method in CASTS:
        adapter = build.load()
        group = adapter.gradient_group(group, getattr(adapter.Compression, method))
    model.reducer._update_process_group(group)
    if method in LOW_RANK:
        if model not in _hooks:
            _hooks[model] = _Hook(model)
        batched = method == "batched_powersgd"
        _hooks[model].powersgd = PowerSgd(model, batched, rank, start)
    elif model in _hooks:
        _hooks[model].powersgd = None
