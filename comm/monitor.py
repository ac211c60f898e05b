"""What this process's ranks have done, and who is behind."""

import json
import math
import sys
from typing import Any, Literal, TypedDict

from accl import _call_sites, _core

_call_sites.start_recording()

# In seconds: the most that a call in each of a `latency` list's buckets took.
LATENCY_BOUNDS = (*(2**power / 1e6 for power in range(_core.LATENCY_BUCKETS - 1)), math.inf)


class CallStats(TypedDict):
    group: str
    operation: str
    memory: Literal["host", "cuda"]
    calls: int
    bytes: int
    seconds: float
    failures: int
    latency: list[int]


class PeerStats(TypedDict):
    rank: int
    host: str
    collective_wait_seconds: float
    transfer_wait_seconds: float
    sent_bytes: int
    received_bytes: int
    saved_bytes: int
    reconnects: int
    link_bytes: int
    link_seconds: float


class Stats(TypedDict):
    rank: int | None
    open_groups: int
    oldest_call_seconds: float
    calls: list[CallStats]
    peers: list[PeerStats]


def stats() -> Stats:
    """Totals since the process started, over all its groups, closed ones and torch's too.

    It is local, any thread may call it, and the result can be written as JSON.
    """
    return _core.stats()


def dump(*, quiet: bool = False) -> list[dict[str, Any]]:
    """Prints who is behind in each open group, and this rank's last operations, on standard error.

    It asks the other ranks, but needs no call from their programs, and any thread may call it.
    Returns the whole record of each rank in this process, as ACCL_DUMP_DIR gets it.
    """
    records = []
    for text, record in _core.dump():
        if not quiet:
            sys.stderr.write(text.decode(errors="replace"))
        records.append(json.loads(record))
    return records
