"""One rank's two allocations: what goes in them before a call, and what must be there after it."""

from collections.abc import Sequence

import numpy as np

from accl.bench.collectives import Trial
from accl.bench.libraries import Arguments, Bytes
from accl.bench.patterns import GUARD, POISON, make_rows

PAGE = 4096
COMPARED_AT_ONCE = 1 << 18  # Bytes. The comparison's temporary then stays in the cache.


class Workspace:
    def __init__(self, trials: Sequence[Trial], rank: int):
        self.rank = rank
        # Moves every pattern along at each fill, so that what an earlier call left in a library's
        # staging is not the right answer.
        self.shift = 0
        input_bytes = output_bytes = 0
        for trial in trials:
            layout, size = trial.layout(rank), trial.element.size
            input_bytes = max(input_bytes, 0 if trial.in_place else layout.input_count * size)
            output_bytes = max(output_bytes, (trial.extent(layout) + GUARD) * size)
        self.input = _allocate(input_bytes)
        self.output = _allocate(output_bytes)

    def arguments(self, trial: Trial) -> Arguments:
        layout, size = trial.layout(self.rank), trial.element.size
        source = self.output if trial.in_place else self.input
        return Arguments(
            trial,
            layout,
            source[layout.input_offset * size :][: layout.input_count * size],
            self.output[layout.output_offset * size :][: layout.output_count * size],
        )

    def fill(self, trial: Trial) -> None:
        """Poisons the output and writes the input."""
        self.shift += 1
        arguments = self.arguments(trial)
        self.output[: (trial.extent(arguments.layout) + GUARD) * trial.element.size] = POISON
        period, data = self._period(trial, self.rank, 0), arguments.input
        whole = len(data) // len(period) * len(period)
        data[:whole].reshape(-1, len(period))[:] = period
        data[whole:] = period[: len(data) - whole]

    def count_wrong(self, trial: Trial) -> int:
        arguments, size = self.arguments(trial), trial.element.size
        guard = self.output[trial.extent(arguments.layout) * size :][: GUARD * size]
        wrong = _count_differing(guard, np.full_like(guard, POISON), size)
        rest = arguments.output
        for row, phase, length in arguments.layout.expected:
            data, rest = rest[: length * size], rest[length * size :]
            period = self._period(trial, row, phase)
            expected = np.tile(period, min(len(data), COMPARED_AT_ONCE) // len(period) + 1)
            for start in range(0, len(data), len(expected)):
                piece = data[start : start + len(expected)]
                wrong += _count_differing(piece, expected[: len(piece)], size)
        return wrong

    def _period(self, trial: Trial, row: int, phase: int) -> Bytes:
        values: Bytes = make_rows(trial.pattern, trial.op, trial.ranks)[row]
        return np.roll(values, -(phase + self.shift) * trial.element.size)


def _allocate(size: int) -> Bytes:
    memory = np.empty(size + PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:size]


def _count_differing(data: Bytes, expected: Bytes, size: int) -> int:
    differs = data != expected
    return int(differs.reshape(-1, size).any(axis=1).sum()) if differs.any() else 0
