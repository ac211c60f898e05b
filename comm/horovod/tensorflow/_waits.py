"""Ops that wait without holding a thread of TensorFlow's pool."""

import atexit
import functools
import itertools
import queue
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

_numbers = itertools.count()


class Signal:
    """For a tf.function: one of TensorFlow's queues, which Python fills and the graph empties."""

    def __init__(self) -> None:
        # The graph finds the queue by name, since a loop's gradient can capture no new resource.
        self._name = f"horovod_{next(_numbers)}"
        with tf.init_scope(), tf.device("/CPU:0"):
            self._handle = self._find()
        self._due = _start_sender()

    def send(self) -> None:
        self._due.put(self._handle)

    def receive_after(self, tensor: Any) -> Any:
        with tf.control_dependencies([tensor]):
            return tf.raw_ops.QueueDequeueV2(handle=self._find(), component_types=[tf.bool])[0]

    def _find(self) -> Any:
        return tf.raw_ops.FIFOQueueV2(component_types=[tf.bool], shared_name=self._name)


def on_own_thread(wait: Callable[[Any], bool], tensor: Any) -> Any:
    """For a session, whose queues only the session can fill. A data set's op has its own thread."""
    from tensorflow.python.data.ops.map_op import _MapDataset  # `map` would use the pool.

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def waiting(value: Any) -> Any:
        return tf.numpy_function(wait, [value], tf.bool)

    source = tf.data.Dataset.from_tensors(tensor)
    return _MapDataset(source, waiting, use_inter_op_parallelism=False).get_single_element()


@functools.cache
def _start_sender() -> "queue.SimpleQueue[Any]":
    """Signals come from a thread of their own, so that no engine ever waits for TensorFlow."""
    due: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve() -> None:
        with tf.device("/CPU:0"):
            signal = tf.constant(True)
            while (handle := due.get()) is not None:
                tf.raw_ops.QueueEnqueueV2(handle=handle, components=[signal])

    thread = threading.Thread(target=serve, name="accl-horovod-tf", daemon=True)
    thread.start()
    atexit.register(thread.join, 5)  # A thread inside TensorFlow would crash the exit.
    atexit.register(due.put, None)
    return due
