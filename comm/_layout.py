"""Finds where the elements of each kind of array are. It imports no array library but NumPy."""

import functools
import importlib
import math
import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from accl._core import DTYPES, FORMATS, OBJECT_FORMAT, read_dlpack
from accl.errors import InvalidArgumentError, UnsupportedError
from accl.transfers import Status

HOST = -1
NUMBERS = 0  # A code of accl::Format.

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
    format: int = NUMBERS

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
            "typestr": f"{'=u' if self.itemsize in (1, 2, 4, 8) else '|V'}{self.itemsize}",
            "shape": tuple(self.shape),
            "strides": None if self.strides is None else tuple(self.strides),
        }


def library_of(array: Any) -> str | None:
    for library, kind in (("torch", "Tensor"), ("cupy", "ndarray")):
        if isinstance(array, getattr(sys.modules.get(library), kind, ())):
            return library
    return None


def layout_of(array: Any, stream: int, any_dtype: bool = False) -> Layout:
    """`stream` is the one that will use a DLPack tensor, which its producer must be told.

    `any_dtype` admits the NumPy arrays that can be moved, but not reduced.
    """
    if isinstance(array, np.ndarray):
        return _from_numpy(array, any_dtype)
    if isinstance(array, int | float | complex | np.generic):
        scalar = np.array(array)
        scalar.flags.writeable = False
        return _from_numpy(scalar, any_dtype)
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
    return _from_numpy(np.asarray(view), any_dtype)


def format_of(dtype: np.dtype[Any]) -> tuple[str, int]:
    """A dtype's name, and a code that ranks compare if it is not a number that the core knows."""
    if dtype.hasobject:
        raise InvalidArgumentError(
            f"holds Python objects (its dtype is {dtype}), which only the *_object calls move"
        )
    if dtype.isnative and dtype.names is None and _name_of(dtype) in DTYPES:
        return _name_of(dtype), NUMBERS
    text = _spell(dtype)
    return text, OBJECT_FORMAT + 1 + zlib.crc32(text.encode()) % (FORMATS - OBJECT_FORMAT - 1)


def describe_new_array(dtype: Any) -> tuple[str | None, int, int, Callable[..., Any]]:
    """For recv_array: the core's type, format and item size, and what makes bytes the array."""
    if dtype is None:
        return None, NUMBERS, 1, _view_as_sent
    try:
        dtype = np.dtype(dtype)
        name, code = format_of(dtype)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"an array of dtype {dtype!r} cannot be received: {error}"
        ) from None
    if dtype.itemsize == 0 or dtype.shape:
        raise InvalidArgumentError(f"dtype {dtype} is not that of an array's elements")
    name, itemsize = (name, 1) if code == NUMBERS else ("uint8", dtype.itemsize)
    return name, code, itemsize, lambda _, data: data.view(dtype)


def _view_as_sent(status: Status, data: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    try:
        library = np if status.dtype in np.sctypeDict else importlib.import_module("ml_dtypes")
        return data.view(status.dtype if library is np else getattr(library, status.dtype))
    except (ImportError, AttributeError):
        raise UnsupportedError(
            f"the message holds {status.dtype}, for which NumPy needs ml_dtypes"
        ) from None


def has_gaps(dtype: np.dtype[Any]) -> bool:
    """Whether a record has bytes that are in no field. In a view they are other fields' bytes."""
    fields = [dtype[name].base for name in dtype.names or ()]
    size = sum(dtype[name].itemsize for name in dtype.names or ())
    return dtype.names is not None and (size != dtype.itemsize or any(map(has_gaps, fields)))


def _spell(dtype: np.dtype[Any]) -> str:
    """As str(), but the same for all dtypes whose bytes mean the same, such as a recarray's."""
    if dtype.subdtype is not None:
        return f"{_spell(dtype.base)}{list(dtype.shape)}"
    if dtype.names is None or dtype.fields is None:
        return str(dtype)
    fields = (f"{name}: {_spell(dtype[name])} at {dtype.fields[name][1]}" for name in dtype.names)
    return f"{{{', '.join(fields)}}} of {dtype.itemsize} bytes"


def _from_numpy(array: np.ndarray[Any, Any], any_dtype: bool) -> Layout:
    name, code = format_of(array.dtype)
    if code != NUMBERS and not any_dtype:
        if not array.dtype.isnative:
            raise InvalidArgumentError("is not in this machine's byte order")
        raise InvalidArgumentError(f"can be moved, but not reduced: its dtype is {array.dtype}")
    return Layout(
        array,
        array.ctypes.data,
        name,
        array.itemsize,
        array.shape,
        array.strides,
        writable=array.flags.writeable,
        format=code,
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
