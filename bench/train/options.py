"""A training benchmark as a whole: its ranks and its cases."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from accl._spawn import netns
from accl.bench.train.catalog import MODELS
from accl.launcher import Launch

# Of accl.train. The first six together are "everything on".
PARTS = ("fused_optimizer", "unpad", "balance", "diffusion", "compile", "mixed_precision")
PARTS_APART = ("recompute", "lamb")
COMPILED_PEERS = {
    f"compile-{mode}": mode for mode in ("default", "reduce-overhead", "max-autotune")
}


class Case(NamedTuple):
    model: str
    strategy: str


@dataclass(frozen=True)
class Options:
    models: tuple[str, ...]
    strategies: tuple[str, ...]
    batch: int
    sequence: int | None
    image: int | None
    precision: str
    steps: int
    warmups: int
    seed: int
    device: str
    shard: int  # The ranks that hold one copy of the model under HSDP.
    against: tuple[str, ...]
    settings: tuple[tuple[str, dict[str, str]], ...]
    ablate: str | None  # "communication", "step" or "all".
    accelerate: tuple[str, ...]
    tuning_steps: int
    launch: Launch | None  # None if we start the processes.
    ranks: int
    netns: tuple[str, ...]
    wire_rate: float | None
    timeout: float
    json_file: Path | None
    plot_file: Path | None

    @functools.cached_property
    def cases(self) -> list[Case]:
        return [Case(model, strategy) for model in self.models for strategy in self.strategies]

    @functools.cached_property
    def hosts(self) -> list[int]:
        return netns.deal(self.ranks, self.netns)

    @property
    def times_the_step(self) -> bool:
        """Whether any run changes the compute. The others then start from torch's defaults."""
        compiles = not COMPILED_PEERS.keys().isdisjoint(self.against)
        return self.ablate in ("step", "all") or bool(self.accelerate) or compiles

    def extent(self, name: str) -> int:
        model = MODELS[name]
        return (self.image if model.takes_images else self.sequence) or model.extent
