"""Presents any array to the core as contiguous memory, for the length of one call.

csrc/bindings/python/call.cpp is the only user, and handles contiguous NumPy arrays itself. It
repeats a method that a signal handler's exception has cut short.
"""

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from accl._gpu_libraries import LEGACY_STREAM, Library, find_library, stream_handle
from accl._layout import HOST, NUMBERS, Layout, has_gaps, layout_of, library_of
from accl.errors import InvalidArgumentError


class _GpuStandIn(NamedTuple):
    library: Library
    device: int
    strided: Any
    contiguous: Any
    is_output: bool


class Staging:
    def __init__(self, stream: Any) -> None:
        self._stream = None if stream is None else stream_handle(stream)
        if self._stream == 0 and not isinstance(stream, int):
            self._stream = LEGACY_STREAM  # To a host call, 0 would mean no stream at all.
        self.has_unknown_stream = False
        # What writes the results to host arrays. None may be Python code, in which handlers run.
        self.host_copies: deque[Callable[[], object]] = deque()
        self.delivering = threading.RLock()  # A second waiter must not return before the copies.
        self._kept: list[object] = [stream]
        self._gpu_stand_ins: list[_GpuStandIn] = []
        self._events: list[tuple[Library, Any]] = []

    @property
    def stream(self) -> int:
        return self._stream or 0

    def add(
        self, array: Any, name: str, reads: bool, writes: bool, any_dtype: bool
    ) -> tuple[int, int, str, int, int, int, int]:
        """Returns the address, count, dtype, device, first axis' length, format and item size."""
        try:
            if writes and isinstance(array, int | float | complex | np.generic):
                raise InvalidArgumentError(
                    f"is a scalar ({type(array).__name__}), which cannot be written: pass an "
                    "array, or use the *_object call"
                )
            layout = layout_of(array, self.stream, any_dtype)
            self._kept.append(layout)
            if writes and not layout.writable:
                raise InvalidArgumentError("is read-only")
            if layout.device != HOST and self._stream is None:
                library = library_of(array)
                self.has_unknown_stream = library is None
                self._stream = find_library(library).current_stream(layout.device) if library else 0
            spares_gaps = writes and layout.format != NUMBERS and has_gaps(layout.owner.dtype)
            if layout.is_contiguous() and not layout.lazy and not spares_gaps:
                address = layout.address
            elif writes and layout.repeats_elements():
                raise InvalidArgumentError("has elements that share memory, so cannot be written")
            elif layout.device == HOST and layout.lazy:
                address = self._resolve_on_host(layout.owner, reads, writes)
            elif layout.device == HOST:
                address = self._stand_in_on_host(layout, reads, writes)
            else:
                address = self._stand_in_on_gpu(array, layout.device, reads, writes)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{name} {error}") from None
        rows = layout.shape[0] if layout.shape else 1
        return (
            address,
            layout.count,
            layout.dtype,
            layout.device,
            rows,
            layout.format,
            layout.itemsize,
        )

    def enqueue_copies(self) -> list[object] | None:
        """Follows a CUDA call on its stream. Returns the memory that a graph has captured."""
        captured: list[object] = []
        for library, device, strided, contiguous, is_output in self._gpu_stand_ins:
            with library.on(device, self.stream):
                if is_output:
                    library.copy(strided, contiguous)
                if library.capturing():
                    captured.append(contiguous)
                elif is_output:
                    self._events.append((library, library.record_event()))
        return captured or None

    def ready(self) -> bool:
        """Whether synchronize() would return without waiting for the GPU."""
        # Querying an event would break a capture that has begun since.
        return all(
            not library.capturing() and library.happened(event) for library, event in self._events
        )

    def synchronize(self) -> None:
        """Follows a CUDA call's success. Returns once the user's arrays hold the result."""
        for _, event in self._events:
            event.synchronize()

    def _stand_in_on_host(self, layout: Layout, reads: bool, writes: bool) -> int:
        strided = layout.host_view()
        contiguous = strided.copy("C") if reads else np.empty(strided.shape, strided.dtype)
        self._kept.append(contiguous)
        if writes and layout.format != NUMBERS:  # NumPy copies records field by field.
            strided = np.asarray(layout.owner)
            contiguous = contiguous.view(strided.dtype)
        if writes:
            self.host_copies.append(functools.partial(strided.__setitem__, ..., contiguous))
        return contiguous.ctypes.data

    def _resolve_on_host(self, tensor: Any, reads: bool, writes: bool) -> int:
        torch = sys.modules["torch"]
        # Unlike a tensor that was made in inference mode, these two can be written in any mode.
        with torch.inference_mode(False):
            plain = tensor.new_empty(tensor.shape)
            view = tensor.new_empty(0).set_(
                tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            )
        torch._C._set_conj(view, tensor.is_conj())
        torch._C._set_neg(view, tensor.is_neg())
        if reads:
            plain.copy_(view)
        self._kept.append(plain)
        if writes:
            self.host_copies.append(functools.partial(view.copy_, plain))
        return int(plain.data_ptr())

    def _stand_in_on_gpu(self, array: Any, device: int, reads: bool, writes: bool) -> int:
        library = find_library(library_of(array))
        with library.on(device, self.stream):
            strided = library.as_bits(array)
            contiguous, address = library.empty_like(strided)
            if reads:
                library.copy(contiguous, strided)
        self._gpu_stand_ins.append(_GpuStandIn(library, device, strided, contiguous, writes))
        return address
