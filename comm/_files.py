"""Writes files so that an interruption leaves the earlier one whole, and reads our JSON back."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from accl.errors import InvalidArgumentError, SystemCallError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` as the cause of any OSError."""
    try:
        yield
    except OSError as error:
        raise SystemCallError(f"cannot write {path}: {error.strerror}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. A link, pipe or device stays one."""
    with writing(path):
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".accl-{os.urandom(8).hex()}.part")
        try:
            with draft.open("xb") as file:
                if target.exists():
                    with contextlib.suppress(OSError):  # Not every file system keeps modes.
                        draft.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())  # Or a power cut could leave the new name on no data.
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def write(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_private(path: Path, data: bytes) -> None:
    """A new file that only this user can read. Makes its folder too."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)


def write_json(path: Path, value: object) -> None:
    write(path, (json.dumps(value, indent=1) + "\n").encode())


def read_text(path: Path, most_bytes: int = 512 << 20) -> str:
    """Of JSON, in any of its encodings. Like those below, its errors leave out the file's name."""
    try:
        with path.open("rb") as file:
            data = b"" if path.stat().st_size > most_bytes else file.read(most_bytes)
            if file.read(1):
                raise InvalidArgumentError(f"it is over the limit of {most_bytes >> 20} MiB")
    except OSError as error:
        raise InvalidArgumentError(f"cannot read it: {error.strerror}") from None
    if data.startswith(b"\x1f\x8b"):
        raise InvalidArgumentError("it is compressed; unpack it with gunzip")
    return data.decode(json.detect_encoding(data), errors="replace")


def parse_number(text: str) -> int | float:
    """Some writers spell a whole number 4.0."""
    return int(value) if (value := float(text)).is_integer() else value


def parse_json(text: str) -> Any:
    if not text or text.isspace():
        raise InvalidArgumentError("it is empty")
    try:
        return json.loads(text, parse_float=parse_number)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"it is not JSON: {error}") from None


def is_newer(version: object, known: int) -> bool:
    return isinstance(version, int | float) and version > known


def check_version(version: object, known: int) -> None:
    if version is None:
        raise InvalidArgumentError("it has no version")
    if not isinstance(version, int | float):
        raise InvalidArgumentError(f"its version, {version!r:.40}, is not a number")
    if version != known:
        newer = "it is newer than this ACCL: " * is_newer(version, known)
        raise InvalidArgumentError(
            f"{newer}it has version {version!r:.40}, and this ACCL reads {known}"
        )
