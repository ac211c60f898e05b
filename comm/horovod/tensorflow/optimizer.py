"""Wraps an optimizer of Keras 3 or of TensorFlow 1."""

from typing import Any

import tensorflow as tf

from accl.errors import UnsupportedError
from accl.horovod._calls import gradient_reduction
from accl.horovod._engine.request import ReduceOp
from accl.horovod._groups import Groups, read_groups
from accl.horovod._reduction import Reduction, gradient_name
from accl.horovod.common.process_sets import ProcessSet, global_process_set
from accl.horovod.keras import optimizer as keras_optimizer
from accl.horovod.tensorflow import _buckets
from accl.horovod.tensorflow.compression import Compression, Compressor


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: ReduceOp = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """For an optimizer of Keras, this is accl.horovod.keras's function."""
    groups = read_groups(groups, num_groups)
    options: dict[str, Any] = {
        "process_set": process_set,
        "compression": compression,
        "sparse_as_dense": sparse_as_dense,
        "groups": groups,
        "scale_local_gradients": scale_local_gradients,
        "device_dense": device_dense,
        "device_sparse": device_sparse,
    }
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return keras_optimizer.DistributedOptimizer(
            optimizer,
            name,
            op=op,
            gradient_predivide_factor=gradient_predivide_factor,
            backward_passes_per_step=backward_passes_per_step,
            average_aggregated_gradients=average_aggregated_gradients,
            **options,
        )
    if backward_passes_per_step != 1 or op == ReduceOp.Adasum:
        raise UnsupportedError(
            "an optimizer of TensorFlow 1 takes neither backward_passes_per_step nor Adasum here. "
            "Use one of Keras for the first, and hvd.DistributedGradientTape for the second"
        )
    reduction = Reduction(gradient_reduction(op, gradient_predivide_factor), **options)
    return _SessionOptimizer(optimizer, reduction, use_locking, name or optimizer.get_name())


class _SessionOptimizer(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    """Reduces what `compute_gradients` returns, and leaves the rest to the wrapped optimizer."""

    def __init__(self, optimizer: Any, reduction: Reduction, use_locking: bool, name: str) -> None:
        super().__init__(use_locking, name)
        self._optimizer = optimizer
        self.register_local_var = reduction.keep_local
        self._reduce = reduction.apply
        for method in ("apply_gradients", "get_slot", "get_slot_names", "variables"):
            setattr(self, method, getattr(optimizer, method))

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
        gradients, variables = zip(*self._optimizer.compute_gradients(*args, **kwargs), strict=True)
        names = [gradient_name(place, variable) for place, variable in enumerate(variables)]
        reduced = self._reduce(gradients, variables, names, _buckets.reduce, _buckets.scale)
        return list(zip(reduced, variables, strict=True))
