"""What the executor needs from a kind of tensor, besides slicing and arithmetic."""

import contextlib
import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from accl.horovod._engine.request import Request

# TensorFlow takes over an array that is aligned like its own, and copies any other.
_ALIGNMENT = 64


class Memory(Protocol):
    name: str
    is_streamed: bool  # Work on it is enqueued, and the host need not wait for it.
    fused_below: int  # A tensor of fewer bytes is quicker to copy than to give a call of its own.

    def running(self, requests: Sequence[Request]) -> contextlib.AbstractContextManager[object]:
        """Surrounds all work on the requests' tensors."""

    def describe(self, tensor: Any) -> tuple[str, tuple[int, ...]]:
        """Its type and shape. Raises InvalidArgumentError if it cannot be used."""

    def empty(self, shape: Sequence[int], dtype: str) -> Any: ...

    def full(self, shape: Sequence[int], dtype: str, value: float) -> Any: ...

    def fuse(self, tensors: Sequence[Any]) -> Any:
        """A new flat tensor with their elements."""

    def unfuse(self, buffer: Any, tensors: Sequence[Any]) -> None: ...

    def cast(self, tensor: Any, dtype: str) -> Any:
        """A copy."""


class NumPyMemory:
    name = "numpy"
    is_streamed = False
    fused_below = 256 << 10

    def running(self, requests: Sequence[Request]) -> contextlib.AbstractContextManager[object]:
        return np.errstate(all="ignore")  # Overflow is routine under loss scaling.

    def describe(self, tensor: Any) -> tuple[str, tuple[int, ...]]:
        return _name_of(tensor.dtype), tensor.shape

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw[start : start + nbytes].view(dtype).reshape(shape)

    def full(self, shape: Sequence[int], dtype: str, value: float) -> Any:
        return np.full(shape, value, dtype)

    def fuse(self, tensors: Sequence[Any]) -> Any:
        return np.concatenate(tensors, axis=None)

    def unfuse(self, buffer: Any, tensors: Sequence[Any]) -> None:
        start = 0
        for tensor in tensors:
            tensor[...] = buffer[start : start + tensor.size].reshape(tensor.shape)
            start += tensor.size

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.astype(dtype)


NUMPY = NumPyMemory()


def memory_named(name: str) -> Memory:
    if name == NUMPY.name:
        return NUMPY
    memory: Memory = importlib.import_module("accl.horovod.torch._memory").BY_NAME[name]
    return memory


@functools.lru_cache(maxsize=64)
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name
