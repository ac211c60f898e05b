"""Horovod's API on ACCL: import `accl.horovod.torch`, `.tensorflow` or `.keras`."""

from typing import NoReturn

from accl.errors import UnsupportedError
from accl.horovod._unsupported import LAUNCHERS

# The release whose API this is. Scripts compare it with others.
__version__ = "0.28.1"


def run(*args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(f"ACCL has no horovod.run. {LAUNCHERS}")
