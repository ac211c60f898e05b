"""Makes an optimizer take the same step on all ranks."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from accl.errors import InvalidArgumentError
from accl.horovod._calls import gradient_reduction
from accl.horovod._engine.request import Call, ReduceOp
from accl.horovod._groups import Groups, read_groups
from accl.horovod.common.process_sets import ProcessSet, engine_of, global_process_set, members_of
from accl.horovod.torch._operation import Operation
from accl.horovod.torch._reducer import OutOfTurnError, Reducer
from accl.horovod.torch.compression import Compression, Compressor
from accl.horovod.torch.functions import keeping_containers

Closure = Callable[[], Any] | None


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: type[Compressor] = Compression.none,
    backward_passes_per_step: int = 1,
    op: ReduceOp = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """An optimizer of the same class, with the same groups and state, that reduces before it steps.

    Gradients are reduced during the backward pass that completes `backward_passes_per_step`. With
    `op=Adasum`, each rank steps by itself, and the changes to the parameters are combined.
    """
    if isinstance(optimizer, _Distributed):
        raise InvalidArgumentError("the optimizer is a DistributedOptimizer already")
    call = gradient_reduction(op, gradient_predivide_factor)
    groups = read_groups(groups, num_groups)
    names = _read_names(optimizer, named_parameters)
    mixin = _AdasumOptimizer if call.op == ReduceOp.Adasum else _ReducingOptimizer
    base: Any = type(optimizer)
    wrapper: Any = object.__new__(_subclass(mixin, base))
    vars(wrapper).update(vars(optimizer))
    vars(wrapper).pop("step", None)  # A scheduler's, which would call the plain optimizer.
    wrapper.op, wrapper.process_set = call.op, process_set
    wrapper._parameter_names, wrapper._compression = names, compression
    wrapper._reducer = Reducer(call, process_set, compression, 1, sparse_as_dense)
    wrapper.set_backward_passes_per_step(backward_passes_per_step)
    wrapper._communicates = len(members_of(process_set)) > 1 and process_set.included()
    if wrapper._communicates:
        # Two models may have the same names, and ranks may run their backward passes in any order.
        if (number := next(engine_of(process_set).optimizer_numbers)) > 1:
            wrapper._scope = f" (optimizer {number})"
        if mixin is _ReducingOptimizer:
            wrapper._reducer.watch(wrapper._named_parameters(), groups)
        _synchronize_for_scalers()
    return wrapper


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})


def _read_names(
    optimizer: torch.optim.Optimizer, named: Iterable[tuple[str, torch.Tensor]] | None
) -> dict[torch.Tensor, str]:
    if named is None:
        return {}
    pairs = list(named)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise InvalidArgumentError(
            "named_parameters must give (name, parameter) pairs, as model.named_parameters() does"
        )
    counts = collections.Counter(name for name, _ in pairs)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InvalidArgumentError(f"named_parameters repeats the names {repeated}")
    names = {parameter: name for name, parameter in pairs}
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    if unnamed := [list(one.shape) for one in parameters if one not in names]:
        raise InvalidArgumentError(
            f"named_parameters leaves out {len(unnamed)} of the optimizer's parameters, the first "
            f"of shape {unnamed[0]}"
        )
    return names


def _unprofiled(step: Callable[..., Any]) -> Callable[..., Any]:
    """Torch would wrap this `step` as it has the base class's, and run the step hooks twice."""
    step.hooked = True  # type: ignore[attr-defined]
    return step


class _Distributed:
    param_groups: list[dict[str, Any]]
    op: ReduceOp
    process_set: ProcessSet
    _parameter_names: dict[torch.Tensor, str]
    _compression: type[Compressor]
    _reducer: Reducer
    _communicates: bool
    _scope = ""  # It ends the name of each call.

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.passes

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        if passes < 1:
            raise InvalidArgumentError(f"backward_passes_per_step must be above 0, not {passes}")
        self._reducer.passes = passes

    def set_backward_passes_per_step(self, passes: int) -> None:
        self.backward_passes_per_step = passes

    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> None:
        self._reducer.drain()
        with keeping_containers(self):
            super().load_state_dict(*args, **kwargs)  # type: ignore[misc]

    def _named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        for number, group in enumerate(self.param_groups):
            for place, parameter in enumerate(group["params"]):
                name = self._parameter_names.get(parameter) or f"param_groups[{number}][{place}]"
                yield name + self._scope, parameter


