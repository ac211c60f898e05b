"""Looks for the fastest configuration when each measurement is noisy, and costs training steps.

It is pure, and uses only arithmetic that every machine rounds alike, so ranks that feed it the same
times reach the same choices.
"""

import math
import random
from collections.abc import Callable, Generator, Sequence
from typing import Generic, TypeVar

Choice = TypeVar("Choice")

LEAST_GAIN = 0.02
PASSES = 2
# Student's t at 0.5%, one-sided, by the number of pairs.
THRESHOLDS = {4: 5.84, 5: 4.60, 6: 4.03, 7: 3.71, 8: 3.50, 9: 3.36, 10: 3.25}


class Search(Generic[Choice]):
    """Turns one knob at a time. A knob gives the alternatives to a choice."""

    def __init__(self, start: Choice, knobs: Sequence[Callable[[Choice], list[Choice]]]) -> None:
        self.best = start
        self.speedup = 1.0  # Of `best` over `start`, from the duels that it won.
        self._knobs = knobs
        self._random = random.Random(0)

    def trials(self) -> Generator[Choice, float, None]:
        """Yields each choice to try, and must be sent the time that it took."""
        beaten: list[Choice] = []
        for _ in range(PASSES):
            before = self.best
            for knob in self._knobs:
                while alternatives := [
                    alternative for alternative in knob(self.best) if alternative not in beaten
                ]:
                    holder = self.best
                    beaten += alternatives
                    yield from self._challenge(alternatives)
                    if self.best == holder:
                        break
                    beaten.append(holder)
            if self.best == before:
                return

    def _round(self, choices: list[Choice]) -> Generator[Choice, float, list[float]]:
        """In a shuffled order, so that neither a drift nor a period in the job favours one."""
        seconds = [0.0] * len(choices)
        for index in sorted(range(len(choices)), key=lambda _: self._random.random()):
            seconds[index] = yield choices[index]
        return seconds

    def _challenge(self, alternatives: list[Choice]) -> Generator[Choice, float, None]:
        """One round names a challenger. Its luck there must not count, so it then duels afresh."""
        held, *seconds = yield from self._round([self.best, *alternatives])
        if min(seconds) >= held:
            return
        challenger = alternatives[seconds.index(min(seconds))]
        gains: list[float] = []
        while len(gains) < max(THRESHOLDS):
            old, new = yield from self._round([self.best, challenger])
            gains.append(2 * (old - new) / (old + new))
            pairs = len(gains)
            mean = math.fsum(gains) / pairs
            if pairs >= 2 and mean < LEAST_GAIN:
                return
            if pairs not in THRESHOLDS:
                continue
            variance = math.fsum((gain - mean) * (gain - mean) for gain in gains) / (pairs - 1)
            if mean >= THRESHOLDS[pairs] * math.sqrt(variance / pairs):
                self.best = challenger
                self.speedup *= (2 + mean) / (2 - mean)
                return
