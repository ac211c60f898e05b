"""A DDP bucket as ACCL's compressors see it."""

from typing import Any

import torch
from torch._C._distributed_c10d import GradBucket

from accl.torch import build


class Bucket:
    """A GradBucket that knows which one it is.

    Torch's gives every bucket the index 0 in a static graph's first step, and goes on listing the
    same parameters after the buckets have changed.
    """

    def __init__(self, reducer: Any, theirs: GradBucket) -> None:
        self._theirs = theirs
        self.buffer = theirs.buffer
        self.set_buffer = theirs.set_buffer
        found = build.load_reducer().identify(reducer, theirs.buffer(), theirs.index())
        self._index: int = found[0]
        self._is_last: bool = found[1]
        self.places: list[int] = found[2]  # Of its parameters, among the model's.
        self._reducer = reducer

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def parameters(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = build.load_reducer().parameters_at(self._reducer, self.places)
        return found

    def gradients(self) -> list[torch.Tensor]:
        return self._theirs.gradients()
