"""Tells which gradients share their memory, and so cannot be reduced where they are."""

from collections.abc import Iterable
from typing import Any

import torch

_use_count: Any = torch._C._storage_Use_Count  # type: ignore[attr-defined,unused-ignore]


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether another tensor, or a library that lent the memory, may be using it."""
    storage: Any = tensor.untyped_storage()
    return not storage.resizable() or _use_count(storage._cdata) > 2  # The tensor, and `storage`.


def overlapping(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those whose gradient may have elements in common with another's."""
    extents = sorted(
        (
            (_extent(gradient), one)
            for one in parameters
            if (gradient := one.grad) is not None and not gradient.is_sparse and gradient.numel()
        ),
        key=lambda entry: entry[0],
    )
    clusters: list[list[torch.Tensor]] = []
    reach = 0
    for (start, end), parameter in extents:
        if start >= reach:
            clusters.append([])
        clusters[-1].append(parameter)
        reach = max(reach, end)
    return [one for cluster in clusters if len(cluster) > 1 for one in cluster]


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((length - 1) * stride for length, stride in axes)
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
