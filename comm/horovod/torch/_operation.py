"""One call on torch's tensors, from its submission to its results."""

from collections.abc import Sequence
from typing import Any

import torch

from accl.horovod import _calls
from accl.horovod._engine.request import Call
from accl.horovod.common.process_sets import ProcessSet
from accl.horovod.torch._memory import CUDA, HOST

# CUDA calls that no stream has waited for. If one were dropped, torch would reuse its tensors'
# memory while the engine's stream still works on it.
_in_flight: "set[Operation]" = set()


class Operation:
    def __init__(
        self,
        call: Call,
        tensors: Sequence[torch.Tensor],
        name: str | None,
        process_set: ProcessSet,
        *,
        in_place: bool = False,
        splits: Any = None,
        unique: bool = True,
    ) -> None:
        if reason := _fault(tensors, in_place):
            raise _calls.reject(call, name, process_set, reason)
        self._tensors = tensors
        self._in_place = in_place
        self._stream = None
        inputs = [tensor.detach() for tensor in tensors]
        event = None
        if inputs and inputs[0].is_cuda:
            device = CUDA.settle(inputs[0].device)
            inputs = [tensor.to(device) for tensor in inputs]
            self._stream = torch.cuda.current_stream(device)
            event = self._stream.record_event()
        self._pending = _calls.start(
            call,
            inputs,
            name,
            process_set,
            memory=HOST if event is None else CUDA,
            in_place=in_place,
            splits=splits,
            unique=unique,
            event=event,
        )
        if event is not None:
            _in_flight.add(self)

    @property
    def bounds(self) -> Any:
        return self._pending.request.bounds

    def is_done(self) -> bool:
        request = self._pending.request
        if not request.is_done:
            self._pending.engine.hurry(request)
            return False
        return bool(request.error or self._stream is None or request.event.query())

    def wait(self) -> list[torch.Tensor]:
        """On a GPU the current stream waits for the results, and the host only for their launch."""
        try:
            outputs = self._pending.wait()
            if self._stream is not None:
                outputs = self._hand_over(self._stream, outputs)
        finally:
            if self._pending.request.is_done:
                _in_flight.discard(self)
        return list(self._tensors) if self._in_place else outputs

    def _hand_over(self, origin: Any, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        event = self._pending.request.event
        current = torch.cuda.current_stream(origin.device)
        current.wait_event(event)
        if origin != current:
            origin.wait_event(event)  # The inputs' memory may be reused there once they are freed.
        results = []
        for tensor, output in zip(self._tensors, outputs, strict=True):
            if not self._in_place:
                output.record_stream(current)  # It was allocated on the engine's stream.
                results.append(output.to(tensor.device))
            elif tensor.device != output.device:
                tensor.detach().copy_(output)
        return results


def _fault(tensors: Sequence[torch.Tensor], in_place: bool) -> str:
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            return f"expected a torch tensor, not a {type(tensor).__name__}"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "the tensor is not dense. For a sparse one, use hvd.sparse_allreduce_async"
        if not (tensor.is_cpu or tensor.is_cuda):
            return f"the tensor is on {tensor.device}, not on the CPU or a CUDA GPU"
        if tensor.is_cuda != tensors[0].is_cuda:
            return "some of the tensors are on the CPU, and some on a GPU"
        if in_place and not tensor.is_contiguous():
            axes = zip(tensor.stride(), tensor.shape, strict=True)
            if any(stride == 0 and length > 1 for stride, length in axes):
                return "the tensor is expanded, so it cannot be written in place"
    if tensors and tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return "a Horovod call cannot be captured in a CUDA graph"
    return ""
