"""Gives 16-bit weights float32 gradients, from the end of a backward pass until the next.

A weight and its master then share one gradient, so it can be unscaled, clipped or zeroed by way of
either. For a backward pass it goes back to 16 bits, which is what DDP's buckets hold.
"""

import collections
from collections.abc import Callable, Iterable

import torch

from accl.train import _models


class Gradients:
    def __init__(self) -> None:
        self.weights: list[torch.Tensor] = []
        self.are_wide = False
        self.scale = 1.0  # That the narrow gradients carry.
        self._set_aside: dict[torch.Tensor, torch.Tensor] = {}  # Those of earlier losses.

    def widen(self) -> None:
        if self.are_wide:
            return
        self.are_wide = True
        self._convert(lambda weight: torch.promote_types(weight.dtype, torch.float32))
        self._multiply(1 / self.scale)
        while self._set_aside:
            weight, earlier = self._set_aside.popitem()
            weight.grad = earlier if weight.grad is None else weight.grad.add_(earlier)

    def narrow(self) -> None:
        if self.are_wide:
            self.are_wide = False
            self._multiply(self.scale)
            self._convert(lambda weight: weight.dtype)

    def set_aside(self) -> None:
        """So that a loss with another scale starts from none."""
        self.widen()
        for weight in self.weights:
            if weight.grad is not None:
                # A float32 weight's gradient may be a view of DDP's bucket.
                is_view = weight.grad._base is not None
                self._set_aside[weight] = weight.grad.clone() if is_view else weight.grad
                weight.grad = None
        self.are_wide = False

    def held(self) -> list[torch.Tensor]:
        """This rank's values."""
        gradients = (weight.grad for weight in self.weights if weight.grad is not None)
        return [each._values() if each.is_sparse else _models.local(each) for each in gradients]

    def overflow(self, device: torch.device) -> torch.Tensor:
        """1 if any is infinite or NaN, and else 0. It does not wait for the device."""
        found = torch.zeros((), device=device)
        for group in _grouped(self.held()):
            flag = torch.zeros((), device=group[0].device)
            torch._amp_foreach_non_finite_check_and_unscale_(group, flag, torch.ones_like(flag))
            found += flag.to(device)
        return found

    def _multiply(self, factor: float) -> None:
        if factor != 1:
            for group in _grouped(self.held()):
                torch._foreach_mul_(group, factor)

    def _convert(self, dtype_of: Callable[[torch.Tensor], torch.dtype]) -> None:
        pairs = []
        for weight in self.weights:
            if (old := weight.grad) is None or old.dtype == (dtype := dtype_of(weight)):
                continue
            if old.is_sparse or _models.is_sharded(old):
                weight.grad = old.to(dtype)
            else:
                weight.grad = new = torch.empty_like(old, dtype=dtype)
                pairs.append((new, old))
        if pairs:
            torch._foreach_copy_([new for new, _ in pairs], [old for _, old in pairs])


def _grouped(tensors: Iterable[torch.Tensor]) -> Iterable[list[torch.Tensor]]:
    """As a multi-tensor kernel takes them."""
    groups = collections.defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    return groups.values()
