"""The training loop."""

import itertools
import time
from typing import Any

import torch

from accl.bench.train import models
from accl.bench.train.options import Options

PHASES = ("forward", "backward", "optimizer")


class Steps:
    """Takes steps, and keeps their losses and times."""

    def __init__(
        self, options: Options, name: str, rank: int, device: torch.device, *parallel: Any
    ):
        self.trainee = models.Trainee(options, name, device, *parallel)
        self.device = device
        self.mixed = options.precision == "bf16"
        self.batches = itertools.cycle(
            {key: value.to(device) for key, value in batch.items()}
            for batch in models.batches(options, name, rank)
        )
        torch.manual_seed(models.seed_of(options, rank))
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.phases: list[list[float]] = []

    def take(self) -> None:
        batch, start = next(self.batches), time.perf_counter()
        marks = [self._mark()]
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed):
            loss = self.trainee.model(**batch).loss
        marks.append(self._mark())
        loss.backward()
        marks.append(self._mark())
        self.trainee.optimizer.step()
        self.trainee.optimizer.zero_grad()
        marks.append(self._mark())
        pairs = itertools.pairwise(marks)
        if self.device.type == "cuda":
            marks[-1].synchronize()
            self.phases.append([begin.elapsed_time(end) / 1e3 for begin, end in pairs])
        else:
            self.phases.append([end - begin for begin, end in pairs])
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(loss.item())

    def _mark(self) -> Any:
        if self.device.type == "cpu":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event