class _ReducingOptimizer(_Distributed):
    _is_synchronized = False
    _is_skipping = False
    _was_for_scaler = False  # The last synchronize was not the program's own.

    def synchronize(self) -> None:
        """Waits until every gradient is reduced, so that it can be clipped or unscaled."""
        if self._communicates:
            self._reducer.watch(self._named_parameters())  # Some may have been added or unfrozen.
            self._reducer.synchronize()
        self._is_synchronized, self._was_for_scaler = True, False

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within it, `step` does not reduce again what `synchronize` has."""
        self._is_skipping = True
        try:
            yield
        finally:
            self._is_skipping = False

    @_unprofiled
    def step(self, closure: Closure = None, **kwargs: Any) -> Any:
        if self._is_skipping:
            if self._reducer.has_gradients:  # They are in mid-reduction.
                self.synchronize()
        elif closure:
            closure = self._synchronizing(closure)
        elif self._is_behind():
            self.synchronize()
        elif not self._was_for_scaler:
            # Scripts filter this warning by its first words.
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(), so the gradients are reduced twice",
                stacklevel=2,
            )
            self.synchronize()
        try:
            return super().step(*filter(None, [closure]), **kwargs)  # type: ignore[misc]
        finally:
            self._is_synchronized = False

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._reducer.has_gradients:
            raise OutOfTurnError(
                "optimizer.zero_grad() would clear gradients that are being reduced. After "
                "loss.backward(), call optimizer.step() or optimizer.synchronize() first"
            )
        self._is_synchronized = False
        super().zero_grad(*args, **kwargs)  # type: ignore[misc]

    def _is_behind(self) -> bool:
        return self._reducer.has_gradients or not self._is_synchronized

    def _synchronizing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The backward pass may have run already, or the closure may run it, and many times."""
        if self._reducer.has_gradients:
            self.synchronize()

        def evaluate() -> Any:
            loss = closure()
            if self._is_behind():
                self.synchronize()
            if self._communicates and isinstance(self, torch.optim.LBFGS):
                # Its search branches on the loss, and all ranks must go the same way.
                call, name = Call("allreduce", self.op), f"loss{self._scope}"
                (loss,) = Operation(call, [torch.as_tensor(loss)], name, self.process_set).wait()
            return loss

        return evaluate


@functools.cache
def _synchronize_for_scalers() -> None:
    """A GradScaler reads and divides gradients, which must not be in mid-reduction.

    It also skips a step that has overflowed, and then it must do so on all ranks.
    """
    scaler: Any = torch.amp.GradScaler
    unscale = scaler._unscale_grads_

    @functools.wraps(unscale)
    def synchronize_and_unscale(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(optimizer, _ReducingOptimizer) and optimizer._is_behind():
            optimizer.synchronize()
            optimizer._was_for_scaler = True
        overflows = unscale(self, optimizer, *args, **kwargs)
        if isinstance(optimizer, _AdasumOptimizer) and optimizer._communicates:
            # Its gradients stay local, so no reduction has spread the overflow.
            device = self._scale.device
            own = sum(
                (one.to(device) for one in overflows.values()), torch.zeros((), device=device)
            )
            call, name = Call("allreduce", ReduceOp.Max), f"overflow{optimizer._scope}"
            return {device: Operation(call, [own], name, optimizer.process_set).wait()[0]}
        return overflows

    scaler._unscale_grads_ = synchronize_and_unscale


class _AdasumOptimizer(_Distributed):
    def synchronize(self) -> None:
        """The gradients stay local, so there is nothing to wait for."""

    def skip_synchronize(self) -> None:
        raise OutOfTurnError("with Adasum every step() communicates, and that cannot be skipped")

    @_unprofiled
    def step(self, closure: Closure = None, **kwargs: Any) -> Any:
        named = self._named_parameters() if self._communicates else ()
        starts = [(name, one, one.detach().clone()) for name, one in named if one.requires_grad]
        loss = super().step(*filter(None, [closure]), **kwargs)  # type: ignore[misc]
        call = Call("allreduce", ReduceOp.Adasum)
        with torch.no_grad():
            pending = []
            for name, parameter, start in starts:
                change, context = self._compression.compress(parameter - start)
                operation = Operation(call, [change], name, self.process_set, in_place=True)
                pending.append((operation, context))
            for (_, parameter, start), (operation, context) in zip(starts, pending, strict=True):
                parameter.copy_(start + self._compression.decompress(operation.wait()[0], context))
        return loss
