"""`accl.enable()`, apart from accl.torch so that `import accl` needs no torch."""

import importlib

from accl.errors import UnsupportedError


def enable() -> None:
    """Gives ACCL the torch.distributed groups that ask for nccl, gloo or nothing.

    It does what `accl run` does, for this process and for those that it starts from now on. Call it
    on every rank, before `init_process_group`.
    """
    try:
        importlib.import_module("torch.distributed")
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"accl.enable() needs torch: {error}") from error
    from accl.torch import switch

    switch.turn_on()
