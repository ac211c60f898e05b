"""Brings compression and autotuning to DDP models, from the settings or from a call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import BuiltinCommHookType
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _DDPJoinHook

from accl import InvalidArgumentError, setting
from accl.torch import autotuner, compression, fsdp, models
from accl.torch.autotuner import AutotuneStatus


def compress(
    model: torch.nn.Module, method: str, *, powersgd_rank: int = 1, powersgd_start: int = 1000
) -> bool:
    """Compresses a DDP or FSDP2 model's gradients from now on, whatever ACCL_COMPRESSION says.

    `method` is "none", "fp16", "bf16" or "int8". For DDP it may also be "powersgd" or
    "batched_powersgd", alone or as in "powersgd+fp16". PowerSGD begins after `powersgd_start` more
    steps. All ranks must call this alike, between steps. It returns whether gradients will be
    compressed, and warns if they cannot be.
    """
    compression.check(method, powersgd_rank, powersgd_start)
    if groups := fsdp.groups_in(model):
        return fsdp.compress(groups, method)
    ddp = models.unwrap(model, "compress", or_sharded=True)
    install()
    if not models.obstacle(ddp):
        models.check_agreement(
            ddp,
            [compression.METHODS.index(method), powersgd_rank, powersgd_start],
            lambda index, rank, start: (
                f"compress({compression.METHODS[index]!r}, powersgd_rank={rank}, "
                f"powersgd_start={start})"
            ),
        )
    if compression.low_rank_of(method) and (tuner := autotuner.tuners.get(ddp)):
        tuner.finish_if_moving_buckets()
    return compression.apply(ddp, method, powersgd_rank, powersgd_start)


def autotune(model: torch.nn.Module, *, steps: int = autotuner.STEPS) -> bool:
    """Tunes a DDP model's buckets and its group's all_reduce, during at most `steps` next steps.

    All ranks must call this alike, between steps. It returns whether tuning has begun, and warns
    if it cannot.
    """
    ddp = models.unwrap(model, "autotune")
    if not isinstance(steps, int) or not 1 <= steps < 2**31:
        raise InvalidArgumentError(f"steps must be a whole number from 1, not {steps!r}")
    install()
    if not models.obstacle(ddp):
        models.check_agreement(ddp, [steps], "autotune(steps={})".format)
    return autotuner.begin(ddp, steps)


def autotune_status(model: torch.nn.Module) -> AutotuneStatus | None:
    """How far tuning has come and what it has chosen, or None if the model was never tuned."""
    tuner = autotuner.tuners.get(models.unwrap(model, "autotune_status"))
    return tuner.status() if tuner else None


@functools.cache
def install() -> None:
    """Wraps the methods that make a model or give it a hook. Steps run through none of them."""
    for name in ("__init__", "__setstate__"):
        models.follow(DistributedDataParallel, name, _adopt)
    models.follow(DistributedDataParallel, "_update_process_group", _regroup)
    models.follow(_DDPJoinHook, "main_hook", _shadow_step)
    ddp: Any = DistributedDataParallel
    ddp.register_comm_hook = _yielding(ddp.register_comm_hook)
    ddp._register_builtin_comm_hook = _yielding_to_builtin(ddp._register_builtin_comm_hook)


def _adopt(model: Any) -> None:
    """Makes no collective call, since one rank may copy a model alone."""
    choice = getattr(model, compression.CHOICE, None) or (
        setting("ACCL_COMPRESSION"),
        int(setting("ACCL_POWERSGD_RANK")),
        int(setting("ACCL_POWERSGD_START")),
    )
    if choice[0] != "none":
        compression.apply(model, *choice)
    if setting("ACCL_AUTOTUNE") == "1":
        autotuner.begin(model, autotuner.STEPS)


def _regroup(model: Any) -> None:
    if tuner := autotuner.tuners.get(model):
        tuner.abandon("the model was given another process group")
    if choice := getattr(model, compression.CHOICE, None):
        compression.apply(model, *choice)


def _shadow_step(hook: Any) -> None:
    """A rank that is out of inputs must switch when the others do."""
    tuner = autotuner.tuners.get(hook.ddp)
    if tuner and hook.ddp.require_forward_param_sync:  # It is set if gradients were reduced.
        tuner.step()


def _yielding(register: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(register)
    def register_comm_hook(self: Any, state: object, hook: Any) -> None:
        self._check_comm_hook(hook)
        if not compression.give_way(self, functools.partial(hook, state)):
            return register(self, state, hook)
        self.logger._set_comm_hook_name(hook.__qualname__)
        self._comm_hooks.append((hook, state))

    return register_comm_hook


def _yielding_to_builtin(register: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(register)
    def register_builtin(self: Any, comm_hook_type: Any) -> None:
        halves = comm_hook_type == BuiltinCommHookType.FP16_COMPRESS
        hook = default_hooks.fp16_compress_hook if halves else default_hooks.allreduce_hook
        if not compression.give_way(self, functools.partial(hook, self.process_group)):
            return register(self, comm_hook_type)
        self.logger._set_comm_hook_name(str(comm_hook_type))

    return register_builtin
