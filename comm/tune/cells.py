"""The calls that are tuned, and how a budget is shared among them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from accl.tune.comparison import Verdict
from accl.tune.probe import ITEM_BYTES, WHOLE_MESSAGE, Case, Stopwatch
from accl.tuning import Rule

# Training spends its time in these, so they come first and get most of the budget.
WEIGHTS = {"all_reduce": 8, "all_gather": 4, "reduce_scatter": 4, "all_to_all": 3, "broadcast": 2}
USUAL_BYTES = (4 << 10, 32 << 20)  # The first and last size, by default.
UPPER_END = 1.75  # Where in its doubling a rule is tried, besides the start.
SHORT_BYTES = 64 << 10  # Below this a call's time is all fixed cost.
FEWEST_SAMPLES = 36  # To try a few alternatives and prove one.


@dataclass(eq=False)
class Cell:
    """The calls that one rule covers. It is searched at the first case, and tried at the others."""

    cases: list[Case]
    message_bytes: int
    default: Rule
    best: Rule
    seconds: float  # Of a call by default: modelled, then guessed, then measured.
    guessed_from: tuple[bool, float] = (True, math.inf)  # Another collective, and how far away.
    verdict: Verdict | None = None  # None until it has been searched.
    calm_passes: int = 0  # Whole searches in a row that ended at `best`.
    tried: set[Rule] = field(default_factory=set)

    @property
    def worth(self) -> float:
        length = max(self.message_bytes / SHORT_BYTES, 1)
        return WEIGHTS.get(self.default.collective, 1) * math.pow(length, 0.75)

    def distance(self, other: "Cell") -> tuple[bool, float]:
        ratio = other.message_bytes / self.message_bytes
        return other.default.collective != self.default.collective, abs(math.log2(ratio))

    def learn_from(self, other: "Cell") -> None:
        """Guesses this cell's time from one that has been measured, if that is the nearest."""
        if (distance := self.distance(other)) <= self.guessed_from:
            lengths = [max(cell.message_bytes, SHORT_BYTES) for cell in (self, other)]
            self.seconds, self.guessed_from = other.seconds * lengths[0] / lengths[1], distance


def list_cells(
    watch: Stopwatch, collectives: Sequence[str], least_bytes: int, most_bytes: int
) -> list[Cell]:
    """The limits are on the whole message."""
    cells = []
    for name in sorted(collectives, key=lambda name: -WEIGHTS.get(name, 1)):
        blocks = 1 if name in WHOLE_MESSAGE else watch.size
        low, high = (max(limit // blocks, ITEM_BYTES) for limit in (least_bytes, most_bytes))
        sizes = [1 << power for power in range(low.bit_length() - 1, high.bit_length())]
        if name == "all_to_all":  # One rule serves all its sizes, even those beyond the limits.
            ends = [max(limit // blocks, ITEM_BYTES) for limit in USUAL_BYTES]
            ends = [1 << end.bit_length() - 1 for end in ends]
            groups = [(Rule(name, watch.cuda), [sizes[len(sizes) * 3 // 4], *sizes[::-3], *ends])]
        else:
            groups = [
                (Rule(name, watch.cuda, size, 2 * size - 1), [size, int(size * UPPER_END)])
                for size in sizes
            ]
        for rule, tried_at in groups:
            cases = [*dict.fromkeys(Case(name, size - size % ITEM_BYTES) for size in tried_at)]
            modelled = watch.candidates(cases[0])[0].seconds
            cells.append(Cell(cases, cases[0].nbytes * blocks, rule, rule, modelled))
    return cells


def capacity_for(collectives: Sequence[str], most_bytes: int, ranks: int) -> int:
    """The bytes that hold the longest message of `list_cells`."""
    nbytes = int(max(most_bytes, ITEM_BYTES * ranks) * UPPER_END)
    return max(nbytes, USUAL_BYTES[1]) if "all_to_all" in collectives else nbytes


def share_of_first(cells: Sequence[Cell], seconds: float, least_sample: float) -> float:
    """Its part of `seconds`: none, if those are better spent on the cells that follow."""
    samples = {cell: max(cell.seconds, least_sample) * 1.5 for cell in cells}
    chosen, spare = [], seconds
    for cell in sorted(cells, key=lambda cell: samples[cell] / cell.worth):
        if samples[cell] * FEWEST_SAMPLES <= spare:
            spare -= samples[cell] * FEWEST_SAMPLES
            chosen.append(cell)
    if cells[0] not in chosen:
        return 0
    # The rest goes by what a sample costs, and more of it to what matters.
    weights = {cell: samples[cell] * WEIGHTS.get(cell.default.collective, 1) for cell in chosen}
    return samples[cells[0]] * FEWEST_SAMPLES + spare * weights[cells[0]] / sum(weights.values())
