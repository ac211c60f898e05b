"""Wraps a module's forward in place, so that it keeps its class, attributes and state_dict."""

import copy
import enum
import functools
import types
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

Forward = Callable[..., Any]
ATTRIBUTE = "_accl_stages"

_Stage = TypeVar("_Stage", bound="Stage")


class Order(enum.IntEnum):
    """From the outermost stage inwards, in whichever order they were added."""

    REUSE = enum.auto()
    NO_KV_CACHE = enum.auto()
    PRECISION = enum.auto()
    UNPAD = enum.auto()
    CHECKPOINT = enum.auto()
    COMPILE = enum.auto()
    ELEMENTWISE = enum.auto()  # Inside, so that the compiler sees what it may not keep.


class Stage:
    """Runs around a module's forward, inside the hooks of DDP, FSDP and the user."""

    order: ClassVar[Order]

    def __call__(self, module: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def for_copy(self) -> "Stage | None":
        """What a deep copy of the module gets in its place."""
        return None


class _Stages:
    def __init__(self, inner: Forward | None):
        self.inner = inner  # Another library's wrapper, or None for the class's own forward.
        self.outer: Forward | None = None  # The function that runs the stages.
        self.all: tuple[Stage, ...] = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Stages":
        twin = _Stages(copy.deepcopy(self.inner, memo))
        twin.outer = self.outer
        twin.all = tuple(filter(None, (stage.for_copy() for stage in self.all)))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model loads without ACCL. Pickle gives it back its class's forward."""
        return tuple, ()


def add(module: nn.Module, stage: Stage) -> None:
    """It replaces a stage of the same order."""
    stages = vars(module).get(ATTRIBUTE) or _install(module)
    others = [other for other in stages.all if other.order != stage.order]
    stages.all = tuple(sorted([*others, stage], key=lambda each: each.order))


def remove(module: nn.Module, kind: type[Stage]) -> None:
    if stages := vars(module).get(ATTRIBUTE):
        stages.all = tuple(stage for stage in stages.all if not isinstance(stage, kind))
        # Unless another library has wrapped ours since.
        if not stages.all and getattr(module.forward, "__func__", None) is stages.outer:
            del vars(module)[ATTRIBUTE], vars(module)["forward"]
            if stages.inner:
                module.forward = stages.inner


def find(module: nn.Module, kind: type[_Stage]) -> _Stage | None:
    stages = vars(module).get(ATTRIBUTE)
    return (
        next((stage for stage in stages.all if isinstance(stage, kind)), None) if stages else None
    )


def orders(module: nn.Module) -> list[str]:
    stages = vars(module).get(ATTRIBUTE)
    return [stage.order.name for stage in stages.all] if stages else []


def _install(module: nn.Module) -> _Stages:
    stages = vars(module)[ATTRIBUTE] = _Stages(vars(module).get("forward"))

    # A bound method with the class's signature, which Trainer and Accelerate both look into.
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return enter(self, *args, **kwargs)

    # TorchScript reads the class's source, and looks its names up in this function's globals.
    enter, original = _enter, type(module).forward
    names = getattr(original, "__globals__", globals())
    outer = types.FunctionType(forward.__code__, names, closure=forward.__closure__)
    stages.outer = functools.update_wrapper(outer, original, updated=())
    outer.__name__ = "forward"
    module.forward = types.MethodType(outer, module)
    return stages


def _enter(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    stages = module._accl_stages.all
    # A trace would keep one batch's packing, or its reused outputs, for all inputs.
    if torch.jit.is_tracing() or torch.compiler.is_exporting():  # type: ignore[attr-defined,no-untyped-call]
        stages = tuple(stage for stage in stages if stage.order == Order.PRECISION)
    return _run(module, stages, *args, **kwargs)


def _run(module: Any, rest: tuple[Stage, ...], /, *args: Any, **kwargs: Any) -> Any:
    if rest:
        return rest[0](module, functools.partial(_run, module, rest[1:]), *args, **kwargs)
    inner = module._accl_stages.inner
    if inner is None:
        return type(module).forward(module, *args, **kwargs)
    return inner(*args, **kwargs)
