"""Follows torch's GradScaler, which tells DDP's hooks nothing of its scale or skipped steps."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.utils._pytree import tree_leaves

from accl.torch import models

_running: GradScaler | None = None  # The one whose loss the present backward pass started from.
_watches: "weakref.WeakSet[ScalerWatch]" = weakref.WeakSet()


class ScalerWatch:
    """What a GradScaler does with the gradients of one model."""

    def __init__(self, parameters: Iterable[torch.Tensor], device: torch.device) -> None:
        _wrap_grad_scaler()
        self._parameters = set(map(id, parameters))
        self._device = device
        self._scaler: GradScaler | None = None  # From a backward pass until its update().
        self._skipped = torch.zeros((), device=device)
        _watches.add(self)

    @property
    def is_scaled(self) -> bool:
        """Whether the present backward pass is."""
        return _running is not None

    @property
    def has_skipped(self) -> torch.Tensor:
        """Whether a step was skipped since the last backward pass."""
        return self._skipped > 0

    def begin_backward(self) -> torch.Tensor:
        """Three numbers, which stay on the device so that the CPU need not wait for it.

        They are this pass's scale, or 0; whether a step was skipped since the last pass; and
        whether the last pass's gradients have yet to be applied, as when they accumulate.
        """
        news = torch.zeros(3, dtype=torch.float32, device=self._device)
        if _running is not None and (scale := _running._get_scale_async()) is not None:
            news[0] = scale
        news[1] = self._skipped
        news[2].fill_(self._scaler is not None)
        self._skipped.zero_()
        self._scaler = _running
        return news

    def _stepped(self, scaler: GradScaler, optimizer: torch.optim.Optimizer) -> None:
        theirs = (id(one) for group in optimizer.param_groups for one in group["params"])
        if self._scaler is scaler and not self._parameters.isdisjoint(theirs):
            state = scaler._per_optimizer_states[id(optimizer)]
            for found in state["found_inf_per_device"].values():
                self._skipped.add_(found.to(self._device).sum())


def _set_running(scaler: GradScaler | None) -> None:
    global _running
    _running = scaler


def _enter_backward(scaler: GradScaler, gradient: torch.Tensor) -> None:
    _set_running(scaler)
    torch.autograd.Variable._execution_engine.queue_callback(lambda: _set_running(None))


@functools.cache
def _wrap_grad_scaler() -> None:
    theirs: Any = GradScaler
    their_scale, their_step, their_update = theirs.scale, theirs.step, theirs.update

    @models.untraced
    def mark(scaler: GradScaler, outputs: Any) -> None:
        for loss in tree_leaves(outputs):
            if isinstance(loss, torch.Tensor) and loss.requires_grad:
                hook = models.untraced(lambda gradient: _enter_backward(scaler, gradient))
                loss.register_hook(hook)  # type: ignore[no-untyped-call]

    @functools.wraps(their_scale)
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = their_scale(self, outputs)
        if self.is_enabled():
            mark(self, scaled)
        return scaled

    @functools.wraps(their_step)
    def step(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = their_step(self, optimizer, *args, **kwargs)
        for watch in _watches:
            watch._stepped(self, optimizer)
        return result

    @functools.wraps(their_update)
    def update(self: GradScaler, *args: Any, **kwargs: Any) -> None:
        their_update(self, *args, **kwargs)
        _set_running(None)  # A backward pass that raised has left it set.
        for watch in _watches:
            if watch._scaler is self:
                watch._scaler = None

    theirs.scale, theirs.step, theirs.update = scale, step, update
