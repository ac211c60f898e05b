"""Where the native parts are, in an installed wheel and in an editable checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def lib_dir() -> Path:
    """The folder of libaccl.so."""
    return _PACKAGE / "lib"


def include_dir() -> Path:
    """The folder to put on the include path for "accl/communicator.h"."""
    return _installed_or_source("include", "csrc/include")


def torch_source_dir() -> Path:
    """The folder of the torch adapter's C++ source."""
    return _installed_or_source("torch_src", "csrc/bindings/torch")


def shipped_torch_dir() -> Path:
    """Where a wheel from tools/build-wheels has a folder of modules for each release of torch."""
    return _PACKAGE / "torch_modules"


def _installed_or_source(installed: str, source: str) -> Path:
    folder = _PACKAGE / installed
    return folder if folder.is_dir() else _PACKAGE.parent / source
