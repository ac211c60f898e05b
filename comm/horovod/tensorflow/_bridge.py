"""Hands TensorFlow's tensors to the engine, and the results back, without a custom op.

In a graph a call is three ops: one submits it, one waits for it, and one fetches its results.
The wait holds none of TensorFlow's threads, so the rest of the graph runs meanwhile, and ranks may
have their calls in any order however few threads there are.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import tensorflow as tf

from accl.errors import InvalidArgumentError, UnsupportedError
from accl.horovod import _calls
from accl.horovod._engine.request import UNEVEN, Call
from accl.horovod.common.exceptions import HorovodInternalError
from accl.horovod.common.process_sets import ProcessSet, members_of
from accl.horovod.tensorflow._waits import Signal, on_own_thread

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Below this, a copy is quicker than DLPack.
_SHARED_FROM_BYTES = 64 << 10
_LAST_SUBMISSION = "accl_last_submission"  # A collection of each graph.


class Task(NamedTuple):
    """What one call submits."""

    call: Call
    process_set: ProcessSet
    # One name for all tensors, which are then one request, or a name and a request for each.
    names: str | Sequence[str] = ""


class Result(NamedTuple):
    outputs: list[Any]
    bounds: Any  # See Request.
    serial: Any


class RejectedError(tf.errors.InvalidArgumentError, InvalidArgumentError):  # type: ignore[misc]
    """Horovod raises TensorFlow's errors, and scripts catch those."""


class FailedError(tf.errors.FailedPreconditionError, HorovodInternalError):  # type: ignore[misc]
    pass


def plain_python(function: _Function) -> _Function:
    """Keeps AutoGraph from rewriting the function and all that it calls."""
    return cast(_Function, tf.autograph.experimental.do_not_convert(function))


def is_for_session() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def execute(task: Task, tensors: Sequence[Any], splits: Any = None, serial: Any = None) -> Result:
    """`serial`, which may be known only when the graph runs, is added to the name."""
    extras = {"splits": splits, "serial": serial}
    if not tf.executing_eagerly():
        return _add_to_graph(task, tensors, extras)
    try:
        *outputs, bounds, serial = _collect(_submit(task, tensors, **extras))
    except InvalidArgumentError as error:
        raise RejectedError(None, None, str(error)) from None
    except HorovodInternalError as error:
        failure = FailedError(None, None, str(error))
        failure.ranks = error.ranks
        raise failure from error.__cause__
    return Result([_to_tensor(output) for output in outputs], bounds, serial)


def _submit(
    task: Task,
    tensors: Sequence[Any],
    splits: Any = None,
    serial: Any = None,
    on_done: Callable[[], object] | None = None,
) -> list[_calls.Pending]:
    arrays = [np.asarray(tensor._numpy()) for tensor in tensors]  # `numpy` would copy.
    start = functools.partial(
        _calls.start, task.call, process_set=task.process_set, on_done=on_done
    )
    if not isinstance(task.names, str):
        return [start([array], name) for array, name in zip(arrays, task.names, strict=True)]
    name = task.names if serial is None else f"{task.names} #{int(serial)}"
    return [start(arrays, name, splits=None if splits is None else np.asarray(splits))]


def _collect(pending: list[_calls.Pending]) -> list[Any]:
    outputs = [output for one in pending for output in one.wait()]
    first = pending[0].request
    return [*outputs, np.int64(0) if first.bounds is None else first.bounds, np.int64(first.serial)]


