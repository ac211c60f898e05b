"""The description of the host that Python hands to the core."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from accl._core import setting
from accl._text import log
from accl.errors import InvalidArgumentError, UnsupportedError
from accl.topo import nvml

# The other modules are imported only where there is a file or a GPU for them to describe.
if TYPE_CHECKING:
    from accl.topo.machine import Machine

_STEERING = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def core_setting() -> str:
    """ACCL_MACHINE if it is set, else that value for ACCL_TOPO_FILE, else for this machine.

    It is "" without a GPU. Only a bad ACCL_TOPO_FILE is an error.
    """
    if value := os.environ.get("ACCL_MACHINE", "").strip():
        return value
    if machine := assumed_machine():
        return machine.setting(assumed=True)
    return _discovered(*map(os.environ.get, _STEERING), setting("NCCL_TOPO_FILE"))


def assumed_machine() -> "Machine | None":
    """The machine in ACCL_TOPO_FILE, if that is set."""
    path = os.environ.get("ACCL_TOPO_FILE", "").strip()
    if not path:
        return None
    from accl.topo.files import load

    try:
        machine = load(path)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"ACCL_TOPO_FILE={error}") from None
    if not machine.gpus:
        raise InvalidArgumentError(f"ACCL_TOPO_FILE={path}: it lists no GPU to put ranks on")
    return machine


@functools.cache
def _discovered(*_steering: str | None) -> str:
    """The arguments only key the cache: scripts set these variables as they go."""
    try:
        reports, notes = nvml.read_gpus()
        from accl.topo.discovery import describe
        from accl.topo.sysfs import Sysfs

        if not reports:
            return ""
        # The host's other ranks may be on GPUs that this process cannot see.
        return describe(reports, notes, Sysfs(Path("/sys")), hidden=True).setting()
    except UnsupportedError:
        return ""
    except Exception as error:  # A job runs without the description, if less well.
        log(f"cannot discover the machine's topology, and going on without it: {error!r}")
        return ""
