"""Checks a call's arguments and submits it, for any framework."""

import math
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from accl._ranks import name_ranks
from accl.errors import InvalidArgumentError
from accl.horovod._engine.engine import Engine
from accl.horovod._engine.memory import NUMPY, Memory
from accl.horovod._engine.request import UNEVEN, Call, Kind, ReduceOp, Request, Signature, describe
from accl.horovod.common.process_sets import ProcessSet, engine_of, global_process_set

_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_FLOATS = {"bfloat16", "float16", "float32", "float64"}
_COMPLEX = {"complex64", "complex128"}
_TYPES = {"bool"} | _INTEGERS | _FLOATS | _COMPLEX
_REDUCIBLE = {
    ReduceOp.Average: _TYPES - {"bool"},
    ReduceOp.Sum: _TYPES,
    ReduceOp.Adasum: _FLOATS,
    ReduceOp.Min: _TYPES - _COMPLEX,
    ReduceOp.Max: _TYPES - _COMPLEX,
    ReduceOp.Product: _TYPES,
}


class Pending(NamedTuple):
    engine: Engine
    request: Request

    def wait(self) -> list[Any]:
        self.engine.wait(self.request)
        return self.request.outputs


def reduction(
    kind: Kind, op: Any, prescale: float = 1.0, postscale: float = 1.0, average: bool | None = None
) -> Call:
    """`average` is the argument that Horovod had before `op`."""
    if average is not None:
        if op is not None:
            raise InvalidArgumentError("pass `op` or `average`, not both")
        warnings.warn("`average` is deprecated: pass `op`", DeprecationWarning, stacklevel=3)
        op = ReduceOp.Average if average else ReduceOp.Sum
    try:
        op = ReduceOp.Average if op is None else ReduceOp(op)
    except ValueError:
        names = ", ".join(f"hvd.{one.name}" for one in ReduceOp)
        raise InvalidArgumentError(f"op must be one of {names}, not {op!r}") from None
    return Call(kind, op, float(prescale), float(postscale))


def gradient_reduction(op: Any, predivide: float) -> Call:
    """An optimizer's call. Its factor is split around the sum, to keep narrow floats in range."""
    if predivide != 1 and op != ReduceOp.Average:
        raise InvalidArgumentError("gradient_predivide_factor needs op=hvd.Average")
    if not 0 < predivide < float("inf"):
        raise InvalidArgumentError(
            f"gradient_predivide_factor must be finite and above 0, not {predivide}"
        )
    return reduction("allreduce", op, 1 / predivide, predivide)


def broadcast_from(root_rank: int) -> Call:
    return Call("broadcast", ranks=(operator.index(root_rank),))


def start(
    call: Call,
    tensors: Sequence[Any] = (),
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    memory: Memory = NUMPY,
    in_place: bool = False,
    splits: Any = None,
    unique: bool = False,
    event: Any = None,
    on_done: Callable[[], object] | None = None,
) -> Pending:
    engine = engine_of(process_set)
    name = str(name or "")
    try:
        types = tuple([memory.describe(tensor) for tensor in tensors])
        _check(call, types, engine.members)
        if call.kind == "alltoall":
            splits = _read_splits(splits, len(tensors[0]), len(engine.members))
    except InvalidArgumentError as error:
        raise reject(call, name, process_set, str(error)) from None
    if call.kind in UNEVEN:
        tensors = [tensor if tensor.ndim else tensor.reshape(1) for tensor in tensors]
        types = tuple([(dtype, (-1, *shape[1:])) for dtype, shape in types])
    request = Request(
        Signature(call, memory.name, types),
        name,
        tensors,
        in_place,
        nbytes=sum([tensor.nbytes for tensor in tensors]),
        splits=splits or (),
        event=event,
        on_done=on_done,
    )
    engine.submit(request, unique=unique)
    return Pending(engine, request)


def reject(
    call: Call, name: str | None, process_set: ProcessSet, reason: str
) -> InvalidArgumentError:
    """Fills the call's place, or the others' call would be paired with this rank's next."""
    name = str(name or "")
    engine_of(process_set).submit(Request(Signature(Call(call.kind), rejection=reason), name))
    return InvalidArgumentError(f"{describe(call.kind, name)}: {reason}")


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every rank of the set has called it."""
    start(Call("barrier"), process_set=process_set).wait()


def _check(
    call: Call, types: Sequence[tuple[str, tuple[int, ...]]], members: Sequence[int]
) -> None:
    kind = call.kind
    if kind == "broadcast" and call.ranks[0] not in members:
        raise InvalidArgumentError(f"root_rank {call.ranks[0]} is not among {name_ranks(members)}")
    if kind == "reducescatter" and call.op == ReduceOp.Adasum:
        raise InvalidArgumentError("Adasum is for allreduce only")
    if not math.isfinite(call.prescale + call.postscale):
        raise InvalidArgumentError("prescale_factor and postscale_factor must be finite")
    for dtype, shape in types:
        if dtype not in _TYPES:
            raise InvalidArgumentError(f"tensors of type {dtype} are not supported")
        if dtype not in _REDUCIBLE[call.op]:
            raise InvalidArgumentError(f"{call.op.name} has no meaning for {dtype}")
        if not shape and kind in ("alltoall", "reducescatter"):
            raise InvalidArgumentError("a scalar has no first axis to split")


def _read_splits(splits: Any, rows: int, size: int) -> list[int]:
    if splits is None:
        if rows % size:
            raise InvalidArgumentError(f"{rows} rows do not divide among {size} ranks: pass splits")
        return [rows // size] * size
    listed = splits.tolist() if hasattr(splits, "tolist") else splits
    try:
        lengths = [operator.index(length) for length in listed]
    except TypeError:
        raise InvalidArgumentError(f"splits must be a list of integers, not {listed}") from None
    if len(lengths) != size or min(lengths) < 0 or sum(lengths) != rows:
        raise InvalidArgumentError(
            f"the splits {lengths} do not share {rows} rows among {size} ranks"
        )
    return lengths
