"""Reduces a step's gradients in buckets, so that a graph sends some while it computes the rest."""

from typing import Any

import tensorflow as tf

from accl.horovod._engine.engine import EAGER_BYTES
from accl.horovod._groups import partition
from accl.horovod._reduction import Reduction, identity
from accl.horovod.tensorflow._bridge import Task, plain_python
from accl.horovod.tensorflow.mpi_ops import compressed, gather_rows, placed_on


@plain_python
def reduce(
    how: Reduction, gradients: list[Any], variables: list[Any], names: list[str]
) -> list[Any]:
    results = [
        one
        if isinstance(one, tf.IndexedSlices) and not how.sparse_as_dense
        else tf.convert_to_tensor(one)
        for one in gradients
    ]
    if tf.executing_eagerly():  # They are all there already.
        buckets = [list(range(len(results)))]
    elif how.groups:
        buckets = partition(how.groups, list(map(identity, variables)), identity)
    else:
        buckets = _by_size(results)
    # Buckets are submitted in this order, and the backward pass makes the last gradients first.
    for bucket in sorted(buckets, key=min, reverse=True):
        sparse = [place for place in bucket if isinstance(results[place], tf.IndexedSlices)]
        dense = [place for place in bucket if place not in sparse]
        task = Task(how.call, how.process_set, [names[place] for place in dense])
        with placed_on(how.device_dense):
            reduced = compressed(task, [results[place] for place in dense], how.compression)
        for place, tensor in zip(dense, reduced, strict=True):
            results[place] = tensor
        with placed_on(how.device_sparse):
            for place in sparse:
                rows = results[place]
                results[place] = gather_rows(rows, how.call.op, names[place], how.process_set)
    return results


@plain_python
def scale(gradient: Any, factor: float) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values * factor, gradient.indices, gradient.dense_shape)
    return gradient * factor


def _by_size(gradients: list[Any]) -> list[list[int]]:
    buckets: list[list[int]] = []
    room = 0
    for place, gradient in reversed(list(enumerate(gradients))):
        if room <= 0:
            buckets.append([])
            room = EAGER_BYTES
        buckets[-1].append(place)
        if not isinstance(gradient, tf.IndexedSlices):
            room -= (gradient.shape.num_elements() or 0) * gradient.dtype.size
    return buckets
