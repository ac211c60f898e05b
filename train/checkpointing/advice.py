"""Chooses the blocks to recompute, from what the ranks measured."""

import math
from collections.abc import Collection, Sequence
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
    dropped: Any  # Bytes that each block would add to each span, if it were not checkpointed.
    seconds: Any  # Of each block's forward passes.
    resting: int
    budget: int


class Option(NamedTuple):
    blocks: int
    peak: int  # Bytes.
    seconds: float  # Added to a step.


@dataclass(frozen=True)
class Advice:
    blocks: tuple[str, ...]  # The names of those that are recomputed.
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
        others = [option for option in self.options if option.blocks != chosen.blocks]
        shown = {chosen, *others[:: math.ceil(len(others) / MOST_ROWS) or 1], *others[-1:]}
        rows = [["blocks", "peak", "added time", ""]]
        for option in sorted(shown):
            note = "chosen" if option == chosen else "too large" * (option.peak > self.memory)
            time = f"{option.seconds * 1e3:.1f} ms"
            rows.append([str(option.blocks), format_bytes(option.peak), time, note])
        title = f"recompute: {count(chosen.blocks, 'block')}, for {format_bytes(self.memory)}"
        return "\n".join([title, *(f"  {line}" for line in aligned(rows, right=range(3)))])


def advise(names: Sequence[str], profiles: Sequence[Profile]) -> Advice:
    """If nothing fits, the choice with the lowest peak."""
    dropped = np.concatenate([profile.dropped for profile in profiles])
    unaided = np.concatenate([profile.peaks for profile in profiles]) + dropped.sum(axis=1)
    seconds = np.maximum(np.mean([profile.seconds for profile in profiles], axis=0), 1e-9)
    budget = min(profile.budget for profile in profiles)

    def option(blocks: Collection[int]) -> Option:
        peak = (unaided - dropped[:, list(blocks)].sum(axis=1)).max()
        return Option(len(blocks), int(peak), float(seconds[list(blocks)].sum()))

    order = _by_yield(unaided, dropped, seconds)
    options = [option(order[:length]) for length in range(len(order) + 1)]
    aim = max(budget, options[-1].peak)
    chosen = order[: next(each.blocks for each in options if each.peak <= aim)]
    # The last block need only close the gap, and may make an earlier one needless.
    if chosen:
        endings = ([*chosen[:-1], last] for last in order[len(chosen) - 1 :])
        fitting = (blocks for blocks in endings if option(blocks).peak <= aim)
        chosen = min(fitting, key=lambda blocks: option(blocks).seconds)
    for block in sorted(chosen, key=lambda block: -seconds[block]):
        if option(fewer := [other for other in chosen if other != block]).peak <= aim:
            chosen = fewer
    _, peak, added = option(chosen)
    blocks = tuple(names[block] for block in sorted(chosen))
    resting = max(profile.resting for profile in profiles)
    return Advice(blocks, peak, added, budget, resting, tuple(options))


def _by_yield(peaks: Any, dropped: Any, seconds: Any) -> list[int]:
    """Next is always the block that takes most from the fullest span, for its time.

    Among equals it is the earliest, whose activations are held the longest.
    """
    order: list[int] = []
    while True:
        savings = dropped[peaks.argmax()] / seconds
        savings[order] = 0
        if savings.max() <= 0:
            return order
        order.append(int(np.argmax(savings >= 0.98 * savings.max())))
        peaks = peaks - dropped[:, order[-1]]
