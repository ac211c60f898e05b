"""Finds and reads the files that ranks write into ACCL_DUMP_DIR and ACCL_TRACE_DIR."""

import re
from collections.abc import Iterable
from pathlib import Path

from accl.errors import InvalidArgumentError

MAX_BYTES = 512 << 20


def find(paths: Iterable[Path], kind: str, setting: str) -> list[Path]:
    """The files among `paths`, and those of this kind in the folders among them, by rank."""
    found: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InvalidArgumentError(f"{path} does not exist")
        inside = sorted(path.rglob(f"rank*.{kind}.json"), key=_natural) if path.is_dir() else [path]
        if not inside:
            raise InvalidArgumentError(
                f"{path} has no file named rank*.{kind}.json, as ranks write into {setting}"
            )
        found += inside
    return list({file.resolve(): file for file in found}.values())


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = b"" if path.stat().st_size > MAX_BYTES else file.read(MAX_BYTES)
            if file.read(1):
                raise InvalidArgumentError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
    except OSError as error:
        raise InvalidArgumentError(f"cannot read it: {error.strerror}") from None
    return data


def check_version(found: object, known: int) -> None:
    if found != known:
        raise InvalidArgumentError(f"it has version {found!r:.20}, and this ACCL reads {known}")


def _natural(path: Path) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]
