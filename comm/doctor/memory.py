"""The arrays that checks run on. Those on a GPU need only the driver, not torch or CuPy."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from accl.errors import SystemCallError

Values = np.ndarray[Any, Any]

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING.
_DLPACK_CUDA = 2
_DLPACK_CODES = {"i": 0, "u": 1, "f": 2}
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_CAPSULE_NAME = b"dltensor"  # A capsule keeps only its address.


class Memory(Protocol):
    device: int | None

    def put(self, values: Values) -> Any:
        """A new array for calls, which holds `values`. No call may be pending."""

    def get(self, array: Any) -> Values:
        """What an array holds. No call may be pending."""

    def new_stream(self) -> int | None: ...

    def free(self) -> None:
        """Ends all arrays. No call may be pending."""


class HostMemory:
    device: int | None = None

    def put(self, values: Values) -> Values:
        return values.copy()

    def get(self, array: Values) -> Values:
        return array

    def new_stream(self) -> None:
        return None

    def free(self) -> None:
        """Python does."""


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("dimensions", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


class _GpuArray:
    def __init__(self, address: int, device: int, count: int, dtype: DTypeLike) -> None:
        self.address, self.count, self.dtype = ctypes.c_uint64(address), count, np.dtype(dtype)
        code, bits = _DLPACK_CODES[self.dtype.kind], 8 * self.dtype.itemsize
        shape = ctypes.pointer(ctypes.c_int64(count))
        self._tensor = _ManagedTensor(address, _DLPACK_CUDA, device, 1, code, bits, 1, shape)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._tensor.device

    def __dlpack__(self, **options: object) -> object:
        return _new_capsule(ctypes.addressof(self._tensor), _CAPSULE_NAME, None)


class GpuMemory:
    """Of one thread, whose current context it sets."""

    def __init__(self, device: int) -> None:
        self.device: int | None = device
        self._ordinal = device
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._arrays: list[_GpuArray] = []
        self._streams: list[ctypes.c_void_p] = []
        handle, context = ctypes.c_int(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(handle), device)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
        self._call("cuCtxSetCurrent", context)
        self._copies = ctypes.c_void_p(self.new_stream())

    def put(self, values: Values) -> _GpuArray:
        address, size = ctypes.c_uint64(), ctypes.c_size_t(values.nbytes)
        self._call("cuMemAlloc_v2", ctypes.byref(address), size)
        self._arrays.append(_GpuArray(address.value, self._ordinal, values.size, values.dtype))
        self._call("cuMemcpyHtoDAsync_v2", address, values.ctypes, size, self._copies)
        self._call("cuStreamSynchronize", self._copies)
        return self._arrays[-1]

    def get(self, array: _GpuArray) -> Values:
        values = np.empty(array.count, array.dtype)
        size = ctypes.c_size_t(values.nbytes)
        self._call("cuMemcpyDtoHAsync_v2", values.ctypes, array.address, size, self._copies)
        self._call("cuStreamSynchronize", self._copies)
        return values

    def new_stream(self) -> int | None:
        self._streams.append(ctypes.c_void_p())
        self._call("cuStreamCreate", ctypes.byref(self._streams[-1]), _NON_BLOCKING)
        return self._streams[-1].value

    def free(self) -> None:
        while self._arrays:
            self._call("cuMemFree_v2", self._arrays.pop().address)

    def close(self) -> None:
        self.free()
        while self._streams:
            self._call("cuStreamDestroy_v2", self._streams.pop())

    def _call(self, function: str, *arguments: object) -> None:
        if result := getattr(self._driver, function)(*arguments):
            name = ctypes.c_char_p()
            self._driver.cuGetErrorName(result, ctypes.byref(name))
            reason = name.value.decode() if name.value else f"error {result}"
            raise SystemCallError(f"{function} failed on GPU {self.device}: {reason}")


@contextlib.contextmanager
def memory_of(device: int | None) -> Iterator[Memory]:
    if device is None:
        yield HostMemory()
        return
    memory = GpuMemory(device)
    try:
        yield memory
    finally:
        # After a fault every driver call fails, and would hide the error that names it.
        with contextlib.suppress(SystemCallError):
            memory.close()
