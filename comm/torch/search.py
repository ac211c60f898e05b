"""Looks for the fastest configuration when each measurement is noisy, and costs training steps.

It is pure, and uses only arithmetic that every machine rounds alike, so ranks that feed it the same
times reach the same choices.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Sequence
from statistics import median
from typing import Generic, TypeVar

Choice = TypeVar("Choice", bound=Hashable)

LEAST_GAIN = 0.02
PASSES = 4
DUEL_PAIRS = 8  # At a time. A duel that is still open goes on in the next pass.
FEWEST_PAIRS = 3
# Student's t at 0.5%, one-sided, from so many degrees of freedom on. It falls no further, because
# a long duel is tested many times.
THRESHOLDS = {2: 9.92, 3: 5.84, 4: 4.60, 5: 4.03, 6: 3.71, 7: 3.50, 8: 3.36, 9: 3.25}


class Search(Generic[Choice]):
    """Turns one knob at a time. A knob gives the alternatives to a choice.

    An alternative is given up only once its times rule out a gain. So noise makes the search take
    longer, and does not make it stop at what it has.
    """

    def __init__(self, start: Choice, knobs: Sequence[Callable[[Choice], list[Choice]]]) -> None:
        self.best = start
        self.speedup = 1.0  # Of `best` over `start`, from the duels that it won.
        self._knobs = knobs
        self._random = random.Random(0)
        self._left_behind: set[Choice] = set()
        # These three are of the present `best`: its times, and others' gains over it.
        self._held: list[float] = []
        self._gains: dict[Choice, list[float]] = defaultdict(list)
        self._duels: dict[Choice, list[float]] = defaultdict(list)
        self._jitters: list[float] = []  # How far each time of a `best` was from its last.

    def trials(self) -> Generator[Choice, float, None]:
        """Yields each choice to try, and must be sent the time that it took."""
        for _ in range(PASSES):
            for knob in self._knobs:
                while alternatives := [other for other in knob(self.best) if self._may_win(other)]:
                    holder = self.best
                    yield from self._challenge(alternatives)
                    if self.best == holder:
                        break

    def _may_win(self, other: Choice) -> bool:
        gains = self._gains[other] + self._duels[other]
        if not gains:
            return other not in self._left_behind
        return _mean(gains) + self._noise() / math.sqrt(len(gains)) >= LEAST_GAIN

    def _noise(self) -> float:
        """The standard deviation of one gain, by a measure that a rare stall does not move."""
        return 1.48 * median(self._jitters) if self._jitters else 0

    def _is_significant(self, gains: list[float]) -> bool:
        """A few pairs say little of their own spread, so the job's noise so far counts too."""
        pairs, mean, noise = len(gains), _mean(gains), self._noise()
        if pairs < FEWEST_PAIRS:
            return False
        borrowed = min(len(self._jitters) // 3, 8)
        freedom = pairs - 1 + borrowed
        squares = math.fsum((gain - mean) * (gain - mean) for gain in gains)
        variance = (squares + borrowed * noise * noise) / freedom
        threshold = min(value for fewest, value in THRESHOLDS.items() if freedom >= fewest)
        return mean >= threshold * math.sqrt(variance / pairs)

    def _round(self, others: list[Choice]) -> Generator[Choice, float, list[float]]:
        """Each one's gain. The order is shuffled, so no drift or period in the job helps one."""
        choices = [self.best, *others]
        seconds = [0.0] * len(choices)
        for index in sorted(range(len(choices)), key=lambda _: self._random.random()):
            seconds[index] = yield choices[index]
        self._jitters += [abs(_gain(last, seconds[0])) for last in self._held[-1:]]
        self._held.append(seconds[0])
        return [_gain(seconds[0], time) for time in seconds[1:]]

    def _challenge(self, alternatives: list[Choice]) -> Generator[Choice, float, None]:
        """Rounds name a challenger. Its luck there must not count, so it then duels afresh."""
        gains = yield from self._round(alternatives)
        for other, gain in zip(alternatives, gains, strict=True):
            self._gains[other].append(gain)
        challenger = max(alternatives, key=lambda one: _mean(self._gains[one] + self._duels[one]))
        duel = self._duels[challenger]
        if _mean(self._gains[challenger] + duel) < LEAST_GAIN:
            return
        for pair in range(DUEL_PAIRS):
            duel += yield from self._round([challenger])
            mean = _mean(duel)
            if pair >= 1 and mean < LEAST_GAIN:
                return
            if mean >= LEAST_GAIN and self._is_significant(duel):
                self._left_behind.add(self.best)
                self.best = challenger
                self.speedup *= (2 + mean) / (2 - mean)
                for of_last_best in (self._held, self._gains, self._duels):
                    of_last_best.clear()
                return


def _gain(old: float, new: float) -> float:
    return 2 * (old - new) / (old + new)


def _mean(gains: list[float]) -> float:
    return math.fsum(gains) / len(gains)
