"""enable() and in_use(), apart from accl.torch so that `import accl` needs no torch."""

import importlib
import sys
from typing import Any

from accl import _core
from accl.errors import InvalidArgumentError, UnsupportedError


def enable() -> None:
    """Gives ACCL the torch.distributed groups that ask for nccl, gloo or nothing.

    Call it on every rank, before `init_process_group`. It covers this process and those that it
    starts from now on. Unlike `accl run`, it does not redirect `import horovod`, and does not give
    the ranks of mpirun or srun the variables that torchrun sets.
    """
    try:
        importlib.import_module("torch.distributed")
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"accl.enable() needs torch: {error}") from error
    from accl.torch import switch

    switch.turn_on()


def in_use(group: Any = None) -> bool:
    """Whether this process has an open group on ACCL: torch's, the drop-in's or a Communicator.

    Given a torch.distributed group, whether ACCL carries that one. It is local, and makes no call.
    """
    if group is None:
        return _core.stats()["open_groups"] > 0
    kind: Any = getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())
    if not isinstance(group, kind):
        raise InvalidArgumentError(f"group must be a torch.distributed group, not {group!r}")
    backends = {group._get_backend(device).name() for device in group._device_types}
    return "accl" in backends or ("nccl" in backends and _is_drop_in_preloaded() and in_use())


def _is_drop_in_preloaded() -> bool:
    import ctypes

    return hasattr(ctypes.CDLL(None), "acclCommParentRanks")
