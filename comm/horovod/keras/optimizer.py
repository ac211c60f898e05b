"""Makes a Keras optimizer take the same step on all ranks."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from accl.errors import InvalidArgumentError, UnsupportedError
from accl.horovod._calls import gradient_reduction
from accl.horovod._compression import Compressor
from accl.horovod._engine.request import Call, ReduceOp
from accl.horovod._groups import Groups, read_groups
from accl.horovod._reduction import Reduction, gradient_name, local_variables
from accl.horovod.common.process_sets import ProcessSet, global_process_set
from accl.horovod.keras import _backends

_LossScaleOptimizer = keras.optimizers.LossScaleOptimizer
# A saved optimizer must load without Horovod, and its name is the only field that Keras leaves
# free. So that is where the options that decide the step go: version 1, the op, the factor of
# accumulated gradients, and any gradient_predivide_factor.
_SAVED_NAME = re.compile(r"(.*)_hvd1_(Average|Sum)_x(\d+)(?:_p(\d+(?:\.\d+)?(?:e-?\d+)?))?")


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = Compressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: ReduceOp = ReduceOp.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """A copy of the optimizer, with its state, that reduces gradients before it applies them."""
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        kind = type(optimizer)
        raise UnsupportedError(
            f"expected an optimizer of Keras 3, not a {kind.__module__}.{kind.__name__}. With "
            "another, apply the gradients of a hvd.DistributedGradientTape"
        )
    if op not in (ReduceOp.Average, ReduceOp.Sum):
        raise InvalidArgumentError("a Keras optimizer takes op=hvd.Average or op=hvd.Sum")
    if backward_passes_per_step < 1:
        raise InvalidArgumentError(
            f"backward_passes_per_step must be above 0, not {backward_passes_per_step}"
        )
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
    copy = _copy(optimizer, name, backward_passes_per_step)
    factor = backward_passes_per_step  # Keras averages what it has accumulated.
    if factor == 1:  # The copy accumulates if the original did.
        _, _, factor = _read_name(innermost(optimizer).get_config().get("name", ""))
    _distribute(copy, reduction, 1 if average_aggregated_gradients else factor)
    return copy


def PartialDistributedOptimizer(
    optimizer: Any, *args: Any, local_layers: Any = None, **options: Any
) -> Any:
    """As DistributedOptimizer, but the gradients of `local_layers` are left unreduced."""
    distributed = DistributedOptimizer(optimizer, *args, **options)
    for variable in local_variables(local_layers):
        innermost(distributed).register_local_var(variable)
    return distributed


def load_model(
    filepath: Any,
    custom_optimizers: Sequence[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: type[Compressor] = Compressor,
    legacy_opts: bool = False,
) -> Any:
    """Loads a saved model, whose optimizer keeps its state and becomes a distributed one."""
    if legacy_opts:
        raise UnsupportedError("Keras 3 has no legacy optimizers: leave legacy_opts out")
    known = {kind.__name__: kind for kind in custom_optimizers or ()} | (custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=known)
    if (optimizer := getattr(model, "optimizer", None)) is not None:
        inner = innermost(optimizer)
        inner.name, call, factor = _read_name(inner.name)
        _distribute(optimizer, Reduction(call, compression=compression), factor)
        if keras.backend.backend() == "tensorflow":
            model.jit_compile = False
    return model


def innermost(optimizer: Any) -> Any:
    return optimizer.inner_optimizer if isinstance(optimizer, _LossScaleOptimizer) else optimizer


def _read_name(saved: str) -> tuple[str, Call, int]:
    """The optimizer's own name, its call, and the factor of its accumulated gradients."""
    if match := _SAVED_NAME.fullmatch(saved):
        return match[1], gradient_reduction(ReduceOp[match[2]], float(match[4] or 1)), int(match[3])
    return saved, Call("allreduce", ReduceOp.Average), 1


def _copy(optimizer: Any, name: str | None, passes: int) -> Any:
    inner = innermost(optimizer)
    config = inner.get_config()
    if name := name or _read_name(config.get("name", ""))[0]:
        config["name"] = name
    if passes > 1:
        if config.get("gradient_accumulation_steps", "absent") not in (None, passes):
            raise InvalidArgumentError(
                f"backward_passes_per_step={passes} needs an optimizer that has the option "
                "gradient_accumulation_steps, and that leaves it unset"
            )
        config["gradient_accumulation_steps"] = passes
    plain: Any = type(inner).__bases__[1] if isinstance(inner, _Distributed) else type(inner)
    copy = plain.from_config(config)
    for option, value in vars(inner).items():  # These are in no config.
        if option.startswith("_exclude_from_weight_decay"):
            setattr(copy, option, value)
    if inner is not optimizer:
        scaling = optimizer.initial_scale, optimizer.dynamic_growth_steps, optimizer.name
        copy = _LossScaleOptimizer(copy, *scaling)
    if optimizer.built:
        copy.build(optimizer._trainable_variables)
        for ours, theirs in zip(state_of(copy), state_of(optimizer), strict=True):
            ours.assign(theirs)
        added = innermost(copy).gradient_accumulation_steps != inner.gradient_accumulation_steps
        if added:  # It now counts passes, where it counted steps.
            innermost(copy)._iterations.assign(inner.iterations * passes)
    return copy


