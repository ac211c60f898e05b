"""Torch's tensors, as the engine's thread uses them."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from accl.errors import InvalidArgumentError
from accl.horovod._engine.memory import NumPyMemory
from accl.horovod._engine.request import Request

_flatten: Any = _flatten_dense_tensors
_unflatten: Any = _unflatten_dense_tensors


class HostMemory:
    name = "torch"
    is_streamed = False
    fused_below = NumPyMemory.fused_below

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def running(self, requests: Sequence[Request]) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def describe(self, tensor: Any) -> tuple[str, tuple[int, ...]]:
        return _name_of(tensor.dtype), tuple(tensor.shape)

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def full(self, shape: Sequence[int], dtype: str, value: float) -> Any:
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=self.device)

    def fuse(self, tensors: Sequence[Any]) -> Any:
        if len(tensors) == 1:  # Which torch would return as it is.
            return tensors[0].clone(memory_format=torch.contiguous_format).view(-1)
        return _flatten(tensors)

    def unfuse(self, buffer: Any, tensors: Sequence[Any]) -> None:
        # Only inference mode may write both to tensors that were made in it and to others.
        with torch.inference_mode():
            # An empty tensor's part comes back flat, whatever its shape.
            if filled := [tensor for tensor in tensors if tensor.numel()]:
                torch._foreach_copy_(filled, _unflatten(buffer, filled))

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.to(getattr(torch, dtype), copy=True)


class CudaMemory(HostMemory):
    """An engine works on one stream of one GPU. Events order it with the program's streams."""

    name = "cuda"
    is_streamed = True
    fused_below = 16 << 20

    def __init__(self) -> None:
        self._device: torch.device | None = None
        self._streams = threading.local()  # One for each engine, so that none holds up another.

    @property
    def device(self) -> torch.device:
        if self._device is None:
            raise InvalidArgumentError(
                "this rank joined before it had used a GPU, and cannot tell which to use for the "
                "others' CUDA tensors: call hvd.join(hvd.local_rank())"
            )
        return self._device

    def settle(self, device: torch.device) -> torch.device:
        """The GPU that this rank communicates on: the first that it names."""
        if self._device is None:
            self._device = device
        return self._device

    @contextlib.contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[None]:
        cuda: Any = torch.cuda
        if not hasattr(self._streams, "own"):
            cuda.set_device(self.device)  # Or this thread would make a context on GPU 0.
            self._streams.own = cuda.Stream(self.device, priority=-1)
            cuda.set_stream(self._streams.own)
        stream = self._streams.own
        for request in requests:
            if request.event is not None:
                stream.wait_event(request.event)
        yield
        event = stream.record_event()
        for request in requests:
            request.event = event


HOST, CUDA = HostMemory(), CudaMemory()
BY_NAME = {memory.name: memory for memory in (HOST, CUDA)}


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
