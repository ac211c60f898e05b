"""Float32 copies of a model's weights, which stand in for them while the optimizer steps.

At other times the optimizer lists the model's own weights. Schedulers, Trainer and torch's
distributed checkpoints all match the two by identity.
"""

import contextlib
import functools
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from accl.errors import InvalidArgumentError
from accl.train import _models
from accl.train.precision import edits
from accl.train.precision.gradients import Gradients
from accl.train.precision.scaler import Scaler

ATTRIBUTE = "_accl_masters"
SCALES_KEY = "accl_loss_scales"  # In the first parameter group, which any optimizer will load.

_owners: Any = WeakIdKeyDictionary()  # Of each weight's master.
_cast: Any = WeakIdKeyDictionary()  # The weights of all models, with a master or without.


def masters_of(optimizer: Any) -> "Masters | None":
    while ATTRIBUTE not in vars(optimizer) and "optimizer" in vars(optimizer):
        optimizer = optimizer.optimizer  # Accelerate's and Lightning's wrappers.
    masters: Masters | None = vars(optimizer).get(ATTRIBUTE)
    return masters


class Masters:
    _host: ClassVar["Masters | None"] = None  # The one whose scale_loss is open.

    def __init__(self, optimizer: Optimizer, scaler: Scaler, dtype: torch.dtype):
        """Before the model is cast."""
        self.scaler = scaler
        self._optimizer = weakref.proxy(optimizer)
        self._always_checks = dtype == torch.float16
        self._masters = {weight: _widened(weight) for weight in self._listed()}
        self._versions: dict[torch.Tensor, int] = {}
        self._gradients = Gradients()
        self._standing_in = self._scaling = self._has_stepped = False
        self._loss: int | None = None  # Whose scale the gradients carry.
        self._overflows: dict[int, torch.Tensor] = {}  # Since the last step, by loss.
        self._under_ddp = self._unreduced = False
        self._guests: dict[Masters, float] = {}  # That its loss has reached, with their scales.

    def attach(self, model: nn.Module, optimizer: Any) -> None:
        """After the model is cast."""
        self._masters = {w: m for w, m in self._masters.items() if m.dtype != w.dtype}
        self._versions = {weight: weight._version for weight in self._masters}
        self._adopt_new_weights()
        vars(optimizer)[ATTRIBUTE] = self
        optimizer.__class__ = _with_masters(optimizer.__class__)
        if "step" in vars(optimizer):  # A scheduler has wrapped the old class's method.
            optimizer.step = functools.wraps(optimizer.step)(
                functools.partial(self.step, optimizer.step)
            )
        for module in model.modules():
            if module._parameters:
                module.register_state_dict_post_hook(_put_in_state_dict)  # type: ignore[no-untyped-call]
                module.register_load_state_dict_pre_hook(_take_from_state_dict)  # type: ignore[no-untyped-call]
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.dtype in (torch.float16, torch.bfloat16):
                _cast[tensor] = None
                _copy_as_float32(tensor)
        _refuse_other_optimizers()

    def of(self, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Their masters, with their gradients."""
        # A loop may ask at each step, to clip. Edits that leave no mark can wait for the step.
        self._follow([w for w in weights if self._versions.get(w, w._version) != w._version])
        masters = []
        for weight in weights:
            masters.append(master := self.master(weight) if weight in self._masters else weight)
            if master is not weight:
                master.grad = None if weight.grad is None else weight.grad.to(master.dtype)
        return masters

    def master(self, weight: torch.Tensor) -> torch.Tensor:
        """It goes where the job has moved the weight."""
        master = self._masters[weight]
        if master.device != weight.device:
            master.data = master.data.to(weight.device)
        return master

    def value(self, weight: torch.Tensor) -> torch.Tensor:
        """Its master, or what an edit has put in its place, perhaps only for a while."""
        master = self.master(weight).detach()
        edited = master.clone()
        edits.follow([_models.local(edited)], [_models.local(weight)])
        # A state_dict of copies would take as much memory again.
        return master if torch.equal(_models.local(edited), _models.local(master)) else edited

    def _follow(self, weights: Collection[torch.Tensor]) -> None:
        masters = [_models.local(self.master(weight)) for weight in weights]
        edits.follow(masters, [*map(_models.local, weights)])
        self._versions.update((weight, weight._version) for weight in weights)

    def before_backward(self, weight: torch.Tensor) -> None:
        """Another optimizer's scaled loss may reach these weights too."""
        host, gradients = Masters._host, self._gradients
        if host and host is not self and self not in host._guests:
            if _models.is_sharded(weight):
                raise InvalidArgumentError(
                    "a scaled loss reaches the sharded weights of another optimizer: give one "
                    "optimizer all the parameters, or use a GradScaler"
                )
            self.widen_gradients()
            host._guests[self], gradients.scale = gradients.scale, host._gradients.scale
        gradients.narrow()

    def widen_gradients(self) -> None:
        gradients = self._gradients
        if gradients.are_wide or self._standing_in or self._scaling:
            return
        if self._loss is not None:
            found = gradients.overflow(self._device())
            self._overflows[self._loss] = self._overflows.get(self._loss, 0) + found
        gradients.widen()

    def before_forward(self) -> None:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.before_forward)()  # type: ignore[no-any-return,no-untyped-call]
        ddp = _models.running_ddp()
        self._unreduced = bool(ddp) and not ddp.require_backward_grad_sync
        if ddp and not self._under_ddp:
            # DDP has given every rank the first one's weights, and knows nothing of these.
            self._under_ddp = True
            self._follow(self._masters)
            for master in self._masters.values():
                dist.broadcast(master.detach(), group=ddp.process_group, group_src=0)

    @contextlib.contextmanager
    def scaling(self, loss: int) -> Iterator[float]:
        if Masters._host:
            raise InvalidArgumentError(
                "scale_loss cannot be nested: one serves all the optimizers that its loss reaches"
            )
        scale, gradients = self.scaler.scale(loss), self._gradients
        if self._loss not in (None, loss):
            is_sharded = any(map(_models.is_sharded, gradients.weights))
            if self._unreduced or (is_sharded and not gradients.are_wide and not gradients.held()):
                raise InvalidArgumentError(
                    "losses with different scales cannot accumulate without reducing their "
                    "gradients: give them one loss_id"
                )
        if self._loss != loss:
            self.widen_gradients()
            gradients.set_aside()
        self._loss, gradients.scale = loss, scale
        gradients.narrow()
        self._scaling, Masters._host = True, self if scale != 1 else None
        try:
            yield scale
        finally:
            self._scaling, Masters._host = False, None
            while self._guests:
                guest, own_scale = self._guests.popitem()
                found = guest._gradients.overflow(self._device())
                self._overflows[loss] = self._overflows.get(loss, 0) + found
                guest._gradients.widen()
                guest._gradients.scale = own_scale
        # The job may clip them by way of the model. Amid FSDP2's accumulation there are none.
        if scale != 1 and not self._unreduced and gradients.held():
            self.widen_gradients()

    def step(self, step: Callable[..., Any], closure: Any = None, **kwargs: Any) -> Any:
        if self._standing_in:
            return step(closure, **kwargs) if closure else step(**kwargs)
        self._adopt_new_weights()
        if closure:  # Its gradients may overflow too, so it runs before the step is decided.
            with torch.enable_grad():
                losses = [closure()]
        if self._must_skip():
            self._optimizer._opt_called = True  # Or a scheduler would warn that it came first.
            return losses[0] if closure else None

        def evaluate() -> Any:
            """L-BFGS calls it again, with other weights."""
            if losses:
                return losses.pop()
            self._copy_to_model()
            self._swap()
            try:
                return closure()
            finally:
                self._swap()

        self._follow(self._masters)  # All, since edits through .data leave no mark.
        with self.standing_in():
            result = step(evaluate, **kwargs) if closure else step(**kwargs)
        self._copy_to_model()
        return result

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def forget_losses(self) -> None:
        self._overflows.clear()
        if not self._scaling:
            self._loss, self._gradients.scale = None, 1.0

    def _must_skip(self) -> bool:
        self.widen_gradients()
        overflows = dict(sorted(self._overflows.items()))
        self.forget_losses()
        if not self._has_stepped and not overflows and self.scaler.scale(0) != 1:
            _warn_unless_grad_scaler()
        self._has_stepped = True
        # GradScaler hands a fused optimizer its own verdict.
        if not overflows and (not self._always_checks or hasattr(self._optimizer, "found_inf")):
            return False
        flags = torch.stack([self._gradients.overflow(self._device()), *overflows.values()])
        if dist.is_initialized() and not self._under_ddp:  # DDP's ranks have the same gradients.
            dist.all_reduce(flags)
        anywhere, *each = flags.tolist()
        for loss, found in zip(overflows, each, strict=True):
            self.scaler.update(loss, bool(found or (anywhere and not any(each))))
        return bool(anywhere or any(each))

    def _swap(self) -> None:
        """Puts the masters in the optimizer, or takes them out."""
        if self._standing_in:
            others = {master: weight for weight, master in self._masters.items()}
            for master in others:
                master.grad = None
        else:
            self.widen_gradients()
            self.of([*(others := self._masters)])
        self._standing_in = not self._standing_in
        for group in vars(self._optimizer)["param_groups"]:
            group["params"][:] = [others.get(each, each) for each in group["params"]]
        state = self._optimizer.state
        entries = [(others.get(key, key), value) for key, value in state.items()]
        state.clear()
        state.update(entries)

    @torch.no_grad()
    def _copy_to_model(self) -> None:
        if self._masters:
            weights, masters = (
                [*map(_models.local, each)] for each in zip(*self._masters.items(), strict=True)
            )
            torch._foreach_copy_(weights, masters)
            self._versions = {weight: weight._version for weight in self._masters}

    def _adopt_new_weights(self) -> None:
        listed = self._listed()
        for weight in listed[len(self._gradients.weights) :]:
            if weight.is_floating_point() and weight.element_size() < 4:
                if weight not in self._masters:
                    self._masters[weight], self._versions[weight] = (
                        _widened(weight),
                        weight._version,
                    )
                weight.grad_dtype = None
                _owners[weight] = weakref.ref(self)
            hook = functools.partial(_before_backward, weakref.ref(self))
            was, weight.requires_grad = weight.requires_grad, True  # It may be thawed later.
            if _models.is_sharded(weight):  # FSDP2 calls only these.
                weight.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
            else:
                weight.register_hook(torch.utils.hooks.unserializable_hook(hook))  # type: ignore[no-untyped-call]
            weight.requires_grad = was
        self._gradients.weights = listed

    def _listed(self) -> list[torch.Tensor]:
        groups = vars(self._optimizer)["param_groups"]
        return [weight for group in groups for weight in group["params"]]

    def _device(self) -> torch.device:
        return self._gradients.weights[0].device


