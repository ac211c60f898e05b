"""What a rank's process holds."""

import contextlib
import ctypes
import gc
import re
from pathlib import Path
from typing import NamedTuple

MOST_HELPERS = 7


class Usage(NamedTuple):
    heap_kib: int
    shared_kib: int  # Mapped, whether touched or not.
    sockets: int
    other_descriptors: int
    threads: int


class _HeapInfo(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (
        ("first", ctypes.c_size_t * 4),
        ("hblkhd", ctypes.c_size_t),
        ("middle", ctypes.c_size_t * 2),
        ("uordblks", ctypes.c_size_t),
        ("last", ctypes.c_size_t * 2),
    )


def _count_threads(process: Path) -> int:
    """But for one pool's helpers, which start whenever the load first calls for them."""
    names = []
    for thread in (process / "task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names.append((thread / "comm").read_bytes())
    return len(names) - min(names.count(b"accl-helper\n"), MOST_HELPERS)


def measure() -> Usage:
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _HeapInfo
    heap = mallinfo2()
    process = Path("/proc/self")
    mappings = re.findall(r"^(\w+)-(\w+) .*memfd:", (process / "maps").read_text(), re.MULTILINE)
    are_sockets = [entry.is_socket() for entry in (process / "fd").iterdir()]
    return Usage(
        (heap.uordblks + heap.hblkhd) >> 10,
        sum(int(end, 16) - int(start, 16) for start, end in mappings) >> 10,
        sum(are_sockets),
        are_sockets.count(False),
        _count_threads(process),
    )


def growth(earlier: list[Usage], later: list[Usage]) -> Usage:
    """How far the least of the later samples is above the most of the earlier ones."""
    most, least = map(max, zip(*earlier, strict=True)), map(min, zip(*later, strict=True))
    return Usage(*(max(0, after - before) for before, after in zip(most, least, strict=True)))


def worst(growths: list[Usage]) -> Usage:
    return Usage(*map(max, zip(*growths, strict=True)))


def check(grown: Usage, allowed: Usage) -> None:
    if any(amount > limit for amount, limit in zip(grown, allowed, strict=True)):
        raise AssertionError(f"a rank grew by {grown}, where {allowed} is allowed")
