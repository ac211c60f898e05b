"""Compares rules on one call, in ways that noise does not decide.

Alternatives are timed in turn and in shuffled order, so that a slow spell hits them all. A search
picks its winner from many, and so flatters it: only `paired_test`, on fresh samples, can replace
the default.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from accl.tune.probe import Case, Stopwatch
from accl.tuning import Rule

LEAST_GAIN = 1.03  # Less is not worth a rule.
# After each round of a race, how far behind the leader a rule may be, and how many may stay.
CUTS = ((1.3, 6), (1.12, 4), (1.06, 3), (1.04, 2), (1.0, 1))
FEWEST_PAIRS = 7  # A clean sweep of these happens by luck once in 128 paired tests.
MOST_PAIRS = 21
LUCK = 0.01
# A rule that has not been tried may be this many times slower than the default.
SURPRISE = 4


class OutOfTimeError(Exception):
    """The next sample might end after the deadline."""


@dataclass(frozen=True)
class Verdict:
    before: float  # Seconds a call.
    after: float
    won: bool


def by_luck(wins: int, pairs: int) -> float:
    """How often one of two equals would win so many: the sign test."""
    return sum(math.comb(pairs, count) for count in range(wins, pairs + 1)) / (1 << pairs)


class Comparison:
    """`expected` is a guess at a call's seconds, and a sample lasts about `sample_seconds`."""

    def __init__(
        self, watch: Stopwatch, case: Case, expected: float, sample_seconds: float, deadline: float
    ):
        self.watch = watch
        self.case = case
        self.seconds = expected
        self.sample_seconds = sample_seconds
        self.deadline = deadline
        self.warm_ups = 1
        self._order = random.Random(case.nbytes)  # The same on all ranks.

    @property
    def calls(self) -> int:
        return max(1, round(self.sample_seconds / self.seconds))

    @property
    def cost(self) -> float:
        """Of a sample."""
        return (self.calls + self.warm_ups) * self.seconds

    def calibrate(self, default: Rule) -> None:
        self._make_sure_of(self.seconds * SURPRISE)
        self.seconds = self.watch.time(self.case, [default], 1, 1)
        if self.calls > 1:
            self.seconds = self.sample(default)
        # What one long call leaves behind is too little to change the next.
        self.warm_ups = int(self.seconds < 4 * self.sample_seconds)

    def sample(self, rule: Rule) -> float:
        self._make_sure_of(self.cost * SURPRISE)
        return self.watch.time(self.case, [rule], self.calls, self.warm_ups)

    def check(self, rule: Rule) -> None:
        self._make_sure_of(self.seconds * SURPRISE)
        self.watch.check(self.case, [rule])

    def race(self, holder: Rule, alternatives: Sequence[Rule], until: float) -> Rule:
        """The quickest, as far as can be told by `until`. In doubt, the holder."""
        times: dict[Rule, list[float]] = {rule: [] for rule in (holder, *alternatives)}
        # Noise only ever adds time, so of a few samples the lower ones say most.
        score = {holder: 0.0}
        for margin, most in CUTS:
            for rule in self._shuffled(list(times)):
                times[rule].append(self.sample(rule))
            score = {rule: _lower_mean(samples) for rule, samples in times.items()}
            limit = min(score.values()) * margin
            ahead = [rule for rule in sorted(score, key=score.__getitem__) if score[rule] <= limit]
            times = {rule: times[rule] for rule in (holder, *ahead[:most])}
            if len(times) == 1 or self.watch.now + len(times) * self.cost > until:
                break
        leader = min(score, key=score.__getitem__)
        return leader if score[leader] * 1.015 < score[holder] else holder

    def paired_test(self, default: Rule, alternative: Rule) -> Verdict:
        """Times pairs until the alternative has clearly won, or no longer can."""
        pairs: list[tuple[float, float]] = []
        while True:
            pairs.append(self._pair(default, alternative))
            gain = median(before / after for before, after in pairs)
            # Counting only clear wins keeps an alternative that is steadily 1% ahead from passing.
            wins = sum(before > after * 1.01 for before, after in pairs)
            won = gain >= LEAST_GAIN and by_luck(wins, len(pairs)) <= LUCK
            hopeless = by_luck(wins + MOST_PAIRS - len(pairs), MOST_PAIRS) > LUCK
            level = len(pairs) >= FEWEST_PAIRS - 2 and gain < 1.015
            if won or hopeless or level or len(pairs) == MOST_PAIRS:
                before = median(pair[0] for pair in pairs)
                return Verdict(before, before / gain if won else before, won)

    def is_no_worse(self, default: Rule, alternative: Rule) -> bool:
        """For an alternative that has won at another size."""
        ratios: list[float] = []
        while len(ratios) < FEWEST_PAIRS and (len(ratios) < 3 or min(ratios) < 1):
            before, after = self._pair(default, alternative)
            ratios.append(before / after)
        return median(ratios) >= 1

    def _pair(self, first: Rule, second: Rule) -> tuple[float, float]:
        times = {rule: self.sample(rule) for rule in self._shuffled([first, second])}
        return times[first], times[second]

    def _shuffled(self, rules: list[Rule]) -> list[Rule]:
        return self._order.sample(rules, len(rules))

    def _make_sure_of(self, seconds: float) -> None:
        if self.watch.now + seconds > self.deadline:
            raise OutOfTimeError


def _lower_mean(samples: Sequence[float]) -> float:
    lower = sorted(samples)[: (len(samples) + 2) // 2]
    return sum(lower) / len(lower)
