"""Finds where the elements of each kind of array are. It imports no array library but NumPy."""

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accl._core import read_dlpack
from accl.errors import InvalidArgumentError

HOST = -1

_DLPACK_HOST = (1, 3)  # Ordinary and pinned.
_DLPACK_CUDA = (2, 13)  # Ordinary and managed.
_DLPACK_TYPES = {
    0: "int{bits}",
    1: "uint{bits}",
    2: "float{bits}",
    4: "bfloat{bits}",
    5: "complex{bits}",
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


@dataclass(slots=True)
class Layout:
    owner: Any  # Keeps the memory alive.
    address: int
    dtype: str
    itemsize: int
    shape: Sequence[int]
    strides: Sequence[int] | None  # In bytes. None means contiguous.
    device: int = HOST
    writable: bool = True
    lazy: bool = False  # A torch view whose values are the memory's, negated or conjugated.

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def is_contiguous(self) -> bool:
        if self.strides is None or self.count == 0:
            return True
        expected = self.itemsize
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if length != 1 and stride != expected:
                return False
            expected *= length
        return True

    def repeats_elements(self) -> bool:
        """Whether some elements surely share memory, as in a broadcast or a sliding window."""
        if self.strides is None:
            return False
        span = needed = self.itemsize
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            span += stride * (length - 1)
            needed *= length
            if span < needed:
                return True
        return False

    def host_view(self) -> np.ndarray[Any, Any]:
        """The elements as bare bits, so that NumPy can copy types that it does not know."""
        return np.asarray(self)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self.address, not self.writable),
            "typestr": f"|V{self.itemsize}" if self.itemsize > 8 else f"=u{self.itemsize}",
            "shape": tuple(self.shape),
            "strides": None if self.strides is None else tuple(self.strides),
        }


def library_of(array: Any) -> str | None:
    for library, kind in (("torch", "Tensor"), ("cupy", "ndarray")):
        if isinstance(array, getattr(sys.modules.get(library), kind, ())):
            return library
    return None


def layout_of(array: Any, stream: int) -> Layout:
    """`stream` is the one that will use a DLPack tensor, which its producer must be told."""
    if isinstance(array, np.ndarray):
        return _from_numpy(array)
    library = library_of(array)
    if library == "torch":
        return _from_torch(array)
    if library == "cupy":
        return _from_cupy(array)
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array, stream)
    try:
        view = memoryview(array)
    except TypeError:
        raise InvalidArgumentError(
            f"is a {type(array).__name__}, not a NumPy, CuPy or DLPack array"
        ) from None
    return _from_numpy(np.asarray(view))


def _from_numpy(array: np.ndarray[Any, Any]) -> Layout:
    if not array.dtype.isnative:
        raise InvalidArgumentError("is not in this machine's byte order")
    if array.dtype.hasobject:
        raise InvalidArgumentError("holds Python objects, not numbers")
    return Layout(
        array,
        array.ctypes.data,
        _name_of(array.dtype),
        array.itemsize,
        array.shape,
        array.strides,
        writable=array.flags.writeable,
    )


def _from_cupy(array: Any) -> Layout:
    return Layout(
        array,
        array.data.ptr,
        _name_of(array.dtype),
        array.itemsize,
        array.shape,
        array.strides,
        array.device.id,
    )


def _from_torch(tensor: Any) -> Layout:
    # Not through DLPack, which refuses parameters and tensors on a GPU that is not current.
    if not (tensor.is_cpu or tensor.is_cuda):
        raise InvalidArgumentError(f"is on {tensor.device}, not on the CPU or a CUDA GPU")
    if tensor.layout != sys.modules["torch"].strided or tensor.is_nested:
        raise InvalidArgumentError("is not a dense tensor")
    # A view of freed storage, as FSDP leaves, has its offset for an address.
    if tensor.numel() and not (tensor.data_ptr() and tensor.untyped_storage().nbytes()):
        raise InvalidArgumentError(f"is a {type(tensor).__name__} with no memory of its own")
    itemsize = tensor.element_size()
    return Layout(
        tensor.detach(),  # Keeps the storage even if the user assigns to `.data`.
        tensor.data_ptr(),
        str(tensor.dtype).removeprefix("torch."),
        itemsize,
        tensor.shape,
        None if tensor.is_contiguous() else [stride * itemsize for stride in tensor.stride()],
        tensor.get_device(),
        lazy=tensor.is_conj() or tensor.is_neg(),
    )


def _from_dlpack(array: Any, stream: int) -> Layout:
    kind, device = array.__dlpack_device__()
    if kind not in _DLPACK_HOST + _DLPACK_CUDA:
        raise InvalidArgumentError(f"is on DLPack device type {kind}, not the CPU or a CUDA GPU")
    on_gpu = kind in _DLPACK_CUDA
    options = {"stream": stream or 1} if on_gpu else {}  # DLPack's name for stream 0 is 1.
    try:
        capsule = array.__dlpack__(max_version=(1, 1), **options)
    except TypeError:  # A producer from before DLPack 1.
        capsule = array.__dlpack__(**options)
    address, code, bits, shape, strides, writable = read_dlpack(capsule)
    itemsize = bits // 8
    return Layout(
        (array, capsule),
        address,
        _DLPACK_TYPES.get(code, f"DLPack type {code}").format(bits=bits),
        itemsize,
        shape,
        None if strides is None else [stride * itemsize for stride in strides],
        device if on_gpu else HOST,
        writable,
    )


@functools.lru_cache(maxsize=64)
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works a name out afresh each time, which takes longer than a small collective."""
    return dtype.name
