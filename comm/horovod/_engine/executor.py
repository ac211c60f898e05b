"""Runs the requests that the ranks have agreed on, in the same order on each."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from accl._core import Work
from accl._ranks import spans
from accl.communicator import Communicator
from accl.horovod._engine import launch_order
from accl.horovod._engine.adasum import adasum
from accl.horovod._engine.memory import Memory, memory_named
from accl.horovod._engine.request import UNEVEN, Call, ReduceOp, Request, Signature

FUSION_BYTES = 64 << 20
_OPS = {
    ReduceOp.Average: "avg",
    ReduceOp.Sum: "sum",
    ReduceOp.Min: "min",
    ReduceOp.Max: "max",
    ReduceOp.Product: "prod",
}
_WIDE = ("float32", "float64", "complex64", "complex128")

# It starts a call and yields it. Once that is done, it goes on to deliver the results.
_Step = Iterator[Work]


class _Piece(NamedTuple):
    request: Request
    input: Any
    output: Any


class Executor:
    def __init__(self, comm: Communicator, members: Sequence[int], is_only_set: bool) -> None:
        self._comm = comm
        self._is_only_set = is_only_set  # It changes in the same round on all ranks.
        self._members = members
        # CUDA calls get a group of their own, so that a round never waits for the GPU.
        self._gpu_comm: Communicator | None = None

    def stand_in(self, signature: Signature) -> Request:
        """What a joined rank contributes: values that leave the others' result as it is."""
        memory, op = memory_named(signature.memory), signature.call.op
        request = Request(signature, in_place=True, is_neutral=True)
        with memory.running([request]):
            request.inputs = [
                memory.full(shape, dtype, _neutral(op, dtype)) for dtype, shape in signature.tensors
            ]
        return request

    def run(self, requests: list[Request], finish: Callable[[Iterable[Request]], None]) -> None:
        by_memory: dict[str, list[Request]] = {}
        for request in requests:
            signature = request.signature
            if signature.tensors:
                by_memory.setdefault(signature.memory, []).append(request)
            elif signature.call.kind == "add_process_set" and not signature.rejection:
                request.outputs = [self._split(signature.call.ranks)]
        for name, alike in by_memory.items():
            memory = memory_named(name)
            takes_turns = memory.is_streamed and not self._is_only_set
            turn = launch_order.turn(self._comm) if takes_turns else contextlib.nullcontext()
            with turn, memory.running(alike):
                self._run_in(memory, alike, finish)
            if memory.is_streamed:
                finish(alike)
        finish(request for request in requests if not request.signature.tensors)

    def abort(self, reason: str) -> None:
        for comm in filter(None, (self._comm, self._gpu_comm)):
            comm.abort(reason)

    def close(self) -> None:
        try:
            if self._gpu_comm:
                self._gpu_comm.close()
        finally:
            self._comm.close()

    def _split(self, ranks: Sequence[int]) -> Communicator | None:
        self._is_only_set = False
        color = 0 if self._members[self._comm.rank] in ranks else None
        return self._comm.split(color, name=f"horovod {spans(ranks)}")

    def _run_in(
        self, memory: Memory, requests: list[Request], finish: Callable[[Iterable[Request]], None]
    ) -> None:
        comm = self._comm
        if memory.is_streamed:
            self._gpu_comm = self._gpu_comm or comm.split(0, name=f"{comm.name} on GPUs")
            assert self._gpu_comm
            comm = self._gpu_comm
        self._exchange_rows([one for one in requests if one.signature.call.kind in UNEVEN])

        # All calls start before any is waited for, so that copies overlap with transfers.
        started = []
        remaining: collections.Counter[Request] = collections.Counter()
        for step, served in self._steps(comm, memory, requests):
            work = next(step)
            if memory.is_streamed:
                next(step, None)
            else:
                started.append((work, step, served))
                remaining.update(served)
        for work, step, served in started:
            work.wait()
            next(step, None)
            remaining.subtract(served)
            finish({request for request in served if not remaining[request]})

    def _exchange_rows(self, requests: list[Request]) -> None:
        """One call tells every rank how many rows it gets from each, for all the tensors."""
        if not requests:
            return
        size = self._comm.size
        columns = [
            request.splits or [len(tensor)] * size
            for request in requests
            for tensor in request.inputs
        ]
        rows = np.array(columns, np.int64).T.copy()
        self._comm.all_to_all(rows)
        bounds = np.zeros((len(columns), size + 1), np.int64)
        bounds[:, 1:] = rows.T.cumsum(axis=1)
        for request in requests:
            count = len(request.inputs)
            request.bounds, bounds = bounds[:count].copy(), bounds[count:]

    def _steps(
        self, comm: Communicator, memory: Memory, requests: list[Request]
    ) -> Iterator[tuple[_Step, list[Request]]]:
        def fused(call: Call, dtype: str, pieces: list[_Piece]) -> tuple[_Step, list[Request]]:
            if call.kind == "broadcast":
                step = _broadcast(comm, memory, self._members.index(call.ranks[0]), pieces)
            else:
                step = _allreduce(comm, memory, call, dtype, pieces)
            return step, [piece.request for piece in pieces]

        buckets: dict[tuple[Call, str], list[_Piece]] = {}
        filled: collections.Counter[tuple[Call, str]] = collections.Counter()
        for request in requests:
            call = request.signature.call
            for index, (dtype, shape) in enumerate(request.signature.tensors):
                tensor = request.inputs[index]
                if call.kind in UNEVEN:
                    shape = (int(request.bounds[index, -1]), *shape[1:])
                elif call.kind == "reducescatter":
                    ends = _shares(shape[0], comm.size)
                    shape = (ends[comm.rank + 1] - ends[comm.rank], *shape[1:])
                output = tensor if request.in_place else memory.empty(shape, dtype)
                request.outputs.append(output)
                piece = _Piece(request, tensor, output)
                if call.kind in UNEVEN:
                    yield _exchange(comm, piece, request.bounds[index].tolist()), [request]
                elif call.kind == "reducescatter":
                    yield _reducescatter(comm, memory, call, dtype, piece), [request]
                elif (nbytes := tensor.nbytes) >= memory.fused_below:
                    yield fused(call, dtype, [piece])
                else:
                    key = call, dtype
                    buckets.setdefault(key, []).append(piece)
                    filled[key] += nbytes
                    if filled[key] >= FUSION_BYTES:
                        del filled[key]
                        yield fused(call, dtype, buckets.pop(key))
        for (call, dtype), pieces in buckets.items():
            yield fused(call, dtype, pieces)


