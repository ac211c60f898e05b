"""Keeps a choice of modes in the cache folder, for the next run of the same job."""

import contextlib
from pathlib import Path
from typing import Any

from accl import _files
from accl._ownership import FOLDER_MODE
from accl.errors import Error
from accl.torch.build import cache_dir
from accl.train.compiler.modes import EAGER, MODES
from accl.train.compiler.search import Known

VERSION = 1


def load(key: str) -> Known | None:
    """None for a file that is missing, damaged or of another version: trials will replace it."""
    try:
        stored = _files.parse_json(_files.read_text(_path(key), most_bytes=1 << 20))
    except Error:
        return None
    if not isinstance(stored, dict) or stored.get("version") != VERSION:
        return None
    choice: Any = stored.get("modes")
    is_valid = isinstance(choice, dict) and all(each in (EAGER, *MODES) for each in choice.values())
    return Known(choice, bool(stored.get("eager_masks"))) if is_valid else None


def save(key: str, known: Known) -> None:
    """A cache that cannot be written only costs the next run its trials."""
    with contextlib.suppress(OSError, Error):
        for folder in (cache_dir(), _path(key).parent):
            folder.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
        _files.write_json(_path(key), {"version": VERSION, **known._asdict()})


def _path(key: str) -> Path:
    return cache_dir() / "compile" / f"{key}.json"
