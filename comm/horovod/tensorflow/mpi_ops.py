"""The collectives, and their gradients.

A `grouped_` form takes a list of tensors, which are matched and run together. Horovod's
`device_dense` and `device_sparse` place the casts and the arithmetic; the data moves on the CPU.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from accl.errors import InvalidArgumentError
from accl.horovod import _gradients, _job
from accl.horovod._calls import broadcast_from, reduction
from accl.horovod._engine.request import UNEVEN, Call, ReduceOp
from accl.horovod.common import basics
from accl.horovod.common.basics import *
from accl.horovod.common.basics import Average, ProcessSet, global_process_set
from accl.horovod.common.process_sets import members_of
from accl.horovod.tensorflow._bridge import Result, Task, execute, is_for_session, plain_python
from accl.horovod.tensorflow.compression import Compression, Compressor

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]

_ALLGATHER = Call("allgather")


def _name(name: str | None, ignore_name_scope: bool) -> str:
    scope = "" if ignore_name_scope or tf.executing_eagerly() else tf.get_current_name_scope()
    return f"{scope}/{name}" if scope and name else name or ""


def _has_gradient(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def differentiable(
    task: Task, values: Sequence[Any], splits: Any = None, serial: Any = None
) -> Result:
    tensors = [tf.convert_to_tensor(value) for value in values]
    if not tensors:
        return Result([], None, None)
    if not any(map(_has_gradient, tensors)):
        return execute(task, tensors, splits, serial)
    results = []

    def forward(*inputs: Any) -> tuple[list[Any], Any]:
        result = execute(task, inputs, splits, serial)
        results.append(result)
        return result.outputs, plain_python(lambda *given: _backward(task, inputs, result, given))

    outputs = tf.custom_gradient(forward)(*tensors)
    return results[0]._replace(outputs=list(outputs))


def _backward(task: Task, inputs: Sequence[Any], result: Result, given: Sequence[Any]) -> list[Any]:
    name = task.names if isinstance(task.names, str) else task.names[0]
    # The gradients of loops and of nested functions get graphs of their own, which run in no fixed
    # order. There, a call goes by the number of the call whose gradient it is.
    is_in_order = tf.executing_eagerly() or not tf.is_symbolic_tensor(result.serial)
    is_in_order = is_in_order or result.serial.graph is tf.compat.v1.get_default_graph()
    serial = None if is_in_order else result.serial

    def run(call: Call, tensors: Sequence[Any], splits: Any = None) -> list[Any]:
        names = f"{name}/gradient" if name else "gradient"
        return differentiable(Task(call, task.process_set, names), tensors, splits, serial).outputs

    def cast_like(tensor: Any, like: Any) -> Any:
        return tf.cast(tensor, like.dtype)

    # An integer output, such as the indices of sparse rows, has no gradient on any rank.
    real = [place for place, one in enumerate(inputs) if _has_gradient(one)]
    gradients = [
        tf.zeros_like(result.outputs[place])
        if given[place] is None
        else tf.convert_to_tensor(given[place])
        for place in real
    ]
    bounds = [result.bounds[place] for place in real] if task.call.kind in UNEVEN else None
    own = [inputs[place] for place in real]
    found = _gradients.backward(task.call, task.process_set, own, bounds, gradients, run, cast_like)
    by_place = dict(zip(real, found, strict=True))
    return [
        tf.reshape(by_place[place], tf.shape(one)) if place in by_place else None
        for place, one in enumerate(inputs)
    ]


def compressed(task: Task, values: Sequence[Any], compression: type[Compressor]) -> list[Any]:
    pairs = [compression.compress(tf.convert_to_tensor(value)) for value in values]
    outputs = differentiable(task, [tensor for tensor, _ in pairs]).outputs
    return [compression.decompress(one, ctx) for one, (_, ctx) in zip(outputs, pairs, strict=True)]


def gather_rows(slices: Any, op: ReduceOp, name: str, process_set: ProcessSet) -> Any:
    """The sum of sparse tensors is all their rows together."""
    if op not in (ReduceOp.Sum, ReduceOp.Average):
        raise NotImplementedError(
            f"IndexedSlices can be summed or averaged. For {op.name}, make them dense first, "
            "as with sparse_as_dense=True"
        )
    task = Task(_ALLGATHER, process_set, name)
    values, indices = differentiable(task, [slices.values, slices.indices]).outputs
    if op == ReduceOp.Average:
        values = values / len(members_of(process_set))
    return tf.IndexedSlices(values, indices, slices.dense_shape)


@plain_python
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """The reduction of all ranks' tensors or IndexedSlices: by default, their average."""
    options = average, device_dense, device_sparse, compression, op
    factors = prescale_factor, postscale_factor
    return grouped_allreduce([tensor], *options, *factors, process_set, ignore_name_scope, name)[0]


