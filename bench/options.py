"""A sweep as a whole: its ranks and its trials."""

import functools
from dataclasses import dataclass
from pathlib import Path

from accl._spawn.netns import deal
from accl.bench.collectives import Trial
from accl.bench.elements import Element
from accl.launcher import Launch

HALVES = ("out_of_place", "in_place")


@dataclass(frozen=True)
class Options:
    collective: str
    sizes: tuple[int, ...]
    elements: tuple[Element, ...]
    ops: tuple[str, ...]
    roots: tuple[int, ...]
    halves: tuple[str, ...]
    iterations: int
    seconds: float  # If not 0, `iterations` is only the most that a repeat may take.
    warmups: int
    repeats: int
    checks: int
    graph_launches: int
    grouped: int
    streams: int
    compression: str | None
    timeout: float
    device: str
    api: str
    launch: Launch | None  # None if we start the processes.
    processes: int
    threads: int
    against: tuple[str, ...]
    settings: tuple[tuple[str, dict[str, str]], ...]
    nccl_lib: Path | None
    mpi_folders: tuple[Path, ...]
    no_peer_access: bool
    registered: bool
    cublas: str | None  # For --matmul.
    netns: tuple[str, ...]
    wire_rate: float | None
    json_file: Path | None
    plot_file: Path | None

    @property
    def ranks(self) -> int:
        return self.processes * self.threads

    @functools.cached_property
    def hosts(self) -> list[int]:
        """Each rank's place in `netns`."""
        return deal(self.ranks, self.netns)

    @functools.cached_property
    def trials(self) -> list[Trial]:
        return [
            Trial(self.collective, self.ranks, size, element, op, root, half, self.compression)
            for element in self.elements
            for op in self.ops
            if element.takes(op)
            for root in self.roots
            for size in self.sizes
            for half in self.halves
        ]

    def counts_bytes(self, rank: int) -> bool:
        """Whether this is the rank that reads its host's interface counters."""
        return bool(self.netns) and self.hosts.index(self.hosts[rank]) == rank

    def settings_of(self, peer: str, built_in: list[dict[str, str]]) -> list[dict[str, str]]:
        return [values for name, values in self.settings if name == peer] or built_in
