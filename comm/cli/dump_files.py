"""Finds and reads the files that ranks write into ACCL_DUMP_DIR and ACCL_TRACE_DIR."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from accl._text import printable
from accl.errors import InvalidArgumentError

Loaded = TypeVar("Loaded")


def find(paths: Iterable[Path], endings: Sequence[str], setting: str) -> list[Path]:
    """The files among `paths`, and those with such endings in the folders among them, by rank."""
    found: list[Path] = []
    patterns = [f"rank*.{ending}" for ending in endings]
    for path in paths:
        if not path.exists():
            raise InvalidArgumentError(f"{path} does not exist")
        named = (file for pattern in patterns for file in path.rglob(pattern))
        inside = sorted(named, key=_natural) if path.is_dir() else [path]
        if not inside:
            raise InvalidArgumentError(
                f"{path} has no file named {' or '.join(patterns)}, as ranks write into {setting}"
            )
        found += inside
    return list({file.resolve(): file for file in found}.values())


def load_all(paths: Iterable[Path], kind: str, load: Callable[[Path], Loaded]) -> list[Loaded]:
    """A file that cannot be used is left out, with a warning."""
    loaded = []
    for path in paths:
        try:
            loaded.append(load(path))
        except InvalidArgumentError as error:
            warn(f"leaving out {path}: {error}")
    if not loaded:
        raise InvalidArgumentError(f"none of the {kind}s could be read")
    return loaded


def warn(message: str) -> None:
    print(printable(f"accl: warning: {message}"), file=sys.stderr)


def _natural(path: Path) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]
