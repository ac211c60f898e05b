"""The collectives.

A name that ends in `_` works in place. An `_async` form returns a handle for `poll` and
`synchronize`. A `grouped_` form takes a list of tensors, which are matched and run together.
The plain forms have gradients.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from accl.errors import InvalidArgumentError
from accl.horovod import _calls, _gradients
from accl.horovod._calls import barrier, broadcast_from, reduction
from accl.horovod._engine.request import Call, ReduceOp
from accl.horovod.common.basics import *
from accl.horovod.common.basics import Average, ProcessSet, global_process_set
from accl.horovod.common.process_sets import members_of
from accl.horovod.torch._memory import CUDA
from accl.horovod.torch._operation import Operation
from accl.horovod.torch.compression import Compression, Compressor

__all__ = [
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "sparse_allreduce_async",
    "synchronize",
]

_ALLGATHER, _ALLTOALL = Call("allgather"), Call("alltoall")

_numbers = itertools.count(1)
_handles: dict[int, tuple[Operation, Callable[[list[Tensor]], Any]]] = {}


def poll(handle: int) -> bool:
    """Whether the call has finished, so that `synchronize` would not wait."""
    if handle not in _handles:
        raise InvalidArgumentError(f"{handle!r} is no handle, or it has been synchronized")
    return _handles[handle][0].is_done()


def synchronize(handle: int | Callable[[], Tensor]) -> Any:
    """Waits for an async call, and returns its result. A second time, it returns None."""
    if callable(handle):
        return handle()
    if handle not in _handles:
        return None
    operation, present = _handles.pop(handle)
    return present(operation.wait())


def join(device: int = -1) -> int:
    """Takes part in the others' allreduces until all have joined. Returns the last rank to join.

    `device` is the GPU to use, if this rank has not passed a CUDA tensor yet.
    """
    if device >= 0:
        CUDA.settle(torch.device("cuda", device))
    return int(_calls.start(Call("join")).wait()[0])


def _handle(operation: Operation, present: Callable[[list[Tensor]], Any]) -> int:
    handle = next(_numbers)
    _handles[handle] = operation, present
    return handle


def _only(outputs: list[Tensor]) -> Tensor:
    return outputs[0]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, operation: Operation, call: Call, process_set: ProcessSet, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        outputs = operation.wait()
        ctx.about = call, process_set, operation.bounds, [tensor.shape for tensor in tensors]
        if _gradients.needs_inputs(call):
            ctx.save_for_backward(*tensors)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        call, process_set, bounds, shapes = ctx.about

        def run(call: Call, tensors: Sequence[Any], splits: Any = None) -> list[Any]:
            return _run(call, tensors, "gradient", process_set, splits=splits, unique=False)[0]

        # Left alone if empty, so that each output of a group can have a backward pass of its own.
        inputs = ctx.saved_tensors if _gradients.needs_inputs(call) else ()
        results = _gradients.backward(
            call, process_set, inputs, bounds, gradients, run, Tensor.type_as
        )
        return None, None, None, *map(Tensor.reshape, results, shapes)


def _run(
    call: Call, tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet, **options: Any
) -> tuple[list[Tensor], Any]:
    """Returns the outputs, and the bounds of an uneven call."""
    operation = Operation(call, tensors, name, process_set, **options)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        function: Any = _Collective
        outputs = list(function.apply(operation, call, process_set, *tensors))
    else:
        outputs = operation.wait()
    return outputs, operation.bounds


def _run_compressed(
    call: Call,
    tensors: Sequence[Tensor],
    name: str | None,
    process_set: ProcessSet,
    compression: type[Compressor],
) -> list[Tensor]:
    pairs = [compression.compress(tensor) for tensor in tensors]
    outputs, _ = _run(call, [tensor for tensor, _ in pairs], name, process_set)
    return [compression.decompress(one, ctx) for one, (_, ctx) in zip(outputs, pairs, strict=True)]


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The reduction of all ranks' tensors: by default, their average."""
    call = reduction("allreduce", op, prescale_factor, postscale_factor, average)
    return _run_compressed(call, [tensor], name, process_set, compression)[0]


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    call = reduction("allreduce", op, prescale_factor, postscale_factor, average)
    return Operation(call, [tensor], name, process_set, in_place=True).wait()[0]


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    call = reduction("allreduce", op, prescale_factor, postscale_factor, average)
    return _handle(Operation(call, [tensor], name, process_set), _only)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    call = reduction("allreduce", op, prescale_factor, postscale_factor, average)
    return _handle(Operation(call, [tensor], name, process_set, in_place=True), _only)


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """All ranks' tensors, joined along the first axis, in which they may differ."""
    return _run(_ALLGATHER, [tensor], name, process_set)[0][0]


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _handle(Operation(_ALLGATHER, [tensor], name, process_set), _only)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """This rank's rows of the reduction. If they do not divide, the first ranks get one more."""
    call = reduction("reducescatter", op, prescale_factor, postscale_factor)
    return _run_compressed(call, [tensor], name, process_set, compression)[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    call = reduction("reducescatter", op, prescale_factor, postscale_factor)
    return _handle(Operation(call, [tensor], name, process_set), _only)


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    call = reduction("allreduce", op, prescale_factor, postscale_factor, average)
    return _run_compressed(call, list(tensors), name, process_set, compression)


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    call = reduction("allreduce", op, prescale_factor, postscale_factor, average)
    return Operation(call, list(tensors), name, process_set, in_place=True).wait()


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    call = reduction("allreduce", op, prescale_factor, postscale_factor, average)
    return _handle(Operation(call, list(tensors), name, process_set), list)


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> int:
    call = reduction("allreduce", op, prescale_factor, postscale_factor, average)
    return _handle(Operation(call, list(tensors), name, process_set, in_place=True), list)


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    return _run(_ALLGATHER, list(tensors), name, process_set)[0]


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    return _handle(Operation(_ALLGATHER, list(tensors), name, process_set), list)


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    call = reduction("reducescatter", op, prescale_factor, postscale_factor)
    return _run_compressed(call, list(tensors), name, process_set, compression)


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    call = reduction("reducescatter", op, prescale_factor, postscale_factor)
    return _handle(Operation(call, list(tensors), name, process_set), list)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """The root's tensor. `root_rank` is a rank of the job, even in a process set."""
    call = broadcast_from(root_rank)
    return _run(call, [tensor], name, process_set)[0][0]


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    call = broadcast_from(root_rank)
    return Operation(call, [tensor], name, process_set, in_place=True).wait()[0]


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    call = broadcast_from(root_rank)
    return _handle(Operation(call, [tensor], name, process_set), _only)


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    call = broadcast_from(root_rank)
    return _handle(Operation(call, [tensor], name, process_set, in_place=True), _only)


def alltoall_async(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Its result is always a pair: the output, and the rows that came from each rank."""
    operation = Operation(_ALLTOALL, [tensor], name, process_set, splits=splits)
    return _handle(operation, lambda outputs: (outputs[0], _received(operation.bounds, splits)))


def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Sends `splits[r]` rows to rank r, and then also returns the rows that came from each."""
    (output,), bounds = _run(_ALLTOALL, [tensor], name, process_set, splits=splits)
    return output if splits is None else (output, _received(bounds, splits))


def _received(bounds: Any, splits: Any) -> Tensor:
    rows = torch.from_numpy(bounds[0, 1:] - bounds[0, :-1])
    return rows.to(splits) if isinstance(splits, Tensor) else rows.int()


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: ReduceOp, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Sums or averages sparse COO tensors. Returns a function that waits for the result."""
    # In the name, so that tensors whose shapes differ are not matched.
    label = f"{name or 'sparse'}{list(tensor.shape)}"
    if op not in (ReduceOp.Sum, ReduceOp.Average):
        raise InvalidArgumentError("sparse tensors can only be summed or averaged")
    if not tensor.is_sparse:
        raise _calls.reject(_ALLGATHER, label, process_set, "expected a sparse COO tensor")
    parts = [tensor._indices().t(), tensor._values()]
    operation = Operation(_ALLGATHER, parts, label, process_set, unique=bool(name))
    count = len(members_of(process_set))

    def result() -> Tensor:
        indices, values = operation.wait()
        if op == ReduceOp.Average:
            values = values / count
        return torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=False)

    return result
