"""The training loop."""

import itertools
import time
from collections.abc import Collection
from typing import Any

import torch

from accl import train
from accl._text import count
from accl.bench.train import models
from accl.bench.train.options import Options
from accl.sizes import format_bytes

PHASES = ("forward", "backward", "optimizer")


class Steps:
    """Takes steps, and keeps their losses and times."""

    def __init__(
        self,
        options: Options,
        name: str,
        rank: int,
        device: torch.device,
        *parallel: Any,
        parts: Collection[str] = (),
    ):
        self.trainee = models.Trainee(options, name, device, *parallel, parts=parts)
        self.device = device
        self.dtype = models.DTYPES[options.precision]
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        batches = [
            {key: value.to(device) for key, value in batch.items()}
            for batch in models.batches(options, name, rank, "balance" in parts)
        ]
        self.batches = itertools.cycle(batches)
        self.advice = self._halve_activations(batches) if "recompute" in parts else None
        torch.manual_seed(models.seed_of(options, rank))
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.phases: list[list[float]] = []

    def take(self) -> None:
        batch, start = next(self.batches), time.perf_counter()
        marks = [self._mark()]
        loss = self._loss(batch)
        marks.append(self._mark())
        self.scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        marks.append(self._mark())
        self.scaler.step(self.trainee.optimizer)
        self.scaler.update()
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

    def notes(self) -> str | None:
        if self.advice:
            modules = count(len(self.advice.blocks), "module")
            return f"{modules}, for {format_bytes(self.advice.memory)}"
        if not (status := train.compile_status(self.trainee.model)):
            return None
        modes = " and ".join(sorted(set(status.modes.values()) or {"eager"}))
        why = f" ({status.reason})" if status.reason else ""
        return modes + " in blocks" * status.blocks + " with dynamic shapes" * status.dynamic + why

    def _loss(self, batch: models.Batch) -> torch.Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.trainee.loss(batch)

    def _halve_activations(self, batches: list[models.Batch]) -> train.Advice:
        largest = max(batches, key=lambda batch: sum(each.numel() for each in batch.values()))

        def step() -> None:
            self._loss(largest).backward()  # type: ignore[no-untyped-call]

        whole = train.recompute(self.trainee.model, step, 1 << 60)
        half = max((whole.resting + whole.peak) // 2, whole.options[-1].peak)
        return train.recompute(self.trainee.model, step, half)

    def _mark(self) -> Any:
        if self.device.type == "cpu":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event