@plain_python
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    call = reduction("allreduce", op, prescale_factor, postscale_factor, average)
    name = _name(name, ignore_name_scope)
    results = {}
    for place, tensor in enumerate(tensors):
        if isinstance(tensor, tf.IndexedSlices):
            if (call.prescale, call.postscale) != (1, 1):
                raise NotImplementedError("IndexedSlices take no factors: scale their values")
            with placed_on(device_sparse):
                results[place] = gather_rows(tensor, call.op, name, process_set)
    dense = [tensor for place, tensor in enumerate(tensors) if place not in results]
    with placed_on(device_dense):
        reduced = iter(compressed(Task(call, process_set, name), dense, compression))
    return [results[place] if place in results else next(reduced) for place in range(len(tensors))]


def placed_on(device: str) -> Any:
    return tf.device(device) if device else contextlib.nullcontext()


@plain_python
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """All ranks' tensors, joined along the first axis, in which they may differ."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


@plain_python
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    task = Task(_ALLGATHER, process_set, _name(name, ignore_name_scope))
    return differentiable(task, tensors).outputs


@plain_python
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The root's tensor. `root_rank` is a rank of the job, even in a process set."""
    task = Task(broadcast_from(root_rank), process_set, _name(name, ignore_name_scope))
    return differentiable(task, [tensor]).outputs[0]


@plain_python
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Assigns the root's values to the variables, and returns those values."""
    if not (variables := list(variables)):
        return []
    names = [f"{name or 'variables'}[{place}]" for place in range(len(variables))]
    tensors = [tf.convert_to_tensor(variable) for variable in variables]
    values = execute(Task(broadcast_from(root_rank), process_set, names), tensors).outputs
    assigned = [variable.assign(value) for variable, value in zip(variables, values, strict=True)]
    if not is_for_session():
        return values
    with tf.control_dependencies(assigned):  # A session runs only what is asked for.
        return [tf.identity(value) for value in values]


@plain_python
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to rank r, and then also returns the rows that came from each."""
    task = Task(Call("alltoall"), process_set, _name(name, ignore_name_scope))
    if splits is None:
        return differentiable(task, [tensor]).outputs[0]
    (output,), bounds, _ = differentiable(task, [tensor], tf.convert_to_tensor(splits))
    return output, tf.cast(bounds[0, 1:] - bounds[0, :-1], tf.int32)


@plain_python
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: type[Compressor] = Compression.none,
    op: ReduceOp = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """This rank's rows of the reduction. If they do not divide, the first ranks get one more."""
    call = reduction("reducescatter", op, prescale_factor, postscale_factor)
    task = Task(call, process_set, _name(name, ignore_name_scope))
    with placed_on(device_dense):
        return compressed(task, [tensor], compression)[0]


@plain_python
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: type[Compressor] = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    call = reduction("reducescatter", op, prescale_factor, postscale_factor)
    with placed_on(device_dense):
        return compressed(Task(call, process_set), tensors, compression)


@plain_python
def join() -> Any:
    """Takes part in the others' allreduces until all have joined. Returns the last rank to join."""
    return execute(Task(Call("join"), global_process_set), []).outputs[0]


@plain_python
def barrier(process_set: ProcessSet = global_process_set) -> Any:
    """Waits until every rank of the set has called it. For a session, it returns the op."""
    serial = execute(Task(Call("barrier"), process_set), []).serial
    return serial.op if is_for_session() else None


def rank_op(name: str | None = None) -> Any:
    return tf.constant(basics.rank(), name=name)


def local_rank_op(name: str | None = None) -> Any:
    return tf.constant(basics.local_rank(), name=name)


def local_size_op(name: str | None = None) -> Any:
    return tf.constant(basics.local_size(), name=name)


def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    return tf.constant(len(_members(process_set_id)), name=name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    return tf.constant(int(basics.rank() in _members(process_set_id)), name=name)


def _members(process_set_id: int) -> tuple[int, ...]:
    if (members := _job.current().members.get(process_set_id)) is None:
        raise InvalidArgumentError(f"there is no process set with the id {process_set_id}")
    return members
