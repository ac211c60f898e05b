"""Finds out how a machine joins its GPUs, CPUs and NICs."""

import importlib
from typing import TYPE_CHECKING

from accl.topo.setting import core_setting

if TYPE_CHECKING:
    from accl.topo.discovery import discover
    from accl.topo.files import load
    from accl.topo.machine import Gpu, Link, Machine, Nic, NumaNode

__all__ = ["Gpu", "Link", "Machine", "Nic", "NumaNode", "core_setting", "discover", "load"]


def __getattr__(name: str) -> object:
    """Every rank calls core_setting as it starts, and importing the rest is slower than that."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"discover": "discovery", "load": "files"}.get(name, "machine")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