def _allreduce(
    comm: Communicator, memory: Memory, call: Call, dtype: str, pieces: list[_Piece]
) -> _Step:
    inputs = [piece.input for piece in pieces]
    outputs = [piece.output for piece in pieces]
    if call.op == ReduceOp.Adasum:
        inputs = [_scaled(memory, tensor, dtype, call.prescale) for tensor in inputs]
        work, results = adasum(comm, memory, inputs, dtype)
        yield work
        buffer = memory.fuse(list(results))
    elif len(pieces) == 1 and call.prescale == call.postscale == 1:
        yield comm.all_reduce(inputs[0], _OPS[call.op], outputs[0], async_op=True)
        return
    else:
        if call.prescale != 1:
            inputs = [
                tensor if request.is_neutral else _scaled(memory, tensor, dtype, call.prescale)
                for request, tensor, _ in pieces
            ]
        buffer = memory.fuse(inputs)
        yield comm.all_reduce(buffer, _OPS[call.op], async_op=True)
    memory.unfuse(_scaled(memory, buffer, dtype, call.postscale), outputs)


def _broadcast(comm: Communicator, memory: Memory, root: int, pieces: list[_Piece]) -> _Step:
    is_root = comm.rank == root
    if len(pieces) == 1:
        buffer = pieces[0].input if is_root else pieces[0].output
    else:
        buffer = memory.fuse([piece.input for piece in pieces])
    yield comm.broadcast(buffer, root, async_op=True)
    if is_root and all(piece.request.in_place for piece in pieces):
        return
    if is_root or len(pieces) > 1:
        memory.unfuse(buffer.reshape(-1), [piece.output for piece in pieces])


def _exchange(comm: Communicator, piece: _Piece, bounds: list[int]) -> _Step:
    request, tensor, output = piece
    blocks = _blocks(output, bounds)
    if request.signature.call.kind == "allgather":
        yield comm.all_gather(tensor, blocks, async_op=True)
    else:
        ends = [0, *itertools.accumulate(request.splits)]
        yield comm.all_to_all(_blocks(tensor, ends), blocks, async_op=True)


def _reducescatter(
    comm: Communicator, memory: Memory, call: Call, dtype: str, piece: _Piece
) -> _Step:
    tensor = _scaled(memory, piece.input, dtype, call.prescale)
    blocks = _blocks(tensor, _shares(len(tensor), comm.size))
    yield comm.reduce_scatter(blocks, piece.output, _OPS[call.op], async_op=True)
    if call.postscale != 1:
        piece.output[...] = _scaled(memory, piece.output, dtype, call.postscale)


def _shares(rows: int, size: int) -> list[int]:
    """Where each rank's rows begin, and the end. The first ranks get one more than the rest."""
    each, extra = divmod(rows, size)
    return [rank * each + min(rank, extra) for rank in range(size + 1)]


def _blocks(tensor: Any, bounds: list[int]) -> list[Any]:
    return [tensor[start:end] for start, end in itertools.pairwise(bounds)]


def _scaled(memory: Memory, tensor: Any, dtype: str, factor: float) -> Any:
    """Narrow floats are scaled as float32, and integers as float64 and then truncated."""
    if factor == 1:
        return tensor
    if dtype in _WIDE:
        return tensor * factor
    wide = memory.cast(tensor, "float32" if "float" in dtype else "float64")
    return memory.cast(wide * factor, dtype)


def _neutral(op: ReduceOp, dtype: str) -> float:
    if op not in (ReduceOp.Min, ReduceOp.Max):
        return int(op == ReduceOp.Product)
    if dtype == "bool":
        return op == ReduceOp.Min
    if "int" in dtype:
        return np.iinfo(dtype).max if op == ReduceOp.Min else np.iinfo(dtype).min
    return math.inf if op == ReduceOp.Min else -math.inf
