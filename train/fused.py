"""`fused_optimizer`: torch's fused kernels, for an optimizer that was made without them."""

from typing import Any, TypeVar

import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from accl.errors import InvalidArgumentError
from accl.train import _models

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)

ATTRIBUTE = "_accl_fused"
# Where each has a kernel.
DEVICES = {Adam: ("cpu", "cuda"), AdamW: ("cpu", "cuda"), SGD: ("cpu", "cuda"), Adagrad: ("cpu",)}
PLAIN = {"fused": None, "foreach": None}


def fused_optimizer(optimizer: _Optimizer) -> _Optimizer:
    """Fuses each parameter group that can be. It changes `optimizer` in place, and returns it."""
    if not isinstance(optimizer, Optimizer):
        raise InvalidArgumentError(f"optimizer must be torch's, not {type(optimizer).__name__}")
    if reason := fuse(optimizer):
        _models.say(f"fused_optimizer: {type(optimizer).__name__} is left as it is: {reason}")
    return optimizer


def fuse(optimizer: Any) -> str | None:
    """Returns why no group could be fused, or None."""
    while "optimizer" in vars(optimizer):  # Accelerate's wrapper.
        optimizer = optimizer.optimizer
    if not any(isinstance(optimizer, kind) for kind in DEVICES):
        return "torch has no fused kernel for it"
    if ATTRIBUTE not in vars(optimizer):
        if all(group.get("fused") for group in optimizer.param_groups):
            return "it is fused already"
        vars(optimizer)[ATTRIBUTE] = _Fusion(optimizer)
    reasons = vars(optimizer)[ATTRIBUTE].review(optimizer)
    return str(reasons[0]) if all(reasons) else None


class _Fusion:
    """Reviews the groups whenever they may have changed: the kernels check little themselves."""

    def __init__(self, optimizer: Optimizer):
        self._seen: object = None
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_state_dict_post_hook(self._as_if_plain)
        optimizer.register_load_state_dict_post_hook(self._after_load)

    def review(self, optimizer: Optimizer) -> list[str | None]:
        reasons = [_obstacle(optimizer, group) for group in optimizer.param_groups]
        for group, reason in zip(optimizer.param_groups, reasons, strict=True):
            if reason and group.get("fused"):
                group.update(PLAIN)
            elif not reason:
                group.update(PLAIN, fused=True)
            on_device = group.get("fused") or group.get("capturable")
            for weight in group["params"]:
                if torch.is_tensor((state := optimizer.state.get(weight, {})).get("step")):
                    # It has the default dtype if that is float64, and CUDA's kernels read a float.
                    where = weight.device if on_device else "cpu"
                    state["step"] = state["step"].to(where, torch.float32)
        self._seen = _outline(optimizer)
        return reasons

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and _outline(optimizer) != self._seen:
            self.review(optimizer)

    def _after_load(self, optimizer: Optimizer) -> None:
        self.review(optimizer)

    def _as_if_plain(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """A checkpoint must not force the kernels on a job that cannot use them."""
        for group in saved["param_groups"]:
            group["fused"] = None


def _outline(optimizer: Optimizer) -> object:
    """What a job may change between steps that bears on the kernels."""
    return len(optimizer.state), [
        weight.grad is not None
        and (weight.grad.is_sparse or weight.grad.stride(), weight.device, weight.dtype)
        for group in optimizer.param_groups
        for weight in group["params"]
    ]


def _obstacle(optimizer: Optimizer, group: dict[str, Any]) -> str | None:
    devices = next(where for kind, where in DEVICES.items() if isinstance(optimizer, kind))
    weights = group["params"]
    if group.get("differentiable"):
        return "it is differentiable"
    if len(set(map(_models.is_sharded, weights))) > 1:
        return "only some of its weights are sharded"
    for weight in weights:
        if not weight.is_floating_point() or weight.device.type not in devices:
            return f"torch has no fused kernel for {weight.dtype} on {weight.device.type}"
        if isinstance(optimizer, SGD) and weight.is_cpu and weight.element_size() < 4:
            return f"torch's fused kernel for {weight.dtype} on cpu leaves weights unchanged"
        if weight.grad is not None and weight.grad.is_sparse:
            return "it has sparse gradients"
        state = [value for name, value in optimizer.state.get(weight, {}).items() if name != "step"]
        layouts = set(map(_layout, _models.tensors_in([weight, weight.grad, state])))
        if len(layouts) > 1 or not _is_dense(weight):
            return "a weight, its gradient and its state are not laid out alike"
    if isinstance(optimizer, SGD) and group["momentum"]:
        stepped = (weight for weight in weights if weight.grad is not None)
        if (
            len({optimizer.state.get(each, {}).get("momentum_buffer") is None for each in stepped})
            > 1
        ):
            return "only some of its weights have momentum yet"
    return None


def _layout(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)


def _is_dense(weight: torch.Tensor) -> bool:
    """Whether it fills a stretch of memory, in any order."""
    held = _models.local(weight).detach()
    strides = held.stride()
    return held.permute(sorted(range(held.dim()), key=lambda axis: -strides[axis])).is_contiguous()
