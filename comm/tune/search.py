"""Spends a time budget on finding a rule for each collective and each doubling of the size."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from accl.tune.cells import SHORT_BYTES, Cell, share_of_first
from accl.tune.comparison import FEWEST_PAIRS, Comparison, OutOfTimeError, Verdict
from accl.tune.probe import Case, Stopwatch
from accl.tuning import (
    CONNECTIONS,
    LEAST_SLICE_BYTES,
    MOST_SLICE_BYTES,
    SOCKET_BUFFER_BYTES,
    Candidate,
    Rule,
    neighbours,
)

MOST_PASSES = 5
LONGEST_SAMPLE = 0.02


class Search:
    """All ranks run it in step: it decides by the stopwatch's answers alone."""

    def __init__(
        self, watch: Stopwatch, cells: list[Cell], deadline: float, report: Callable[[Case], None]
    ):
        self.watch = watch
        self.cells = cells
        self.deadline = deadline
        self.report = report
        self.uses_tcp = watch.candidates(cells[0].cases[0])[0].uses_tcp
        # A rate limiter lets a short burst through at any speed.
        self.least_sample = 0.003 if self.uses_tcp else 0.001
        self.tried_socket_buffers = False  # Whether choose_socket_buffer came to a conclusion.
        self._measured = self._measure_defaults()

    def run(self) -> None:
        for _ in range(MOST_PASSES):
            waiting = [cell for cell in self.cells if cell.calm_passes < 3]
            while waiting:
                share = share_of_first(waiting, self._left(), self.least_sample)
                cell = waiting.pop(0)
                if share:
                    with contextlib.suppress(OutOfTimeError):
                        self._improve(cell, share)

    def choose_socket_buffer(self) -> tuple[int, Verdict] | None:
        """One size serves all calls, since changing it takes new connections."""
        share = self._left() / 8
        # With its warm-ups a sample is three calls, and about 30 samples must fit.
        fitting = [cell for cell in self._measured if cell.seconds * 3 * 30 <= share]
        if not self.uses_tcp or not fitting or fitting[-1].message_bytes < SOCKET_BUFFER_BYTES[-1]:
            return None
        default = fitting[-1].default
        alternatives = [replace(default, socket_buffer_bytes=size) for size in SOCKET_BUFFER_BYTES]
        with contextlib.suppress(OutOfTimeError):
            comparison = self._open(fitting[-1], share / 120)
            comparison.warm_ups = 2 * comparison.calls
            comparison.deadline = min(self.deadline, self.watch.now + 1.5 * share)
            leader = comparison.race(default, alternatives, self.watch.now + share / 2)
            chosen = None
            if (
                leader.socket_buffer_bytes
                and (verdict := comparison.paired_test(default, leader)).won
            ):
                comparison.check(leader)
                chosen = leader.socket_buffer_bytes, verdict
            self.tried_socket_buffers = True
            return chosen
        return None

    def _left(self) -> float:
        return self.deadline - self.watch.now

    def _measure_defaults(self) -> list[Cell]:
        """Times one collective at rising sizes, since the model may be far off on this network."""
        measured = []
        with contextlib.suppress(OutOfTimeError):
            for cell in self.cells:
                if cell.default.collective != self.cells[0].default.collective:
                    break
                if cell.seconds * 100 > self._left():
                    break
                self._open(cell, self.least_sample)
                measured.append(cell)
        return measured

    def _open(self, cell: Cell, sample_seconds: float) -> Comparison:
        sample_seconds = min(max(sample_seconds, self.least_sample), LONGEST_SAMPLE)
        comparison = Comparison(
            self.watch, cell.cases[0], cell.seconds, sample_seconds, self.deadline
        )
        self.report(cell.cases[0])
        comparison.calibrate(cell.default)
        cell.seconds = comparison.seconds
        for other in self.cells:
            other.learn_from(cell)
        return comparison

    def _improve(self, cell: Cell, share: float) -> None:
        until = self.watch.now + share
        comparison = self._open(cell, share / 200)
        if cell.verdict is None:
            comparison.check(cell.default)
        # A proof may overrun the share: it is the only way to gain from the time spent.
        leader, is_whole = self._climb(cell, comparison, until - 2 * FEWEST_PAIRS * comparison.cost)
        if leader not in (cell.best, cell.default) and self._prove(cell, comparison, leader):
            cell.calm_passes = int(is_whole)
            return
        cell.calm_passes += is_whole
        cell.verdict = cell.verdict or Verdict(comparison.seconds, comparison.seconds, won=False)

    def _climb(self, cell: Cell, comparison: Comparison, until: float) -> tuple[Rule, bool]:
        """The leader, and whether there was time to try all its neighbours."""
        candidates = self.watch.candidates(comparison.case)
        # Once a search has found nothing more nearby, the next looks further.
        steps_from = partial(
            _steps, candidates=candidates, case=comparison.case, reach=1 + cell.calm_passes
        )
        leader, seen = cell.best, {cell.best}
        alternatives = [*self._hints(cell, candidates), *steps_from(leader)]
        while alternatives := [rule for rule in dict.fromkeys(alternatives) if rule not in seen]:
            # What an earlier pass had no time for comes first.
            alternatives.sort(key=cell.tried.__contains__)
            affordable = max(
                int((until - self.watch.now) / comparison.cost / 2), 2 * (len(seen) == 1)
            )
            if affordable < 1:
                return leader, False
            batch, alternatives = alternatives[:affordable], alternatives[affordable:]
            seen.update(batch)
            cell.tried.update(batch)
            if (winner := comparison.race(leader, batch, until)) != leader:
                leader, alternatives = winner, steps_from(winner)
        return leader, True

    def _hints(self, cell: Cell, candidates: Sequence[Candidate]) -> list[Rule]:
        """What won at the nearest sizes, and then for other collectives."""
        own = cell.default
        winners = sorted((one for one in self.cells if one.best != one.default), key=cell.distance)
        names = [one.algorithm for one in candidates[1:]]
        hints = [
            replace(
                own,
                algorithm=other.best.algorithm if other.best.algorithm in names else None,
                slice_bytes=other.best.slice_bytes,
                channels=other.best.channels,
                connections=other.best.connections,
            )
            for other in winners[:3]
        ]
        return [rule for rule in hints if rule != own]

    def _prove(self, cell: Cell, comparison: Comparison, alternative: Rule) -> bool:
        comparison.check(alternative)
        verdict = comparison.paired_test(cell.default, alternative)
        if not verdict.won:
            return False
        if cell.best != cell.default and not comparison.is_no_worse(cell.best, alternative):
            return False
        for case in cell.cases[1:]:
            expected = comparison.seconds * case.nbytes / comparison.case.nbytes
            other = Comparison(self.watch, case, expected, comparison.sample_seconds, self.deadline)
            other.calibrate(cell.default)
            if not other.is_no_worse(cell.default, alternative):
                return False
        cell.best, cell.verdict = alternative, verdict
        return True


