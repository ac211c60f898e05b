"""Makes CUDA graphs safe for any training loop.

A graph's outputs and gradients lie in a pool that the next step of any graphed model overwrites.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


class _Gradients:
    """Of a model that has run as a graph."""

    def __init__(self, module: nn.Module):
        self._weights = list(module.parameters())
        self._safe: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def move_out_of_pool(self) -> None:
        """Finds none, unless gradients accumulate or are zeroed late. DDP's are views."""
        held = [
            (weight, gradient)
            for weight in self._weights
            if (gradient := weight.grad) is not None
            and gradient._base is None
            and id(gradient) not in self._safe
        ]
        if held:
            copies = torch._foreach_mul([gradient.detach() for _, gradient in held], 1)
            for (weight, _), moved in zip(held, copies, strict=True):
                weight.grad = self._safe[id(moved)] = moved


_graphed: "weakref.WeakKeyDictionary[nn.Module, _Gradients]" = weakref.WeakKeyDictionary()


def enroll(module: nn.Module) -> None:
    """For a model whose real gradients will come from a graph."""
    _graphed[module] = _Gradients(module)


def run(forward: Callable[[], Any]) -> Any:
    for gradients in _graphed.values():
        gradients.move_out_of_pool()
    return tree_map_only(torch.Tensor, torch.clone, forward())


def fit(device: torch.device, step_bytes: int) -> bool:
    """The pool is never lent to eager steps or other modes, so each needs memory of its own."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached > 3 * step_bytes
