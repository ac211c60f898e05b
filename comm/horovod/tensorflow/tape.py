"""A gradient tape whose gradients are those of all ranks."""

from typing import Any

import tensorflow as tf

from accl.errors import InvalidArgumentError
from accl.horovod._calls import gradient_reduction
from accl.horovod._engine.request import ReduceOp
from accl.horovod._groups import Groups, read_groups
from accl.horovod._reduction import Reduction, gradient_name, identity, local_variables
from accl.horovod.common.process_sets import ProcessSet, global_process_set
from accl.horovod.tensorflow import _buckets
from accl.horovod.tensorflow._bridge import plain_python
from accl.horovod.tensorflow.compression import Compression, Compressor


class _DistributedTape(tf.GradientTape):  # type: ignore[misc]
    """It shares the wrapped tape's state, so it may be made before, during or after recording."""

    __slots__ = ("_reduction",)

    def __init__(self, tape: Any, reduction: Reduction) -> None:
        self.__dict__ = tape.__dict__  # type: ignore[misc]
        self._reduction = reduction

    def register_local_source(self, source: Any) -> None:
        """Its gradient is left unreduced."""
        self._reduction.keep_local(source)

    @plain_python
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        **options: Any,
    ) -> Any:
        gradients = super().gradient(target, sources, output_gradients, **options)
        variables = tf.nest.flatten(sources)
        names = [
            f"gradient {place}" if use_generic_names else gradient_name(place, variable)
            for place, variable in enumerate(variables)
        ]
        flat = tf.nest.flatten(gradients)
        reduced = self._reduction.apply(flat, variables, names, _buckets.reduce, _buckets.scale)
        return tf.nest.pack_sequence_as(gradients, reduced)

    @plain_python
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[Any], list[Any]]:
        """Two lists of (source, gradient)."""
        gradients = self.gradient(target, sources, output_gradients, use_generic_names)
        local: list[Any] = []
        shared: list[Any] = []
        for pair in zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=True):
            (local if identity(pair[0]) in self._reduction.local else shared).append(pair)
        return local, shared


@plain_python
def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compression.none,
    sparse_as_dense: bool = False,
    op: ReduceOp = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wraps a tape, so that `gradient` reduces what it returns."""
    if not isinstance(gradtape, tf.GradientTape):
        raise InvalidArgumentError(f"expected a tf.GradientTape, not a {type(gradtape).__name__}")
    reduction = Reduction(
        gradient_reduction(op, gradient_predivide_factor),
        process_set,
        compression,
        sparse_as_dense,
        read_groups(groups, num_groups),
        scale_local_gradients,
        device_dense,
        device_sparse,
    )
    return _DistributedTape(gradtape, reduction)


@plain_python
def PartialDistributedGradientTape(
    gradtape: Any, *args: Any, local_layers: Any = None, **options: Any
) -> Any:
    """As DistributedGradientTape, but the gradients of `local_layers` are left unreduced."""
    tape = DistributedGradientTape(gradtape, *args, **options)
    for variable in local_variables(local_layers):
        tape.register_local_source(variable)
    return tape
