"""Shows ACCL's record in torch's flight recorder, to which torch lets no other backend add."""

import functools
import json
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from accl import Error, _core, _files
from accl._text import log
from accl.diagnose import records, torch_format

SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
FILE_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
DEFAULT_SIZE = 2000  # Torch's.

_c10d: Any = torch._C._distributed_c10d


@functools.cache
def install() -> None:
    """Which of these functions there are depends on torch's version and build."""
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        if hasattr(_c10d, name):
            setattr(_c10d, name, _pickled(getattr(_c10d, name)))
        if hasattr(_c10d, f"{name}_json"):
            setattr(_c10d, f"{name}_json", _as_json(getattr(_c10d, f"{name}_json")))


def write_after_failure() -> None:
    """At exit, for a job that has asked for the recorder. The file is where torch's would be."""
    if not _variable(SIZE_VARIABLES) or not _size():
        return
    own = _own_records()
    if not any(member.error for record in own for member in record.members):
        return
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    prefix = _variable(FILE_VARIABLES) or cache / "torch" / "comm_lib_trace_rank_"
    try:
        dump = torch_format.convert(own, _size())
        _files.write_private(Path(f"{prefix}{own[0].rank}"), pickle.dumps(dump))
    except Error as error:
        log(str(error))


def _variable(names: tuple[str, ...]) -> str:
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def _size() -> int:
    text = _variable(SIZE_VARIABLES).strip()
    return int(text) if text.isdecimal() else DEFAULT_SIZE


def _own_records() -> list[records.Record]:
    return [records.parse(json.loads(text)) for text in _core.records()]


def _merged(theirs: Any, lists: bool | None, frames: bool | None, active: bool | None) -> Any:
    """As in torch, None stands for each flag's default."""
    if not _size():
        return theirs
    ours = torch_format.convert(_own_records(), _size())
    for table in ("pg_config", "pg_status"):
        theirs[table] = {**(theirs.get(table) or {}), **ours[table]}
    if lists is not False:
        entries = [entry for entry in ours["entries"] if not (active and entry["retired"])]
        if frames is False:
            for entry in entries:
                del entry["frames"]
        theirs["entries"] = [*(theirs.get("entries") or []), *entries]
    return theirs


def _pickled(dump: Callable[..., bytes]) -> Callable[..., bytes]:
    def dump_both(
        includeCollectives: bool | None = None,
        includeStackTraces: bool | None = None,
        onlyActive: bool | None = None,
        backend: str | None = None,
    ) -> bytes:
        flags = includeCollectives, includeStackTraces, onlyActive
        if backend is not None:  # Newer releases keep a recorder for each, and fill it.
            return dump(*flags, backend)
        return pickle.dumps(_merged(pickle.loads(dump(*flags)), *flags))

    return dump_both


def _as_json(dump: Callable[..., bytes]) -> Callable[..., bytes]:
    def dump_both(
        includeCollectives: bool | None = None,
        onlyActive: bool | None = None,
        backend: str | None = None,
    ) -> bytes:
        if backend is not None:
            return dump(includeCollectives, onlyActive, backend)
        theirs = json.loads(dump(includeCollectives, onlyActive))
        return json.dumps(_merged(theirs, includeCollectives, False, onlyActive)).encode()

    return dump_both
