"""The runs of a training benchmark: each is a backend in one environment, in its own processes."""

import os
import statistics
from dataclasses import dataclass, field
from typing import Literal

from accl._paths import lib_dir
from accl.bench.nccl import TUNED_SOCKETS
from accl.bench.results import Record
from accl.bench.train.options import Case, Options

# Torch's backend that sends nothing. With it, a step is all compute.
SILENT = "fake"


@dataclass(frozen=True)
class Outcome:
    """One model under one strategy, in one run."""

    parameters: int
    steps: list[list[float]]  # Seconds, for each rank and timed step.
    phases: dict[str, float]  # Rank 0's median seconds.
    losses: list[float]  # The mean over the ranks, from the first untimed step on.
    copies_agree: bool  # Whether ranks that hold the same weights ended with the same values.
    sent: float  # Bytes a step, from the busiest host.
    alone: float | None  # Seconds a step for one rank of the bare model, while the others idle.

    @property
    def seconds(self) -> float:
        return max(map(statistics.median, self.steps))


@dataclass
class Run:
    name: str
    backend: str
    role: Literal["compute", "ours", "feature", "other"]
    setting: dict[str, str] = field(default_factory=dict)
    only_ddp: bool = False
    outcomes: dict[Case, Outcome] = field(default_factory=dict)
    facts: Record = field(default_factory=dict)
    failure: str | None = None

    @property
    def is_lossy(self) -> bool:
        compression = (os.environ | self.setting).get("ACCL_COMPRESSION", "").strip().lower()
        return self.backend == "accl" and compression not in ("", "none")

    def cases(self, options: Options) -> list[Case]:
        return [case for case in options.cases if case.strategy == "ddp" or not self.only_ddp]

    def take(self, record: Record) -> None:
        self.facts = record.get("facts", self.facts)
        if "case" in record:
            self.outcomes[Case(*record["case"])] = Outcome(**record["outcome"])


def plan(options: Options) -> list[Run]:
    """The run without communication comes first, and ACCL as it is set up comes second."""
    runs = [Run("compute", SILENT, "compute"), Run("accl", "accl", "ours")]
    runs += [_peer(name) for name in options.against]
    for backend, values in options.settings:
        name = " ".join([backend, *(f"{name}={value}" for name, value in values.items())])
        if all(name != run.name for run in runs):
            runs.append(Run(name, backend, "other", values))
    if options.ablate:
        runs += _features()
    return [run for run in runs if run.cases(options)]


def _peer(name: str) -> Run:
    plugin = {"NCCL_NET_PLUGIN": str(lib_dir() / "libnccl-net-accl.so"), "NCCL_NET": "ACCL"}
    values = {"nccl-tuned": TUNED_SOCKETS, "nccl-plugin": plugin}.get(name, {})
    return Run(name, name.partition("-")[0], "other", values)


def _features() -> list[Run]:
    """Each run keeps what those before it turned on, unless it sets the same variable."""
    changes = {
        "flat ring": {"ACCL_ALGO": "ring"},
        "+ Hybrid+": {"ACCL_ALGO": "auto"},
    }
    runs, values = [], dict[str, str]()
    for name, change in changes.items():
        values = values | change
        runs.append(Run(name, "accl", "feature", values))
    return runs
