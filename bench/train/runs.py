"""The runs of a training benchmark: each is a backend in one environment, in its own processes."""

import os
import statistics
from dataclasses import dataclass, field
from typing import Any, Literal

from accl._spawn.processes import Record
from accl.bench import nccl
from accl.bench.train.catalog import MODELS
from accl.bench.train.options import COMPILED_PEERS, PARTS, Case, Options

# Torch's backend that sends nothing. With it, a step is all compute.
SILENT = "fake"
WITH_PROFILE = "+ profile"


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
    tuned: dict[str, int | str] | None = None  # What tuning while training chose.
    notes: str | None = None  # What compile or recompute chose.
    peak_bytes: int | None = None  # Of GPU memory, in the timed steps.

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
    one_connection: bool = False
    tunes: bool = False
    parts: tuple[str, ...] = ()  # Of accl.train, or what a user of torch would do in their place.
    family: str | None = None  # Of the only models that it trains.
    outcomes: dict[Case, Outcome] = field(default_factory=dict)
    facts: Record = field(default_factory=dict)
    failure: str | None = None

    @property
    def is_lossy(self) -> bool:
        compression = (os.environ | self.setting).get("ACCL_COMPRESSION", "").strip().lower()
        compresses = self.backend == "accl" and compression not in ("", "none")
        return compresses or "lamb" in self.parts  # Another optimizer takes other steps.

    def cases(self, options: Options) -> list[Case]:
        return [
            case
            for case in options.cases
            if case.strategy == "ddp" or not self.only_ddp
            if self.family in (None, MODELS[case.model].family)
        ]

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
            runs.append(Run(name, backend, "other", _with_plugin(values)))
    if options.ablate in ("communication", "all"):
        runs += _features()
    if options.ablate in ("step", "all"):
        runs += _step_features(options)
    if options.accelerate:
        runs.append(Run("accelerated", "accl", "feature", parts=options.accelerate))
    return [run for run in runs if run.cases(options)]


def _peer(name: str) -> Run:
    if name in COMPILED_PEERS:
        return Run(name, "accl", "other", parts=("fused_optimizer", name))
    values = {"nccl-tuned": nccl.TUNED_SOCKETS, "nccl-plugin": {"NCCL_NET_PLUGIN": "accl"}}
    return Run(name, name.partition("-")[0], "other", _with_plugin(values.get(name, {})))


def _with_plugin(setting: dict[str, str]) -> dict[str, str]:
    """If it asks for ACCL's plugin, NCCL must fail rather than fall back to its own networks."""
    resolved = nccl.resolve(setting)
    return setting if resolved == setting else resolved | {"NCCL_NET": "ACCL"}


def _features() -> list[Run]:
    """Four that build on each other, then three for DDP that each build on the fourth."""
    given = {"ACCL_ALGO": "auto", "ACCL_AUTOTUNE": "0", "ACCL_COMPRESSION": "none"}
    plain = given | {"ACCL_PROFILE": "none"}
    powersgd = {"ACCL_COMPRESSION": "powersgd", "ACCL_POWERSGD_START": "2"}

    def feature(name: str, values: dict[str, str], **how: Any) -> Run:
        return Run(name, "accl", "feature", values, **how)

    return [
        feature("flat ring", plain | {"ACCL_ALGO": "ring"}, one_connection=True),
        feature("+ Hybrid+", plain, one_connection=True),
        feature("+ connections", plain),
        feature(WITH_PROFILE, given),
        feature("+ autotune", given, only_ddp=True, tunes=True),
        feature("or + bf16", given | {"ACCL_COMPRESSION": "bf16"}, only_ddp=True),
        feature("or + PowerSGD", given | powersgd, only_ddp=True),
    ]


def _step_features(options: Options) -> list[Run]:
    """Those that build on each other from `accl`, then three that each build on the first."""
    names = ("fused optimizer", "unpad", "balance", "diffusion", "compile", "O2")
    families = {"unpad": "sft", "balance": "sft", "diffusion": "dreambooth"}
    runs = [
        Run(f"+ {name}", "accl", "feature", parts=PARTS[: index + 1], family=families.get(name))
        for index, name in enumerate(names)
        if name != "balance" or options.ranks > 1
    ]
    others = {"checkpoint all": "checkpoint", "recompute half": "recompute", "Lamb": "lamb"}
    return runs + [
        Run(f"or + {name}", "accl", "feature", parts=(PARTS[0], part))
        for name, part in others.items()
    ]