def state_of(optimizer: Any) -> list[Any]:
    """Its variables, but for the gradients that this rank has accumulated."""
    own = {id(one) for one in getattr(innermost(optimizer), "_accumulated_gradients", ())}
    return [variable for variable in optimizer.variables if id(variable) not in own]


def _distribute(optimizer: Any, reduction: Reduction, factor: int) -> None:
    inner = innermost(optimizer)
    inner.__class__ = _subclass(inner.__class__)
    inner._horovod = _State(reduction, factor)


@functools.cache
def _subclass(base: type) -> type:
    """Named like its base, so that a saved model holds the plain optimizer, and loads anywhere."""
    return type(base.__name__, (_Distributed, base), {"__module__": base.__module__})


@dataclasses.dataclass
class _State:
    """Not in lists or dictionaries on the optimizer, which Keras would track and save."""

    reduction: Reduction
    factor: int  # Of the accumulated gradients.
    is_reduced: bool = False
    variables: Sequence[Any] = ()


class _Distributed:
    """Keras's own accumulation serves `backward_passes_per_step`. It clips the sum before an
    update and at no other time, so that is where accumulated gradients are reduced."""

    name: str
    _horovod: _State

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Only `from_config` comes here."""
        super().__init__(*args, **kwargs)
        self.name, call, factor = _read_name(self.name)
        self._horovod = _State(Reduction(call), factor)

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()  # type: ignore[misc]
        call, factor = self._horovod.reduction.call, self._horovod.factor
        # TensorFlow allows no "+" in a name.
        predivide = f"_p{call.postscale!r}".replace("+", "") if call.postscale != 1 else ""
        if (call.op, factor, predivide) != (ReduceOp.Average, 1, ""):
            config["name"] = f"{self.name}_hvd1_{call.op.name}_x{factor}{predivide}"
        return config

    def register_local_var(self, variable: Any) -> None:
        """Its gradient is left unreduced."""
        self._horovod.reduction.keep_local(variable)

    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> Any:
        variables = None if trainable_variables is None else list(trainable_variables)
        with self._reduced(grads, variables or self._trainable_variables) as gradients:
            return super().apply(gradients, variables)  # type: ignore[misc]

    def stateless_apply(self: Any, optimizer_variables: Any, grads: Any, values: Any) -> Any:
        with self._reduced(grads, self._trainable_variables) as gradients:
            return super().stateless_apply(optimizer_variables, gradients, values)  # type: ignore[misc]

    def _backend_apply_gradients(self, grads: Any, trainable_variables: Any) -> Any:
        self._horovod.variables = trainable_variables
        return super()._backend_apply_gradients(grads, trainable_variables)  # type: ignore[misc]

    def _clip_gradients(self: Any, grads: Any) -> Any:
        state = self._horovod
        if self.gradient_accumulation_steps:
            grads = _reduce(state.reduction, grads, state.variables)
            if state.factor != 1:
                grads = [_backends.scale(gradient, state.factor) for gradient in grads]
        return super()._clip_gradients(grads)  # type: ignore[misc]

    @contextlib.contextmanager
    def _reduced(self: Any, gradients: Any, variables: Any) -> Iterator[Any]:
        """`stateless_apply` may call `apply`, which must not reduce again."""
        state = self._horovod
        is_sound = len(gradients) == len(variables)  # Or Keras will say what is wrong.
        if state.is_reduced or self.gradient_accumulation_steps or not is_sound:
            yield gradients
            return
        state.is_reduced = True
        try:
            yield _reduce(state.reduction, gradients, variables)
        finally:
            state.is_reduced = False


def _reduce(reduction: Reduction, gradients: Any, variables: Any) -> list[Any]:
    names = [gradient_name(place, variable) for place, variable in enumerate(variables)]
    return reduction.apply(gradients, variables, names, _backends.reduce, _backends.scale)


def _agreeing(check_finite: Any) -> Any:
    """`compile` puts a LossScaleOptimizer around ours, which skips a step that has overflowed.

    Every rank must skip it then, or the others would reduce with this one's next step.
    """

    @functools.wraps(check_finite)
    def check_on_all_ranks(self: Any, grads: Any) -> Any:
        is_finite = check_finite(self, grads)
        if not isinstance(self.inner_optimizer, _Distributed):
            return is_finite
        ranks = self.inner_optimizer._horovod.reduction.process_set
        how = Reduction(Call("allreduce"), ranks)
        overflows = [1 - keras.ops.cast(is_finite, "float32")]
        (count,) = how.apply(overflows, [None], ["overflow"], _backends.reduce, _backends.scale)
        return keras.ops.equal(count, 0)

    return check_on_all_ranks


def _without_xla(resolve: Any) -> Any:
    """With a GPU, Keras on TensorFlow chooses XLA by default, which cannot compile our calls."""

    @functools.wraps(resolve)
    def resolve_for_horovod(model: Any) -> bool:
        return not isinstance(innermost(model.optimizer), _Distributed) and bool(resolve(model))

    return resolve_for_horovod


_LossScaleOptimizer.check_finite = _agreeing(_LossScaleOptimizer.check_finite)
if keras.backend.backend() == "tensorflow":
    keras.Model._resolve_auto_jit_compile = _without_xla(keras.Model._resolve_auto_jit_compile)
