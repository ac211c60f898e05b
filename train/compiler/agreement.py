"""Ranks agree on a mode through the job's store, and never wait for each other to do so.

A collective would hang a pipeline, whose stages run in turn, or a model that one rank has alone.
Instead each rank posts its times and trains on eagerly. The first to find everybody's posts the
choice, which binds all.
"""

import collections
import json
import os
from dataclasses import asdict, dataclass
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

from accl.train import _models
from accl.train.compiler.modes import EAGER
from accl.train.compiler.search import Choice

LEAST_GAIN = 1.03  # A mode must beat eager mode by more than the noise in the times.
TIMEOUT_STEPS = 8  # After these, the ranks that have not posted are taken not to run this model.

_uses: collections.Counter[str] = collections.Counter()


@dataclass
class Report:
    rank: int
    seconds: dict[str, dict[str, float]]  # By kind of region, and mode.
    faults: list[str]


@dataclass
class Decision:
    choice: Choice
    seconds: dict[str, dict[str, float]]  # On the slowest rank.
    fault: str | None
    speaker: int  # The rank that says so.


class Agreement:
    def __init__(self, subject: str):
        """The ranks that make their n-th agreement on one subject make it together."""
        ddp = _models.running_ddp()
        group = ddp.process_group if ddp else dist.group.WORLD
        members = dist.get_process_group_ranks(group) if dist.is_initialized() else [0]
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self._size = len(members)
        self._steps = 0
        _uses[subject] += 1
        # Torchrun's store outlives a restart.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"accl.train/{attempt}/{members[0]}/{subject}/{_uses[subject]}"
        self._store: Any = (
            dist.distributed_c10d._get_default_store() if self._size > 1 else HashStore()
        )

    def first(self, name: str, proposal: Any) -> Any:
        """The proposal of whichever rank came first."""
        return json.loads(
            self._store.compare_set(f"{self._prefix}/{name}", "", json.dumps(proposal))
        )

    def post(self, report: Report) -> None:
        self._store.append(f"{self._prefix}/reports", json.dumps(asdict(report)) + "\n")

    def poll(self) -> Decision | None:
        """Once a step, after post()."""
        ddp = _models.running_ddp()
        # Without a reduction, one rank can be many steps ahead of another.
        self._steps += not ddp or ddp.require_backward_grad_sync
        lines = self._store.get(f"{self._prefix}/reports").splitlines()
        if len(lines) < self._size and self._steps < TIMEOUT_STEPS:
            return None
        proposal = decide([Report(**json.loads(line)) for line in lines])
        return Decision(**self.first("decision", asdict(proposal)))


def decide(reports: list[Report]) -> Decision:
    """A step is as slow as its slowest rank, and a mode that failed on any is out."""
    choice, slowest = {}, {}
    for kind in dict.fromkeys(kind for report in reports for kind in report.seconds):
        tables = [report.seconds.get(kind, {}) for report in reports]
        times = slowest[kind] = {
            mode: max(table[mode] for table in tables)
            for mode in tables[0]
            if all(mode in table for table in tables)
        }
        best = min(times, key=times.__getitem__, default=EAGER)
        choice[kind] = best if times and times[best] * LEAST_GAIN < times[EAGER] else EAGER
    faults = [
        fault + f" (on rank {report.rank})" * (len(reports) > 1)
        for report in sorted(reports, key=lambda report: report.rank)
        for fault in report.faults
    ]
    return Decision(choice, slowest, next(iter(faults), None), min(each.rank for each in reports))
