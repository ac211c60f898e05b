"""Groups ranks by what they have, and names them."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from accl.errors import MismatchError

MOST_RANKS = 4096  # In a group.
_MOST_RUNS = 16

_Item = TypeVar("_Item")
_Value = TypeVar("_Value", bound=Hashable)


def ranks_by(ranks: Mapping[int, _Item], key: Callable[[_Item], _Value]) -> dict[_Value, list[int]]:
    """The ranks that have each value, the commonest value first."""
    groups: dict[_Value, list[int]] = {}
    for rank in sorted(ranks):
        groups.setdefault(key(ranks[rank]), []).append(rank)
    return dict(sorted(groups.items(), key=lambda entry: -len(entry[1])))


def spans(ranks: Iterable[int]) -> str:
    """As "0-2, 5"."""
    grouped = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in grouped]
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MOST_RUNS])
    rest = sum(map(len, runs[_MOST_RUNS:]))
    return f"{text} and {rest} more" if rest else text


def name_ranks(ranks: Iterable[int]) -> str:
    listed = list(ranks)
    return f"{'rank' if len(listed) == 1 else 'ranks'} {spans(listed)}"


def check_alike(deeds: Iterable[str], global_ranks: Sequence[int] = range(MOST_RANKS)) -> None:
    """`deeds` says what each rank did. Raises if they differ, and blames the minority."""
    (usual, most), *others = ranks_by(dict(enumerate(deeds)), str).items()
    if others:
        odd, ranks = others[0]
        error = MismatchError(
            f"{name_ranks(global_ranks[rank] for rank in ranks)} {odd}, but "
            f"{name_ranks(global_ranks[rank] for rank in most)} {usual}; "
            "all ranks must pass the same"
        )
        error.ranks = tuple(sorted(rank for _, ranks in others for rank in ranks))
        error.global_ranks = tuple(sorted(global_ranks[rank] for rank in error.ranks))
        raise error