# The hooks look here, so that a copy of the model does not take the optimizer with it.
def _with_master(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any, Masters]]:
    for name, weight in module._parameters.items():
        if weight is not None and weight in _owners and (masters := _owners[weight]()):
            yield prefix + name, weight, masters


def _put_in_state_dict(module: nn.Module, state: Any, prefix: str, *_: Any) -> None:
    for key, weight, masters in _with_master(module, prefix):
        if state.get(key) is not weight:  # With keep_vars, the caller wants the weight itself.
            state[key] = masters.value(weight)


def _take_from_state_dict(module: nn.Module, state: Any, prefix: str, *_: Any) -> None:
    for key, weight, masters in _with_master(module, prefix):
        if getattr(state.get(key), "shape", None) == weight.shape:  # Or torch will say so.
            masters.master(weight).detach().copy_(state[key].detach())


def _copy_as_float32(tensor: torch.Tensor) -> None:
    """In 16 bits, a pickle would lose the masters, and a moving average would never move."""
    reference = weakref.ref(tensor)

    def twin(_: object = None) -> Any:
        own: Any = reference()
        masters = _owners[own]() if own in _owners else None
        wide = (masters.value(own) if masters else own.detach()).to(torch.float32, copy=True)
        return nn.Parameter(wide, own.requires_grad) if isinstance(own, nn.Parameter) else wide

    if type(tensor) in (nn.Parameter, torch.Tensor):
        vars(tensor).update(__deepcopy__=twin, __reduce_ex__=lambda n: twin().__reduce_ex__(n))