def _to_tensor(array: Any) -> Any:
    if array.nbytes < _SHARED_FROM_BYTES or array.dtype.kind not in "fiu":
        return tf.convert_to_tensor(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def _add_to_graph(task: Task, tensors: Sequence[Any], extras: dict[str, Any]) -> Result:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise UnsupportedError(
            "XLA cannot compile a Horovod call. Pass jit_compile=False, or compile only the "
            "functions that make no such call, like the forward and backward pass"
        )
    graph = tf.compat.v1.get_default_graph()
    given = {key: value for key, value in extras.items() if value is not None}
    in_session = is_for_session()
    if in_session:
        task = _named_for_session(task)
    signal = None if in_session else Signal()
    tickets = itertools.count()
    in_flight: dict[int, list[_calls.Pending]] = {}

    def submit(*values: Any) -> int:
        ticket, count = next(tickets), len(tensors)
        finished = itertools.count(1)

        def on_done() -> None:
            if signal and next(finished) == (1 if isinstance(task.names, str) else count):
                signal.send()

        options = dict(zip(given, values[count:], strict=True))
        in_flight[ticket] = pending = _submit(task, values[:count], on_done=on_done, **options)
        for engine, request in pending:
            engine.hurry(request)
        return ticket

    def wait(ticket: Any) -> bool:
        with contextlib.suppress(HorovodInternalError):  # `fetch` raises it.
            _collect(in_flight[int(ticket)])
        return True

    def fetch(ticket: Any, _: Any) -> list[Any]:
        # It waits only if the signal was another run's, as in a loop with parallel iterations.
        return _collect(in_flight.pop(int(ticket)))

    def add_submission() -> Any:
        return tf.ensure_shape(tf.py_function(submit, [*tensors, *given.values()], tf.int64), [])

    with tf.device("/CPU:0"), tf.name_scope(f"horovod_{task.call.kind}"):
        if signal:
            ticket = _in_program_order(add_submission, across_graphs="serial" not in given)
            done = signal.receive_after(ticket)
        else:
            ticket = add_submission()
            done = on_own_thread(wait, ticket)
        types = [tensor.dtype for tensor in tensors] or [tf.int32] * (task.call.kind == "join")
        # Not stateful, or later submissions would wait for it. Yet it must run, to raise errors.
        *outputs, bounds, serial = tf.numpy_function(
            fetch, [ticket, done], [*types, tf.int64, tf.int64], stateful=False
        )
        if graph.building_function:
            graph.control_outputs.append(serial.op)
    _set_shapes(task, tensors, Result(outputs, bounds, serial))
    return Result(outputs, bounds, serial)


def _in_program_order(add_submission: Callable[[], Any], across_graphs: bool) -> Any:
    """Calls that no name tells apart are matched in the order of their submission.

    A collection keeps that order within a graph, and a variable between nested graphs.
    """
    graph = tf.compat.v1.get_default_graph()
    last = graph.get_collection_ref(_LAST_SUBMISSION)
    earlier = [tensor for tensor in last if tensor.graph is graph]
    with tf.control_dependencies(earlier + ([_order().read_value()] if across_graphs else [])):
        ticket = add_submission()
    last[:] = [ticket]
    if across_graphs:
        _order().assign(ticket, read_value=False)
    return ticket


def _named_for_session(task: Task) -> Task:
    """A session runs any part of its graph in any order, so each call needs a name of its own."""
    with tf.init_scope():
        graph = tf.compat.v1.get_default_graph()

    def unique(name: str) -> str:
        plain = f"set{task.process_set.process_set_id}/{name or task.call.kind}"
        with graph.name_scope(None):
            return str(graph.unique_name(plain))

    if task.call.kind in ("barrier", "join"):
        return task
    names = task.names
    return task._replace(names=unique(names) if isinstance(names, str) else [*map(unique, names)])


def _set_shapes(task: Task, tensors: Sequence[Any], result: Result) -> None:
    kind = task.call.kind
    result.serial.set_shape([])
    size = len(members_of(task.process_set))
    result.bounds.set_shape([len(tensors), size + 1] if kind in UNEVEN else [])
    if kind == "join":
        result.outputs[0].set_shape([])
    for tensor, output in zip(tensors, result.outputs, strict=False):
        if kind in ("allreduce", "broadcast"):
            output.set_shape(tensor.shape)
        elif tensor.shape.rank is not None:
            output.set_shape([None, *tensor.shape[1:]])


@functools.cache
def _order() -> Any:
    with tf.init_scope(), tf.device("/CPU:0"):
        return tf.Variable(0, trainable=False, dtype=tf.int64, name="horovod_order")
