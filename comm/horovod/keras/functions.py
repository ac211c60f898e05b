"""Collectives on values, for use between steps. They go through NumPy, so any back end will do."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from accl.horovod import _calls
from accl.horovod._compression import Compressor
from accl.horovod._engine.request import Call, ReduceOp
from accl.horovod.common.process_sets import ProcessSet, global_process_set


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: ReduceOp | None = None,
    compression: type[Compressor] = Compressor,
) -> Any:
    call = _calls.reduction("allreduce", op, prescale_factor, postscale_factor, average)
    tensor, context = compression.compress(keras.ops.convert_to_tensor(value))
    return compression.decompress(_run(call, tensor, name), context)


def allgather(value: Any, name: str | None = None) -> Any:
    return _run(Call("allgather"), value, name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    return _run(_calls.broadcast_from(root_rank), value, name)


def reducescatter(value: Any, name: str | None = None, op: ReduceOp = ReduceOp.Average) -> Any:
    return _run(_calls.reduction("reducescatter", op), value, name)


def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Assigns the root's values to the variables."""
    call, variables = _calls.broadcast_from(root_rank), list(variables)
    pending = [
        _calls.start(call, [_to_numpy(variable)], f"variables[{place}]", process_set)
        for place, variable in enumerate(variables)
    ]
    for variable, one in zip(variables, pending, strict=True):
        variable.assign(one.wait()[0])


def _run(call: Call, value: Any, name: str | None) -> Any:
    return keras.ops.convert_to_tensor(_calls.start(call, [_to_numpy(value)], name).wait()[0])


def _to_numpy(value: Any) -> Any:
    return np.asarray(keras.ops.convert_to_numpy(keras.ops.convert_to_tensor(value)))
