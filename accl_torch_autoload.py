"""Registers backend="accl" with torch. Every `import torch` runs this, through an entry point.

It stands outside the `accl` package so that a job which never asks for the backend loads none of
ACCL, and cannot be broken by it.
"""

import atexit
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

NAME = "accl"
SWITCH = "ACCL_ENABLE"
FOR_DDP = ("ACCL_COMPRESSION", "ACCL_AUTOTUNE")
ACCELERATE = "ACCL_ACCELERATE"
ACCELERATIONS = ("compile", "fused_optimizer", "recompute", "unpad", "diffusion")

_accelerating = False
# Holds the `description` of the group being made, which torch gives a backend only afterwards.
new_group = threading.local()


def register() -> None:
    """Does nothing the second time, and never raises: that would fail `import torch`."""
    try:
        _register()
    except Exception as error:
        warnings.warn(f'ACCL could not register backend="{NAME}": {error!r}', stacklevel=2)
    try:
        _accelerate()
    except Exception as error:
        warnings.warn(f"ACCL applies no {ACCELERATE}: {error}", stacklevel=2)


def accelerations() -> list[str]:
    """The parts of accl.train that ACCL_ACCELERATE asks for."""
    text = os.environ.get(ACCELERATE, "")
    words = text.lower().replace(",", " ").split()
    if words in ([], ["none"], ["all"]):
        return list(ACCELERATIONS) if words == ["all"] else []
    if not set(words) <= set(ACCELERATIONS):
        from accl import InvalidArgumentError

        raise InvalidArgumentError(
            f"{ACCELERATE}={text} is not valid; it takes: none, all, or a list from "
            + ", ".join(ACCELERATIONS)
        )
    return [part for part in ACCELERATIONS if part in words]


def apply_settings() -> None:
    """Acts on ACCL_COMPRESSION, ACCL_AUTOTUNE and ACCL_METRICS. It may be called many times."""
    if any(os.environ.get(name, "") not in ("", "0", "none") for name in FOR_DDP):
        from accl.torch import ddp

        ddp.install()
    if os.environ.get("ACCL_COMPRESSION", "") not in ("", "none"):
        from accl.torch import fsdp

        fsdp.install()
    if os.environ.get("ACCL_METRICS"):
        from accl import metrics

        metrics.serve_if_asked()


def _accelerate() -> None:
    global _accelerating
    if not _accelerating and (parts := accelerations()):
        _accelerating = True
        from accl.train.auto import Accelerator

        Accelerator(parts)


def _register() -> None:
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    c10d: Any = dist.distributed_c10d
    make_group = _with_default_backend(c10d._new_process_group_helper)
    c10d._new_process_group_helper = _with_switch(make_group)
    if hasattr(c10d, "_finalize_shrunk_group"):
        c10d._finalize_shrunk_group = _with_our_groups(c10d._finalize_shrunk_group)
    # Registered this early so that it runs after the program's own handlers, which may use a group.
    atexit.register(_close_groups)
    if os.environ.get(SWITCH) == "1":
        from accl.torch import switch

        switch.prepare()


def _create(group: Any, options: Any) -> Any:
    from accl.torch.backend import create_backend

    return create_backend(group, options)


def _close_groups() -> None:
    if backend := sys.modules.get("accl.torch.backend"):
        backend.close_groups()


def _with_switch(make_group: Callable[..., Any]) -> Callable[..., Any]:
    """Every group but a split one is made here, whatever name its caller imported."""

    @functools.wraps(make_group)
    def make_either_group(*args: Any, **kwargs: Any) -> Any:
        new_group.description = kwargs.get("group_desc")
        # For any backend. A job on another is then told that the DDP settings do nothing, and one
        # on the drop-in gets its metrics.
        apply_settings()
        if os.environ.get(SWITCH, "") in ("", "0"):
            return make_group(*args, **kwargs)
        from accl.torch import switch

        return switch.make_group(make_group, *args, **kwargs)

    return make_either_group


def _with_our_groups(finalize: Callable[..., Any]) -> Callable[..., Any]:
    """The last step of dist.shrink_group takes any backend for NCCL or Gloo."""

    @functools.wraps(finalize)
    def finalize_any(info: dict[str, Any], excluded: set[int], backend: Any, *rest: Any) -> Any:
        if backend.name() != NAME:
            return finalize(info, excluded, backend, *rest)
        from accl.torch import recovery

        return recovery.replace(info["process_group"], backend)

    return finalize_any


def _with_default_backend(make_group: Callable[..., Any]) -> Callable[..., Any]:
    """Once any plugin is registered, torch gives groups like "cpu:gloo" no default backend.

    They then have no name, and warn when destroyed. This gives them the one they would have had.
    """

    @functools.wraps(make_group)
    def make_named_group(*args: Any, **kwargs: Any) -> Any:
        from torch.distributed import ProcessGroup

        group, store = make_group(*args, **kwargs)
        if type(group) is ProcessGroup and group.name() == "undefined":
            names = {group._get_backend(device).name() for device in group._device_types}
            kinds = ProcessGroup.BackendType
            ours = NAME in names and "gloo" not in names
            group._set_default_backend(kinds.CUSTOM if ours else kinds.GLOO)
        return group, store

    return make_named_group