@functools.cache
def _refuse_other_optimizers() -> None:
    """They would step 16-bit weights, with gradients that nothing has unscaled."""
    checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def check(optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling() or optimizer in checked:
            return
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        if any(w in _cast and w not in _owners and w.element_size() < 4 for w in weights):
            raise InvalidArgumentError(
                f"this {type(optimizer).__name__} steps weights that mixed_precision has cast for "
                "another optimizer, so they have no masters: give that one all the parameters"
            )
        checked.add(optimizer)

    register_optimizer_step_pre_hook(check)


def _warn_unless_grad_scaler() -> None:
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    if not any(isinstance(each, GradScaler) and each.is_enabled() for each in callers):
        _models.say(
            "mixed_precision: the loss is not scaled, so small gradients may vanish: use "
            "scale_loss or a GradScaler",
            "warning",
        )


def _before_backward(reference: "weakref.ref[Masters]", weight: torch.Tensor) -> None:
    if masters := reference():
        masters.before_backward(weight)


def _widened(weight: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return weight.data.to(dtype).requires_grad_(weight.requires_grad)


@functools.cache
def _with_masters(base: Any) -> type:
    class WithMasters(base):  # type: ignore[misc]
        @property
        def param_groups(self) -> Any:
            """Whatever is about to look at gradients looks here first, GradScaler included."""
            if masters := masters_of(self):
                masters.widen_gradients()
            return vars(self)["param_groups"]

        @param_groups.setter
        def param_groups(self, groups: Any) -> None:
            self.__dict__["param_groups"] = groups

        @functools.wraps(base.step)
        def step(self, *args: Any, **kwargs: Any) -> Any:
            if masters := masters_of(self):
                return masters.step(super().step, *args, **kwargs)
            return super().step(*args, **kwargs)

        def zero_grad(self, *args: Any, **kwargs: Any) -> None:
            super().zero_grad(*args, **kwargs)
            if masters := masters_of(self):
                masters.forget_losses()

        def state_dict(self) -> dict[str, Any]:
            state: dict[str, Any] = super().state_dict()
            if (masters := masters_of(self)) and masters.scaler.dynamic:
                state["param_groups"][0][SCALES_KEY] = masters.scaler.state()
            return state

        def load_state_dict(self, state_dict: dict[str, Any]) -> None:
            masters = masters_of(self)
            # Torch casts the state to the type of what it steps.
            with masters.standing_in() if masters else contextlib.nullcontext():
                super().load_state_dict(state_dict)
            if masters:
                masters.scaler.load(self.param_groups[0].pop(SCALES_KEY, None))

        def __reduce_ex__(self, protocol: Any) -> Any:
            return object.__new__, (base,), self.__getstate__()

    WithMasters.__name__ = WithMasters.__qualname__ = base.__name__
    return WithMasters
