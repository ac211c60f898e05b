"""Writes results so that an interruption leaves the earlier file whole."""

import json
import os
from pathlib import Path

from accl.errors import InvalidArgumentError


def write(file: Path, data: bytes) -> None:
    try:
        if file.exists() and not file.is_file():  # A pipe or a device, which must stay one.
            file.write_bytes(data)
            return
        target = file.resolve()
        partial = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            partial.write_bytes(data)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {file}: {error.strerror}") from None


def write_json(file: Path, value: object) -> None:
    write(file, (json.dumps(value, indent=1) + "\n").encode())
