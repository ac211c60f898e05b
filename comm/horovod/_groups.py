"""The `groups` argument of the optimizers and the tape."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

from accl.errors import InvalidArgumentError

Groups = int | list[list[Any]] | None


def read_groups(groups: Groups, num_groups: int) -> Groups:
    if num_groups:
        warnings.warn("`num_groups` is deprecated: pass `groups`", DeprecationWarning, stacklevel=3)
        groups = num_groups if groups is None else groups
    if isinstance(groups, list):
        listed = [id(member) for group in groups for member in group]
        if len(set(listed)) < len(listed):
            raise InvalidArgumentError("a parameter may be in only one of the groups")
    elif groups is not None and not (isinstance(groups, int) and groups > 0):
        raise InvalidArgumentError(
            f"groups must be a number above 0 or a list of lists of parameters, not {groups!r}"
        )
    return groups


def partition(
    groups: int | list[list[Any]], identities: list[Any], identify: Callable[[Any], Any]
) -> list[list[int]]:
    """The places in `identities` that make up each group. What no list names is a group alone."""
    count = len(identities)
    if isinstance(groups, int):
        ends = [count * number // groups for number in range(groups + 1)]
        parts = [list(range(start, end)) for start, end in itertools.pairwise(ends)]
    else:
        places = {identity: place for place, identity in enumerate(identities)}
        parts = [
            [places.pop(key) for key in map(identify, group) if key in places] for group in groups
        ]
        parts += [[place] for place in places.values()]
    return [part for part in parts if part]
