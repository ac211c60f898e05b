"""What messages and records call a process group and its ranks."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

import accl_torch_autoload

# Torch renumbers the ranks when the default group shrinks. A launcher's logs do not, nor do ours.
_first_numbers: "weakref.WeakKeyDictionary[Any, list[int]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Names:
    group: str
    ranks: list[int]  # For messages.
    are_global: bool = True  # If not, the core works the global ranks out.


def of_new_group(name: str, size: int, members: Sequence[int]) -> Names:
    """`name` is torch's, which is mostly a number. `members` is empty for the default group."""
    if not members:
        return Names("world", list(range(size)))
    description = getattr(accl_torch_autoload.new_group, "description", None)
    is_described = description not in (None, "", "undefined")
    return Names(str(description) if is_described else name, global_ranks(members))


def global_ranks(members: Sequence[int]) -> list[int]:
    """For ranks of the default group."""
    numbers = _first_numbers.get(dist.group.WORLD) if dist.is_initialized() else None
    return [numbers[rank] for rank in members] if numbers else list(members)


def keep_global_ranks(default_group: Any, numbers: list[int]) -> None:
    _first_numbers[default_group] = numbers
