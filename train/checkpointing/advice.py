"""Chooses the blocks, and parts of blocks, to recompute, from what the ranks measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from accl._text import aligned, count
from accl.errors import InvalidArgumentError
from accl.sizes import format_bytes

MOST_ROWS = 12


class Profile(NamedTuple):
    """One rank's step, with every block checkpointed."""

    peaks: Any  # Bytes, in each span of the step.
    dropped: Any  # Bytes that checkpointing each block or part takes from each span.
    seconds: Any  # Of the forward passes of each.
    resting: int
    budget: int


class Option(NamedTuple):
    blocks: int
    peak: int  # Bytes.
    seconds: float  # Added to a step.


@dataclass(frozen=True)
class Advice:
    blocks: tuple[str, ...]  # The names of those that are recomputed, or of their parts.
    peak: int  # The predicted bytes at a step's fullest, weights included.
    seconds: float  # What recomputing adds to a step.
    memory: int  # The budget.
    resting: int  # The bytes that are held before a step begins.
    options: tuple[Option, ...]  # From no block to all that save memory.

    @property
    def fits(self) -> bool:
        return self.peak <= self.memory

    def check(self) -> None:
        if not self.fits:
            raise InvalidArgumentError(
                f"a step cannot fit in {format_bytes(max(self.memory, 0))}: the least that "
                f"recomputation can reach is {format_bytes(self.peak)} ({self.peak} bytes)"
            )

    def __str__(self) -> str:
        chosen = Option(len(self.blocks), self.peak, self.seconds)
        others = [option for option in self.options if option.peak != chosen.peak]
        shown = {chosen, *others[:: math.ceil(len(others) / MOST_ROWS) or 1], *others[-1:]}
        rows = [["modules", "peak", "added time", ""]]
        for option in sorted(shown, key=lambda each: -each.peak):
            note = "chosen" if option == chosen else "too large" * (option.peak > self.memory)
            time = f"{option.seconds * 1e3:.1f} ms"
            rows.append([str(option.blocks), format_bytes(option.peak), time, note])
        title = f"recompute: {count(chosen.blocks, 'module')}, for {format_bytes(self.memory)}"
        return "\n".join([title, *(f"  {line}" for line in aligned(rows, right=range(3)))])


def advise(
    names: Sequence[str],
    owners: Sequence[int],
    is_part: Sequence[bool],
    profiles: Sequence[Profile],
) -> Advice:
    """`owners` has the place of each one's block. If nothing fits, the lowest peak is chosen."""
    costs = _Costs(np.array(owners), np.array(is_part), profiles)
    budget = min(profile.budget for profile in profiles)
    path = costs.by_yield()
    options = [costs.option(chosen) for chosen in path]
    aim = max(budget, options[-1].peak)
    first = next(place for place, option in enumerate(options) if option.peak <= aim)
    chosen = path[first]
    # The last choice need only close the gap, and may make an earlier one needless.
    if first:
        endings = (costs.adding(path[first - 1], last) for last in range(len(names)))
        fitting = (each for each in endings if costs.option(each).peak <= aim)
        chosen = min(fitting, key=lambda each: costs.option(each).seconds)
    for unit in sorted(chosen, key=lambda unit: (-costs.seconds[unit], -unit)):
        if costs.option(chosen - {unit}).peak <= aim:
            chosen -= {unit}
    _, peak, added = costs.option(chosen)
    blocks = tuple(names[unit] for unit in sorted(chosen))
    resting = max(profile.resting for profile in profiles)
    return Advice(blocks, peak, added, budget, resting, tuple(options))


class _Costs:
    """Of any set of choices. Of one block, a set has some of the parts, or one other choice."""

    def __init__(self, owners: Any, is_part: Any, profiles: Sequence[Profile]):
        self._owners, self._is_part = owners, is_part
        self._dropped = np.concatenate([profile.dropped for profile in profiles])
        peaks = np.concatenate([profile.peaks for profile in profiles])
        self._unaided = peaks + self._dropped[:, np.unique(owners)].sum(axis=1)
        self.seconds = np.mean([profile.seconds for profile in profiles], axis=0)

    def option(self, chosen: frozenset[int]) -> Option:
        seconds = math.fsum(self.seconds[list(chosen)])
        return Option(len(chosen), int(self._peaks(chosen).max()), seconds)

    def adding(self, chosen: frozenset[int], unit: int) -> frozenset[int]:
        if self._owners[unit] in chosen:
            return chosen
        owners, is_part = self._owners, self._is_part
        return frozenset(
            other
            for other in chosen
            if owners[other] != owners[unit] or (is_part[other] and is_part[unit])
        ) | {unit}

    def by_yield(self) -> list[frozenset[int]]:
        """From none on, always adding what takes most from the fullest span, for its time.

        Among equals that is the earliest, whose activations are held the longest.
        """
        path: list[frozenset[int]] = [frozenset()]
        while True:
            chosen = list(path[-1])
            dropped = self._dropped[self._peaks(path[-1]).argmax()]
            savings, seconds = (self._gains(each, chosen) for each in (dropped, self.seconds))
            savings[chosen] = 0
            savings[np.isin(self._owners, chosen)] = 0
            yields = savings / np.maximum(seconds, 1e-9)
            if yields.max() <= 0:
                return path
            path.append(self.adding(path[-1], int(np.argmax(yields >= 0.98 * yields.max()))))

    def _gains(self, amounts: Any, chosen: list[int]) -> Any:
        """What each choice would add, less what it would replace."""
        of_parts, of_others = np.zeros((2, len(amounts)))
        for unit in chosen:
            (of_parts if self._is_part[unit] else of_others)[self._owners[unit]] += amounts[unit]
        return amounts - of_others[self._owners] - of_parts[self._owners] * ~self._is_part

    def _peaks(self, chosen: frozenset[int]) -> Any:
        return self._unaided - self._dropped[:, list(chosen)].sum(axis=1)
