"""A training benchmark as a whole: its ranks and its cases."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from accl._spawn import netns
from accl.bench.train.catalog import MODELS
from accl.launcher import Launch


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
    ablate: bool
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

    def extent(self, name: str) -> int:
        model = MODELS[name]
        return (self.image if model.family == "resnet" else self.sequence) or model.extent
