"""LAMB, from You et al., "Large Batch Optimization for Deep Learning" (2019)."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import Optimizer, ParamsT

from accl.errors import InvalidArgumentError, UnsupportedError
from accl.train._models import is_sharded, local


class Lamb(Optimizer):
    """Adam, with each tensor's update scaled to `lr` times the tensor's norm.

    All gradients together are first clipped to `max_grad_norm`, unless that is None or 0. With
    `adam_w_mode`, weight decay joins the update, and otherwise the gradient. Without
    `grad_averaging`, the first moment adds whole gradients. A group whose `adapt` is False takes
    Adam's update unscaled. Under FSDP2 the norms are of whole tensors.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1,
        *,
        bias_correction: bool = True,
        adapt: bool = True,
    ):
        amounts = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in (amounts | {"max_grad_norm": max_grad_norm or 0}).items():
            if not value >= 0:
                raise InvalidArgumentError(f"{name} must be 0 or more, not {value!r}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise InvalidArgumentError(
                f"betas must be two numbers from 0 to below 1, not {betas!r}"
            )
        defaults = {
            **amounts,
            "betas": betas,
            "adam_w_mode": adam_w_mode,
            "grad_averaging": grad_averaging,
            "set_grad_none": set_grad_none,
            "max_grad_norm": max_grad_norm,
            "bias_correction": bias_correction,
            "adapt": adapt,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        # To notice a library that swaps the weights for one flat piece of them.
        self.param_groups[-1]["elements"] = [each.numel() for each in param_group["params"]]

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.defaults["set_grad_none"] if set_to_none is None else set_to_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        stepped = [_with_gradients(group) for group in self.param_groups]
        everything = [weight for weights in stepped for weight in weights]
        shrink = 1.0
        if limit := self.defaults["max_grad_norm"]:
            norm = math.hypot(*_norms([local(each.grad) for each in everything], everything))
            shrink = limit / norm if norm > limit else 1.0
        for group, weights in zip(self.param_groups, stepped, strict=True):
            alike = collections.defaultdict(list)
            for weight in weights:
                alike[weight.device, weight.dtype].append(weight)
            for each in alike.values():
                self._update(group, each, shrink)
        return loss

    def _update(self, group: dict[str, Any], whole: list[torch.Tensor], shrink: float) -> None:
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        states = [self.state[weight] for weight in whole]
        for weight, state in zip(whole, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
                state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(weight) for _ in "12")
        torch._foreach_add_([state["step"] for state in states], 1)
        steps = [float(state["step"]) if group["bias_correction"] else math.inf for state in states]
        weights = [local(weight) for weight in whole]
        means = [local(state["exp_avg"]) for state in states]
        squares = [local(state["exp_avg_sq"]) for state in states]

        gradients = torch._foreach_mul([local(weight.grad) for weight in whole], shrink)
        if decay and not group["adam_w_mode"]:
            torch._foreach_add_(gradients, weights, alpha=decay)
        torch._foreach_mul_(means, beta1)
        torch._foreach_add_(means, gradients, alpha=1 - beta1 if group["grad_averaging"] else 1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, value=1 - beta2)
        del gradients

        updates = torch._foreach_div(squares, [1 - beta2**step for step in steps])
        torch._foreach_sqrt_(updates)
        torch._foreach_add_(updates, group["eps"])
        torch._foreach_mul_(updates, [1 - beta1**step for step in steps])
        torch._foreach_reciprocal_(updates)
        torch._foreach_mul_(updates, means)
        if decay and group["adam_w_mode"]:
            torch._foreach_add_(updates, weights, alpha=decay)
        if group["adapt"]:
            norms = _norms([*weights, *updates], whole * 2)
            pairs = zip(norms[: len(whole)], norms[len(whole) :], strict=True)
            torch._foreach_mul_(
                updates, [own / step if own and step else 1.0 for own, step in pairs]
            )
        torch._foreach_add_(weights, updates, alpha=-float(group["lr"]))


def _with_gradients(group: dict[str, Any]) -> list[torch.Tensor]:
    weights = group["params"]
    flattened = any(getattr(each, "_fsdp_flattened", False) for each in weights)
    if flattened or [each.numel() for each in weights] != list(group["elements"]):
        raise UnsupportedError(
            "Lamb needs each tensor's norm, and DeepSpeed's ZeRO and FSDP1 give it flat pieces of "
            "many: use DDP or fully_shard"
        )
    stepped = [weight for weight in weights if weight.grad is not None]
    if any(weight.grad.is_sparse or weight.is_complex() for weight in stepped):
        raise UnsupportedError("Lamb takes neither sparse gradients nor complex weights")
    return stepped


def _norms(parts: Sequence[torch.Tensor], weights: Sequence[Any]) -> list[float]:
    """Of the whole tensors that `parts` belong to, each of which is sharded as its weight is."""
    alike: dict[Any, list[int]] = collections.defaultdict(list)
    for index, weight in enumerate(weights):
        layout = (weight.device_mesh, weight.placements) if is_sharded(weight) else (None, ())
        alike[weight.device, weight.dtype, layout].append(index)
    norms = [0.0] * len(parts)
    for (_, dtype, (mesh, placements)), indices in alike.items():
        wide = torch.promote_types(dtype, torch.float32)
        each = torch._foreach_norm([parts[index] for index in indices], 2, dtype=wide)
        squares = torch.stack(each).double().square()
        for axis, placement in enumerate(placements):
            if not placement.is_replicate():
                dist.all_reduce(squares, group=mesh.get_group(axis))
        for index, square in zip(indices, squares.tolist(), strict=True):
            norms[index] = math.sqrt(square)
    return norms
