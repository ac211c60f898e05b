"""What each collective's sizes mean, where its buffers lie, and what it must leave in them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from accl import tuning
from accl.bench.elements import Element, narrowed

COLLECTIVES = (*tuning.COLLECTIVES, "all_to_all_v", "sendrecv", "barrier")
REDUCING = ("all_reduce", "reduce_scatter", "reduce")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
IN_BLOCKS = ("all_gather", "reduce_scatter", "gather", "scatter", "all_to_all")
NEVER_IN_PLACE = ("all_to_all_v", "sendrecv")


class Segment(NamedTuple):
    """`length` elements of a pattern's row, from element `phase` on."""

    row: int  # A rank's input, or their reduction if it is the number of ranks.
    phase: int
    length: int


@dataclass(frozen=True)
class Layout:
    """One rank's buffers, in elements. In place, both lie in the output's allocation."""

    input_offset: int
    input_count: int
    output_offset: int
    output_count: int
    expected: list[Segment]  # Back to back. Empty where the output is not defined.
    send_counts: list[int] = field(default_factory=list)
    receive_counts: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Trial:
    """Half a row of the table."""

    collective: str
    ranks: int
    asked_bytes: int
    element: Element
    op: str
    root: int  # -1 if the collective has none.
    half: str  # "out_of_place" or "in_place".
    compression: str | None = None  # ACCL's. Its peers get the same inputs, and send them whole.

    @property
    def pattern(self) -> Element:
        """What the inputs are made for."""
        return narrowed(self.element, self.compression)

    @property
    def in_place(self) -> bool:
        return self.half == "in_place" and self.collective not in NEVER_IN_PLACE

    @property
    def count(self) -> int:
        """The table's count: a block's, where there is an equal one for each rank."""
        count = self.asked_bytes // self.element.size
        if self.collective in IN_BLOCKS:
            aligned = 16 // self.element.size
            return count // self.ranks // aligned * aligned
        if self.collective == "all_to_all_v":
            return count // self._shares * self._shares
        return count

    @property
    def bytes(self) -> int:
        """The table's size: that of the larger buffer."""
        return self.count * self.element.size * (self.ranks if self.collective in IN_BLOCKS else 1)

    @property
    def bus_factor(self) -> float:
        others = (self.ranks - 1) / self.ranks
        if self.collective == "all_to_all_v":
            return 1 - 1 / self._shares
        if self.collective == "all_reduce":
            return 2 * others
        return others if self.collective in IN_BLOCKS else 1.0

    @property
    def _shares(self) -> int:
        return self.ranks * (self.ranks + 1) // 2

    def block(self, source: int, target: int) -> int:
        """How many elements one rank sends another in an all-to-all."""
        if self.collective == "all_to_all":
            return self.count
        return self.count // self._shares * (1 + (target - source) % self.ranks)

    def layout(self, rank: int) -> Layout:
        count, ranks, is_root = self.count, range(self.ranks), rank == self.root
        whole, reduced = count * self.ranks, self.ranks
        own = rank * count if self.in_place else 0
        match self.collective:
            case "all_reduce" | "reduce":
                defined = is_root or self.collective == "all_reduce"
                return Layout(0, count, 0, count, [Segment(reduced, 0, count)] if defined else [])
            case "broadcast":
                return Layout(0, count, 0, count, [Segment(self.root, 0, count)])
            case "sendrecv":
                return Layout(0, count, 0, count, [Segment((rank - 1) % self.ranks, 0, count)])
            case "all_gather" | "gather":
                if not (is_root or self.collective == "all_gather"):
                    return Layout(own, count, 0, 0, [])
                return Layout(own, count, 0, whole, [Segment(peer, 0, count) for peer in ranks])
            case "reduce_scatter":
                return Layout(0, whole, own, count, [Segment(reduced, rank * count, count)])
            case "scatter":
                mine = Segment(self.root, rank * count, count)
                return Layout(0, whole if is_root else 0, own, count, [mine])
            case "all_to_all":
                blocks = [Segment(peer, rank * count, count) for peer in ranks]
                return Layout(0, whole, 0, whole, blocks)
            case "all_to_all_v":
                sends = [self.block(rank, peer) for peer in ranks]
                receives = [self.block(peer, rank) for peer in ranks]
                starts = [sum(self.block(peer, lower) for lower in range(rank)) for peer in ranks]
                blocks = [Segment(peer, starts[peer], receives[peer]) for peer in ranks]
                return Layout(0, count, 0, count, blocks, sends, receives)
        # NCCL's barrier is an allreduce, and needs an element to work on.
        return Layout(0, 0, 0, 1, [])

    def extent(self, layout: Layout) -> int:
        """How many elements of the output's allocation are in use."""
        input_end = layout.input_offset + layout.input_count if self.in_place else 0
        return max(input_end, layout.output_offset + layout.output_count)
