"""ACCL_ACCELERATE: finds an unedited job's models and optimizers, and applies accl.train to them.

A hook on every module notes the models that a step calls. It slows each call, so it is removed
when an optimizer first steps. That optimizer shows which of the models are trained.
"""

import contextlib
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from accl.sizes import format_bytes
from accl.train import _models, _stages, compiler, fused, padding, stable_diffusion
from accl.train.checkpointing import meters, profiler
from accl.train.checkpointing.stage import Checkpoint
from accl.train.compiler import tuner

TEXT_ENCODERS = ("CLIPTextModel", "CLIPTextModelWithProjection", "T5EncoderModel")


class Accelerator:
    def __init__(self, parts: Collection[str]):
        self._parts = parts
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._found: list[weakref.ref[nn.Module]] = []
        self._obstacles: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._fittings: list[_Fitting] = []
        self._hook: Any = register_module_forward_pre_hook(self._on_call)
        register_optimizer_step_post_hook(self._on_step)

    def _on_call(self, module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling() or module in self._seen:
            return
        # A model that is only evaluated now may be trained later. Lightning's may call its parts.
        trains = any(weight.requires_grad for weight in module.parameters())
        if trains and not torch.is_grad_enabled():
            return
        model = _models.unwrap(module, "ACCL_ACCELERATE")
        if hasattr(model, "training_step") and module is not model:
            self._seen.update((module, model))
            return
        self._seen.update(module.modules())
        self._found.append(weakref.ref(model))
        if compiler.is_compiled(module):
            self._obstacles[model] = "the job compiles it itself"
        elif _models.is_a(module, "DataParallel"):
            self._obstacles[model] = "DataParallel copies it at each step"
        elif trains and "recompute" in self._parts and not self._why_not_recompute(model):
            self._fittings.append(_Fitting(model))  # Now, since this very step might not fit.

    def _on_step(self, optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._fittings = [each for each in self._fittings if each.after_step(optimizer)]
        is_new = optimizer not in self._optimizers
        if is_new:
            self._optimizers.add(optimizer)
            if "fused_optimizer" in self._parts:
                _report(type(optimizer).__name__, {"fused_optimizer": fused.fuse(optimizer)})
        if self._hook:
            self._hook.remove()
            self._hook = None
            self._apply([model for each in self._found if (model := each()) is not None])
            self._found = []
        elif is_new:  # Its model may be new too.
            self._hook = register_module_forward_pre_hook(self._on_call)

    def _apply(self, models: list[nn.Module]) -> None:
        inside = {id(part) for model in models for part in list(model.modules())[1:]}
        models = [model for model in models if id(model) not in inside]
        trained = [m for m in models if any(weight.requires_grad for weight in m.parameters())]
        denoises = any(map(stable_diffusion.is_from_diffusers, trained))
        for model in models:
            if model in trained and next(model.children(), None) is not None:
                parts = [part for part in self._parts if part != "fused_optimizer"]
                _report(_models.kind_of(model), {part: self._try(part, model) for part in parts})
            elif denoises and "diffusion" in self._parts and _is_encoder(model):
                stable_diffusion.fuse_attention(model)
                _report(_models.kind_of(model), {"diffusion": stable_diffusion.reuse(model)})

    def _try(self, part: str, model: nn.Module) -> str | None:
        """Returns why the part was skipped, or None."""
        if reason := self._obstacles.get(model):
            return reason
        if part == "compile":
            compiler.compile(model)
        elif part == "unpad":
            return padding.install(model, only_with_labels=True)
        elif part == "recompute":
            if not any(fitting.model is model for fitting in self._fittings):
                return self._why_not_recompute(model) or "its first step could not be measured"
        elif not any(map(stable_diffusion.is_from_diffusers, model.modules())):
            return "it is no diffusers model"
        else:
            stable_diffusion.fuse_attention(model)
        return None

    def _why_not_recompute(self, model: nn.Module) -> str | None:
        if _models.device_of(model).type != "cuda":
            return "it is not on a GPU"
        if any(_stages.find(each, Checkpoint) for each in model.modules()):
            return "the job calls recompute itself"
        if self._fittings:
            return "another model of this step has it"
        return profiler.obstacle(model)


class _Fitting:
    """Measures the job's own first two steps, the optimizer's memory included."""

    def __init__(self, model: nn.Module):
        self.model = model
        self._profiler = profiler.Profiler(model)
        self._optimizer: Any = None
        self._measuring = contextlib.ExitStack()
        self._measuring.enter_context(tuner.held())

    def after_step(self, optimizer: Any) -> bool:
        """Whether it needs more steps."""
        if self._optimizer is None:
            self._optimizer = optimizer
            self._measuring.enter_context(self._profiler.measuring_memory())
            self._profiler.begin_step()
            return True
        if optimizer is not self._optimizer:
            return True
        self._profiler.end_span()
        self._measuring.close()
        if not self._profiler.has_run:
            self._profiler.abandon()
            _models.say(
                f"recompute: the step does not train {_models.kind_of(self.model)}'s blocks"
            )
            return False
        budget = meters.available(_models.device_of(self.model), self._profiler.resting)
        advice = self._profiler.advise(budget)
        self._profiler.apply(advice)
        # These two steps have run, so one that is over the budget has only eaten into the margin.
        nothing = f"recompute: no block needs it: a step takes {format_bytes(advice.peak)}"
        for line in str(advice).splitlines() if advice.blocks else [nothing]:
            _models.say(line)
        return False


def _is_encoder(model: nn.Module) -> bool:
    is_vae_encoder = stable_diffusion.is_from_diffusers(model) and _models.is_a(model, "Encoder")
    return is_vae_encoder or _models.is_a(model, *TEXT_ENCODERS)


def _report(subject: str, reasons: dict[str, str | None]) -> None:
    applied = ", ".join(part for part, reason in reasons.items() if not reason)
    skipped = [f"skipped {part} ({reason})" for part, reason in reasons.items() if reason]
    if reasons:
        text = "; ".join([f"applied {applied}"] * bool(applied) + skipped)
        _models.say(f"ACCL_ACCELERATE: {subject}: {text}")
