"""Variables and objects from other ranks."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from accl.horovod import _objects
from accl.horovod._unsupported import no_global_variables
from accl.horovod.common.process_sets import ProcessSet, global_process_set
from accl.horovod.tensorflow._bridge import is_for_session, plain_python
from accl.horovod.tensorflow.mpi_ops import broadcast_, placed_on

__all__ = [
    "BroadcastGlobalVariablesHook",
    "allgather_object",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
]


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Assigns the root's values to TensorFlow's or Keras's variables, with or without `inplace`.

    For a session, it returns the op.
    """
    values = broadcast_(variables, root_rank, process_set=process_set)
    return tf.group(values) if is_for_session() else None


def broadcast_global_variables(root_rank: int) -> Any:
    """For a session: the op that broadcasts all of the graph's variables."""
    if not is_for_session():
        no_global_variables()
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    """Broadcasts all variables as soon as a MonitoredTrainingSession has its first values."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank, self.device = root_rank, device

    def begin(self) -> None:
        with placed_on(self.device):
            self._broadcast = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: object) -> None:
        session.run(self._broadcast)


@plain_python
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return _objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


@plain_python
def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    return _objects.allgather_object(obj, name, process_set)