def _steps(rule: Rule, candidates: Sequence[Candidate], case: Case, reach: int) -> list[Rule]:
    """The rule's neighbours and some longer strides, less those that would run the case alike."""
    own = next((one for one in candidates if one.algorithm == rule.algorithm), candidates[0])
    size = min(rule.slice_bytes or own.slice_bytes, case.nbytes)
    # From the slice that this case really has, which is at most its block.
    near = neighbours(rule, [replace(one, slice_bytes=size) for one in candidates], 3 * reach)
    level = 1 << round(math.log2(size))
    strides = [
        replace(rule, slice_bytes=stride)
        for stride in (level * 4, level // 4, level * 16, level // 16)
        if LEAST_SLICE_BYTES <= stride <= min(MOST_SLICE_BYTES, 2 * case.nbytes)
    ]
    if own.uses_tcp:
        strides += [replace(rule, connections=count) for count in (CONNECTIONS[0], CONNECTIONS[-2])]
    if reach > 1:  # Two knobs at once, since each may gain nothing without the other.
        sizes = {step.slice_bytes for step in (rule, *near, *strides)}
        strides += [
            replace(step, slice_bytes=other)
            for step in near
            if step.algorithm != rule.algorithm or step.channels != rule.channels
            for other in sorted(filter(None, sizes))
            if other <= case.nbytes
        ]

    def differs(step: Rule) -> bool:
        if step.algorithm != rule.algorithm:
            return True
        slices = math.ceil(case.nbytes / (step.slice_bytes or own.slice_bytes))
        depth = min(step.channels or own.channels, rule.channels or own.channels)
        return (
            (step.slice_bytes != rule.slice_bytes and (slices > 1 or size < case.nbytes))
            or (step.channels != rule.channels and (own.in_kernel or slices > depth))
            # Short messages are not striped over the data connections.
            or (step.connections != rule.connections and case.nbytes >= SHORT_BYTES)
        )

    usual = candidates[0].algorithm
    steps = (
        replace(one, algorithm=None) if one.algorithm == usual else one for one in near + strides
    )
    return list(filter(differs, steps))
