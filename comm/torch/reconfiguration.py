"""Has the ranks of torch's `reconfigure` meet. A handle names one process's backend for good."""

import collections
import hashlib
import re
import secrets
from collections.abc import Collection
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import DistBackendError

from accl.torch import backend
from accl.torch.names import Names

_HANDLE = re.compile(r"accl:(\d{1,9}):[0-9a-f]{16}")


def new_handle(global_rank: int) -> str:
    return f"accl:{global_rank}:{secrets.token_hex(8)}"


def join(
    store: Store,
    name: str,
    own: str,
    uuid: int,
    handles: Collection[str],
    timeout: timedelta,
    like_gloo: bool,
) -> Any:
    """A backend of the handles' owners. A list gives their order, and a set leaves it to us."""
    if timeout <= timedelta(0):
        raise DistBackendError(f"ACCL: reconfigure needs a timeout above 0, not {timeout}")
    members = [(_global_rank(handle), handle) for handle in handles]
    if isinstance(handles, set):
        members.sort()
    ranks, ordered = [rank for rank, _ in members], [handle for _, handle in members]
    if repeated := [one for one, count in collections.Counter(ordered).items() if count > 1]:
        raise DistBackendError(f"ACCL: reconfigure was given the handle {repeated[0]} twice")
    if own not in ordered:
        raise DistBackendError(
            f"ACCL: this rank's own handle, {own}, is not among the {len(ordered)} that "
            "reconfigure was given. A rank that is left out makes no call"
        )
    # Ranks that disagree about the members must never meet.
    digest = hashlib.sha256(" ".join(ordered).encode()).hexdigest()[:16]
    place = PrefixStore(f"reconfigure/{uuid}/{digest}", store)
    are_global = len(set(ranks)) == len(ranks)  # Not if they have come from several jobs.
    names = Names(f"{name}/{uuid}", ranks if are_global else list(range(len(ranks))), are_global)
    try:
        return backend.join_group(
            place, ordered.index(own), names, timeout, like_gloo, outlives_failure=True
        )
    except DistBackendError as error:
        if "timed out" in str(error):
            error.args = (
                f"{error}. All ranks must pass reconfigure the same uuid and handles, and must "
                "have been given the same store",
            )
        raise


def _global_rank(handle: str) -> int:
    if not (match := _HANDLE.fullmatch(handle)):
        raise DistBackendError(
            f"ACCL: {handle[:80]!r} is not the reconfigure handle of an ACCL group"
        )
    return int(match[1])
