"""Batch normalization with the statistics of all ranks' batches."""

from typing import Any

import keras
import tensorflow as tf

from accl.errors import InvalidArgumentError
from accl.horovod.common.basics import Sum, size
from accl.horovod.tensorflow._bridge import plain_python
from accl.horovod.tensorflow.mpi_ops import allreduce


@keras.saving.register_keras_serializable("horovod")
class SyncBatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """Takes the arguments of Keras's layer. The ranks' batches may differ in size."""

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused:
            raise InvalidArgumentError("SyncBatchNormalization has no fused form")
        super().__init__(**kwargs)
        self.supports_jit = False

    @plain_python
    def _moments(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        mean, variance = super()._moments(inputs, mask)
        if size() == 1:
            return mean, variance
        count = tf.size(inputs, tf.int64) // tf.size(mean, tf.int64)
        if mask is not None:
            kept = tf.broadcast_to(tf.expand_dims(mask, -1), tf.shape(inputs))
            count = tf.math.count_nonzero(kept, self._reduction_axes)
        # Sums, unlike means, let a joined rank add zeros. In float64 they lose nothing.
        first, second, count = (tf.cast(one, tf.float64) for one in (mean, variance, count))
        rows = tf.stack([first, second + first * first, tf.ones_like(first)])
        sums = tf.math.multiply_no_nan(rows, count)  # An empty batch has no mean.
        # Matched by order, since Keras numbers a layer's name by what else the process has built.
        first, second, total = tf.unstack(
            allreduce(sums, op=Sum, name="SyncBatchNormalization", ignore_name_scope=True), 3
        )
        total = tf.maximum(total, 1)
        first /= total
        second = tf.maximum(second / total - first * first, 0)
        return tf.cast(first, mean.dtype), tf.cast(second, variance.dtype)
