"""The collectives' gradients, for any framework.

They are Horovod's, on which scripts' learning rates rest: allgather and broadcast average the
ranks' gradients, and reducescatter's are the true ones times the number of ranks.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from accl.horovod._engine.request import Call, ReduceOp
from accl.horovod.common.process_sets import ProcessSet, engine_of

_SUM, _AVERAGE = Call("allreduce"), Call("allreduce", ReduceOp.Average)


class Run(Protocol):
    def __call__(self, call: Call, tensors: Sequence[Any], splits: Any = None) -> list[Any]: ...


def needs_inputs(call: Call) -> bool:
    return call.op in (ReduceOp.Min, ReduceOp.Max, ReduceOp.Product)


def backward(
    call: Call,
    process_set: ProcessSet,
    inputs: Sequence[Any],
    bounds: Any,
    gradients: Sequence[Any],
    run: Run,
    cast_like: Callable[[Any, Any], Any],
) -> list[Any]:
    """The inputs' gradients, from the outputs'. `run` makes a call in the same process set."""
    engine = engine_of(process_set)
    rank, size = engine.rank, len(engine.members)
    if call.kind == "allgather":
        wholes = enumerate(run(_AVERAGE, gradients))
        return [whole[bounds[index][rank] : bounds[index][rank + 1]] for index, whole in wholes]
    if call.kind == "alltoall":
        return run(call, gradients, bounds[0][1:] - bounds[0][:-1])
    if call.kind == "broadcast":
        is_root = engine.members[rank] == call.ranks[0]
        return [whole if is_root else whole * 0 for whole in run(_AVERAGE, gradients)]
    factor = call.prescale * call.postscale
    if call.kind == "reducescatter":
        factor *= 1 if call.op == ReduceOp.Average else size
        totals = run(Call("allgather"), gradients)
    elif needs_inputs(call):
        totals = run(_SUM, gradients)
    else:
        return run(call, gradients)
    if needs_inputs(call):
        shares = _shares(call.op, [one * call.prescale for one in inputs], run, cast_like)
        totals = [whole * share for whole, share in zip(totals, shares, strict=True)]
    return [whole * factor for whole in totals]


def _shares(
    op: ReduceOp, inputs: Sequence[Any], run: Run, cast_like: Callable[[Any, Any], Any]
) -> list[Any]:
    """The derivatives of a minimum, maximum or product by this rank's inputs."""
    reduce = Call("allreduce", op)
    if op != ReduceOp.Product:
        pairs = zip(inputs, run(reduce, inputs), strict=True)
        wins = [cast_like(one == best, one) for one, best in pairs]
        return [won / ties for won, ties in zip(wins, run(_SUM, wins), strict=True)]
    # The product of the others' inputs, which division cannot give where this rank's is 0.
    zeros = [cast_like(one == 0, one) for one in inputs]
    others = [one + zero for one, zero in zip(inputs, zeros, strict=True)]
    parts = zip(others, zeros, run(reduce, others), run(_SUM, zeros), strict=True)
    return [product / one * cast_like(count == zero, one) for one, zero, product, count in parts]
