"""Carries the job's edits of 16-bit weights over to their masters."""

import collections
from collections.abc import Sequence

import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

# Launches would cost more than the work on smaller tensors, so those are joined.
LEAST_ALONE = 1 << 18


@torch.no_grad()
def follow(masters: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> None:
    """Each element that no longer rounds to its weight becomes that weight.

    The device decides, so the CPU does not wait for it.
    """
    small = collections.defaultdict(list)
    for master, weight in zip(masters, weights, strict=True):
        if master.numel() >= LEAST_ALONE:
            _follow(master, weight)
        elif master.numel():
            small[weight.device, weight.dtype].append((master, weight))
    for pairs in small.values():
        wide, narrow = (list(column) for column in zip(*pairs, strict=True))
        joined = _flatten_dense_tensors(wide)  # type: ignore[no-untyped-call]
        _follow(joined, _flatten_dense_tensors(narrow))  # type: ignore[no-untyped-call]
        torch._foreach_copy_(wide, _unflatten_dense_tensors(joined, wide))  # type: ignore[no-untyped-call]


def _follow(master: torch.Tensor, weight: torch.Tensor) -> None:
    torch.where(master.to(weight.dtype) == weight, master, weight, out=master)
