"""Reduces each gradient as soon as the backward pass has made it."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

from accl.errors import InvalidArgumentError
from accl.horovod._engine.request import Call, ReduceOp
from accl.horovod._groups import Groups, partition
from accl.horovod.common.process_sets import ProcessSet
from accl.horovod.torch._aliasing import is_shared, overlapping
from accl.horovod.torch._operation import Operation
from accl.horovod.torch.compression import Compressor
from accl.horovod.torch.mpi_ops import sparse_allreduce_async

Hook = Callable[[torch.Tensor], None]

_OWN_VERSION = "_accl_has_own_version"
_reducers: "weakref.WeakSet[Reducer]" = weakref.WeakSet()


class OutOfTurnError(InvalidArgumentError, AssertionError):
    """Horovod raises AssertionError for these."""


@dataclass(eq=False, slots=True)
class _Slot:
    parameter: Any
    name: str
    group: list["_Slot"]
    passes: int = 0
    was_sparse: bool = False
    had_none: bool = False  # The parameter had no gradient before this backward pass.
    # While its reduction is pending: the gradient, that tensor's version, and what finishes it.
    gradient: Any = None
    version: int = 0
    finish: Callable[[], None] | None = None


class Reducer:
    def __init__(
        self,
        call: Call,
        process_set: ProcessSet,
        compression: type[Compressor],
        passes: int,
        sparse_as_dense: bool,
    ) -> None:
        self.passes = passes
        self.has_gradients = False  # A backward pass has run since the last synchronize.
        self._call = call
        self._process_set = process_set
        self._compression = compression
        self._sparse_as_dense = sparse_as_dense
        self._slots: dict[int, _Slot] = {}
        self._hooks: list[Any] = []
        # An optimizer that the program has dropped must not go on reducing.
        weakref.finalize(self, _remove, self._hooks)
        _reducers.add(self)

    def watch(self, named: Iterable[tuple[str, torch.Tensor]], groups: Groups = None) -> None:
        """Adds those that are new and need gradients."""
        new = [
            _Slot(parameter, name, [])
            for name, parameter in named
            if id(parameter) not in self._slots and parameter.requires_grad
        ]
        if isinstance(groups, int):
            new.sort(key=lambda slot: slot.name)  # Ranks may list them in different orders.
        for places in partition(groups or [], [id(slot.parameter) for slot in new], id):
            group = [new[place] for place in places]
            for slot in group:
                slot.group = group
        for slot in new:
            self._slots[id(slot.parameter)] = slot
            before, after = _hooks(weakref.ref(self), id(slot.parameter))
            self._hooks.append(slot.parameter.register_hook(before))
            self._hooks.append(slot.parameter.register_post_accumulate_grad_hook(after))

    def before_gradient(self, key: int) -> None:
        slot = self._slots[key]
        slot.had_none = slot.parameter.grad is None

    def on_gradient(self, parameter: torch.Tensor) -> None:
        slot = self._slots[id(parameter)]
        if slot.finish or slot.passes >= self.passes:
            raise OutOfTurnError(
                f"{slot.name!r} got more than backward_passes_per_step={self.passes} gradients "
                "before optimizer.step(). Raise that number to accumulate them"
            )
        if len(_reducers) > 1:
            self._check_reduced_once(slot)
        # Torch keeps a view as a first gradient, even of memory that is another parameter's
        # gradient, the argument of backward(), or yet to be read by the rest of this pass.
        gradient = parameter.grad
        is_new = slot.had_none and not hasattr(gradient, _OWN_VERSION)
        if is_new and gradient is not None and not gradient.is_sparse and is_shared(gradient):
            parameter.grad = gradient.clone()
        self.has_gradients = True
        slot.passes += 1
        if all(member.passes >= self.passes for member in slot.group):
            for member in slot.group:
                self._start(member)

    def synchronize(self) -> None:
        """Also reduces what this rank's backward pass left out, since another's may not have."""
        self._separate_unseen_gradients()
        for slot in self._slots.values():
            if not slot.finish and (slot.passes or slot.parameter.requires_grad):
                self._start(slot)
        if changed := self.drain():
            raise OutOfTurnError(
                f"the gradient of {changed[0]!r} was changed while it was being reduced. Call "
                "optimizer.synchronize() before you clip gradients, and then step within "
                "`with optimizer.skip_synchronize():`"
            )

    def drain(self) -> list[str]:
        """Finishes what has started. Returns the names of gradients that were changed meanwhile."""
        self.has_gradients = False
        changed, finishers = [], []
        for slot in self._slots.values():
            if slot.finish:
                finishers.append(slot.finish)
                gradient = slot.gradient
                if slot.parameter.grad is not gradient or gradient._version != slot.version:
                    changed.append(slot.name)
            slot.passes, slot.gradient, slot.finish = 0, None, None
        with torch.no_grad():
            for finish in finishers:
                finish()
        return changed

    def _check_reduced_once(self, slot: _Slot) -> None:
        """Both would reduce in place. That is harmless only where the second changes nothing."""
        for other in _reducers:
            theirs = other._slots.get(id(slot.parameter))
            if other is self or not theirs or not theirs.passes:
                continue
            if ops := {self._call.op, other._call.op} & {ReduceOp.Sum, ReduceOp.Product}:
                raise InvalidArgumentError(
                    f"{theirs.name!r} belongs to two DistributedOptimizers, and with "
                    f"op={min(ops).name} its gradient would count twice. Wrap only one of them"
                )

    def _separate_unseen_gradients(self) -> None:
        """Those that passed no hook: the program assigned them, or has unfrozen their parameters.

        It may keep them side by side in a buffer of its own, so only those that overlap are moved.
        """
        unseen = {
            key
            for key, slot in self._slots.items()
            if not slot.passes and slot.parameter.grad is not None
        }
        if not unseen:
            return
        watched = {key: slot.parameter for one in _reducers for key, slot in one._slots.items()}
        parameter: Any
        for parameter in overlapping(watched.values()):
            if id(parameter) in unseen:
                parameter.grad = parameter.grad.clone()

    def _start(self, slot: _Slot) -> None:
        parameter = slot.parameter
        if (gradient := parameter.grad) is None:
            gradient = torch.zeros_like(parameter)
            gradient = parameter.grad = gradient.to_sparse(1) if slot.was_sparse else gradient
        if not (gradient.is_sparse or gradient.requires_grad or hasattr(gradient, _OWN_VERSION)):
            # Views of one tensor share a version, as the gradients of torch.cat's inputs do. The
            # mark keeps a second optimizer of this parameter from replacing the tensor again.
            gradient = parameter.grad = gradient.data
            setattr(gradient, _OWN_VERSION, True)
        slot.gradient, slot.version = gradient, gradient._version
        slot.was_sparse = gradient.is_sparse
        if gradient.is_sparse and not self._sparse_as_dense:
            result = sparse_allreduce_async(gradient, slot.name, self._call.op, self._process_set)
            slot.finish = lambda: setattr(parameter, "grad", result())
            return
        # Through `.data`, so that only the program's writes count towards the version.
        dense = gradient.to_dense() if gradient.is_sparse else gradient.data
        sent, context = self._compression.compress(dense)
        operation = Operation(
            self._call, [sent], slot.name, self._process_set, in_place=True, unique=False
        )
        decompress = self._compression.decompress

        def finish() -> None:
            reduced = decompress(operation.wait()[0], context)
            if gradient.is_sparse:
                parameter.grad = reduced.to_sparse(gradient.sparse_dim())
            elif reduced is not dense:
                dense.copy_(reduced)

        slot.finish = finish


def _hooks(reducer: "weakref.ref[Reducer]", key: int) -> tuple[Hook, Hook]:
    """For before and after torch accumulates the gradient of the parameter whose id is `key`."""

    @unserializable_hook  # type: ignore[untyped-decorator]
    def before(_: torch.Tensor) -> None:
        if alive := reducer():
            alive.before_gradient(key)

    def after(parameter: torch.Tensor) -> None:
        if alive := reducer():
            alive.on_gradient(parameter)

    return before, after


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
