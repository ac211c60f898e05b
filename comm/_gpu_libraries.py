"""What staging needs from CuPy or torch: their streams, their allocators and strided copies."""

import contextlib
import importlib
import importlib.util
import math
import sys
from collections.abc import Iterator
from typing import Any, Protocol

from accl.errors import InvalidArgumentError

LEGACY_STREAM = 1  # CU_STREAM_LEGACY.
_LEGACY_STREAMS = (0, LEGACY_STREAM)


class Library(Protocol):
    def current_stream(self, device: int) -> int: ...

    def on(self, device: int, stream: int) -> contextlib.AbstractContextManager[object]:
        """Makes both current. The methods below use the current stream."""

    def as_bits(self, array: Any) -> Any:
        """A view that can be copied whatever the dtype. `array` may be any DLPack tensor."""

    def empty_like(self, bits: Any) -> tuple[Any, int]:
        """A contiguous array, and its address."""

    def copy(self, target: Any, source: Any) -> None: ...

    def capturing(self) -> bool: ...

    def record_event(self) -> Any:
        """An event that has synchronize()."""

    def happened(self, event: Any) -> bool: ...


class _ForeignStream:
    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class CuPy:
    def __init__(self) -> None:
        self.cupy: Any = importlib.import_module("cupy")

    def current_stream(self, device: int) -> int:
        return int(self.cupy.cuda.get_current_stream(device).ptr)

    @contextlib.contextmanager
    def on(self, device: int, stream: int) -> Iterator[None]:
        cuda = self.cupy.cuda
        with cuda.Device(device):
            if stream == self.current_stream(device):
                wrapped = cuda.get_current_stream()
            elif stream in _LEGACY_STREAMS:
                wrapped = cuda.Stream.null
            elif hasattr(cuda.Stream, "from_external"):  # CuPy 14 deprecates ExternalStream.
                wrapped = cuda.Stream.from_external(_ForeignStream(stream))
            else:
                wrapped = cuda.ExternalStream(stream)
            with wrapped:
                yield

    def as_bits(self, array: Any) -> Any:
        if not isinstance(array, self.cupy.ndarray):
            array = self.cupy.from_dlpack(array)
        # A kernel faults on a misaligned element, so such an element is copied in pieces.
        unit = math.gcd(8, array.itemsize, array.data.ptr, *array.strides)
        return (array if unit == array.itemsize else array[..., None]).view(f"u{unit}")

    def empty_like(self, bits: Any) -> tuple[Any, int]:
        array = self.cupy.empty(bits.shape, bits.dtype)
        return array, array.data.ptr

    def copy(self, target: Any, source: Any) -> None:
        self.cupy.copyto(target, source)

    def capturing(self) -> bool:
        stream = self.cupy.cuda.get_current_stream()
        return stream.ptr not in _LEGACY_STREAMS and bool(stream.is_capturing())

    def record_event(self) -> Any:
        event = self.cupy.cuda.Event(disable_timing=True)
        event.record()
        return event

    def happened(self, event: Any) -> bool:
        return bool(event.done)


class Torch:
    def __init__(self) -> None:
        self.torch: Any = importlib.import_module("torch")

    def current_stream(self, device: int) -> int:
        return int(self.torch.cuda.current_stream(device).cuda_stream)

    @contextlib.contextmanager
    def on(self, device: int, stream: int) -> Iterator[None]:
        cuda = self.torch.cuda
        with cuda.device(device):
            if stream == self.current_stream(device):
                wrapped = cuda.current_stream()
            elif stream in _LEGACY_STREAMS:
                wrapped = cuda.default_stream()
            else:
                wrapped = cuda.ExternalStream(stream)
            # Only inference mode may write both to tensors that were made in it and to others.
            with cuda.stream(wrapped), self.torch.inference_mode():
                yield

    def as_bits(self, array: Any) -> Any:
        torch = self.torch
        tensor = array.detach() if isinstance(array, torch.Tensor) else torch.from_dlpack(array)
        if tensor.is_conj() or tensor.is_neg():
            return tensor  # Only a copy of its values resolves it.
        integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
        return tensor.view(integers.get(tensor.element_size(), tensor.dtype))

    def empty_like(self, bits: Any) -> tuple[Any, int]:
        tensor = bits.new_empty(bits.shape)
        return tensor, tensor.data_ptr()

    def copy(self, target: Any, source: Any) -> None:
        target.copy_(source)

    def capturing(self) -> bool:
        return bool(self.torch.cuda.is_current_stream_capturing())

    def record_event(self) -> Any:
        event = self.torch.cuda.Event()
        event.record()
        return event

    def happened(self, event: Any) -> bool:
        return bool(event.query())


def find_library(name: str | None) -> Library:
    """The named library, or for None whichever is at hand."""
    if name is None:
        installed = [found for found in ("cupy", "torch") if importlib.util.find_spec(found)]
        if not installed:
            raise InvalidArgumentError("is a strided CUDA tensor, which needs CuPy or torch")
        name = max(installed, key=sys.modules.__contains__)
    return CuPy() if name == "cupy" else Torch()


def stream_handle(stream: Any) -> int:
    """The CUstream in an integer, a CuPy or torch stream, or anything with __cuda_stream__."""
    handle = stream
    if hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "ptr"):
        handle = stream.ptr
    elif hasattr(stream, "__cuda_stream__"):
        _, handle = stream.__cuda_stream__()
    if not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise InvalidArgumentError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    return handle
