"""Says what went wrong between ranks, by their numbers in the job."""

from collections.abc import Iterable, Sequence

from accl._ranks import name_ranks, ranks_by
from accl.errors import Error
from accl.horovod._engine.negotiation import Census, Flag
from accl.horovod._engine.request import Key
from accl.horovod.common.exceptions import HorovodInternalError

_MOST_NAMES = 5


def failure(message: str, ranks: Iterable[int] = ()) -> HorovodInternalError:
    error = HorovodInternalError(message)
    error.ranks = tuple(sorted(ranks))
    return error


def mismatch(census: Census, key: Key, members: Sequence[int]) -> HorovodInternalError:
    signatures = {members[rank]: signature for rank, signature in census.requests[key].items()}
    (usual, most), *others = ranks_by(signatures, lambda signature: signature).items()
    odd, ranks = others[0]
    message = f"{name_ranks(ranks)} {odd}, but {name_ranks(most)} {usual}"
    if str(odd) == str(usual):
        message += f" ({odd.memory} and {usual.memory} tensors do not mix)"
    return failure(message, (rank for _, ranks in others for rank in ranks))


def stall(census: Census, members: Sequence[int], seconds: float) -> HorovodInternalError:
    """Each request that some ranks lack. If there is none, a join is what they have not called."""
    names: dict[tuple[int, ...], list[str]] = {}
    for key in census.requests:
        if missing := census.missing(key):
            names.setdefault(tuple(members[rank] for rank in missing), []).append(str(key))
    if not names:
        names[tuple(members[rank] for rank in census.ranks_with(Flag.ACTIVE))] = ["join"]
    parts = []
    for ranks, calls in names.items():
        rest = f" and {len(calls) - _MOST_NAMES} more" if calls[_MOST_NAMES:] else ""
        parts.append(f"{name_ranks(ranks)} did not submit {', '.join(calls[:_MOST_NAMES])}{rest}")
    at_fault = {rank for ranks in names for rank in ranks}
    return failure(f"after {seconds:.3g} s, {'; '.join(parts)}", at_fault)


def departure(census: Census, members: Sequence[int]) -> HorovodInternalError:
    ranks = [members[rank] for rank in census.ranks_with(Flag.LEAVING)]
    return failure(f"{name_ranks(ranks)} called hvd.shutdown() or exited", ranks)


def breakdown(cause: BaseException, members: Sequence[int]) -> HorovodInternalError:
    """The core's errors number the ranks of a process set from 0."""
    if isinstance(cause, HorovodInternalError):
        return cause
    message = str(cause) if isinstance(cause, Error) else repr(cause)
    inside = cause.ranks if isinstance(cause, Error) else ()
    ranks = tuple(members[rank] for rank in inside)
    if ranks != inside:
        message += f" ({name_ranks(inside)} of this group: {name_ranks(ranks)} of the job)"
    error = failure(message, ranks)
    error.__cause__ = cause
    return error
