"""One rank of one run: it trains each case in turn, and times the steps."""

import functools
import gc
import importlib
import os
import statistics
from collections.abc import Callable
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import accl
from accl._spawn import netns
from accl._spawn.processes import Record
from accl.bench.torch_job import TorchJob
from accl.bench.train.options import Case, Options
from accl.bench.train.runs import SILENT, Outcome, Run
from accl.bench.train.steps import PHASES, Steps
from accl.errors import UnsupportedError
from accl.launcher import Launch
from accl.torch import autotune, autotune_status
from accl.tuning import COLLECTIVES, Rule

# Compilers have then chosen a mode and recorded their graphs, and every batch has come up twice.
SETTLING_STEPS = 10


class Rank:
    def __init__(
        self,
        options: Options,
        run: Run,
        launch: Launch,
        store: Store,
        send: Callable[[Record], None],
    ):
        self.options, self.run, self.launch, self.send = options, run, launch, send
        self.job = TorchJob(store, launch)
        self.device = _choose_device(options, launch)
        self.rules: list[Rule] = []  # The profile's.
        self.mesh = functools.cache(self._make_mesh)
        self.alone = functools.cache(self._time_alone)

    def train(self) -> None:
        self.send({"facts": self._join()})
        for case in self.run.cases(self.options):
            self.send({"case": case, "outcome": asdict(self._measure(case))})
            gc.collect()  # A wrapped model refers to itself, and the next needs its memory.
        self.job.exchange(None)
        dist.destroy_process_group()

    def _join(self) -> Record:
        backend = self.run.backend
        sharing = self.job.count_sharing(self.device)
        if backend == SILENT:
            importlib.import_module("torch.testing._internal.distributed.fake_pg")
        self.job.init_process_group(backend, sharing, timedelta(seconds=self.options.timeout))
        versions = {"torch": str(torch.__version__)}
        if backend == "accl":
            versions["accl"] = accl.__version__
            dist.all_reduce(torch.zeros(1, device=self.device))  # CUDA rules load with this.
            self.rules = self._backend(dist.group.WORLD).rules()
        elif backend == "nccl":
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
        return {
            "versions": versions,
            "rules": len(self.rules),
            "gpu": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None,
            "ranks_on_a_gpu": sharing,
            "cores": len(os.sched_getaffinity(0)),
            "threads": torch.get_num_threads(),
        }

    def _measure(self, case: Case) -> Outcome:
        options, rank, timed = self.options, self.launch.rank, slice(-self.options.steps, None)
        alone = self.alone(case.model) if self.run.backend == SILENT else None
        mesh = self.mesh(case.strategy)
        self._set_rules(mesh)
        steps = Steps(
            options, case.model, rank, self.device, case.strategy, mesh, parts=self.run.parts
        )
        tuned = self._warm_up(steps, case)
        gc.collect()
        self.job.exchange(None)
        before, on_gpu = self._bytes_sent(), self.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self._take(steps, options.steps)
        self.job.exchange(None)
        sent = (self._bytes_sent() - before) / options.steps
        own = (steps.seconds[timed], steps.losses, steps.trainee.checksum().hex(), sent)
        seconds, losses, checksums, each_sent = zip(*self.job.exchange(own), strict=True)
        shard = {"ddp": 1, "fsdp2": options.ranks, "hsdp": options.shard}[case.strategy]
        phases = map(statistics.median, zip(*steps.phases[timed], strict=True))
        return Outcome(
            parameters=steps.trainee.parameters,
            steps=list(seconds),
            phases=dict(zip(PHASES, phases, strict=True)),
            losses=[sum(step) / options.ranks for step in zip(*losses, strict=True)],
            copies_agree=checksums[shard:] == checksums[:-shard],
            sent=max(each_sent),
            alone=alone,
            tuned=tuned,
            notes=steps.notes(),
            peak_bytes=torch.cuda.max_memory_allocated() if on_gpu else None,
        )

    def _warm_up(self, steps: Steps, case: Case) -> dict[str, int | str] | None:
        """Goes on until compression has begun and tuning is over. Returns what tuning chose."""
        ddp: Any = steps.trainee.model
        count, backend = self.options.warmups, self.run.backend
        if self.options.times_the_step:
            count = max(count, SETTLING_STEPS)
        if case.strategy == "ddp" and backend == SILENT:
            ddp.register_comm_hook(None, noop_hook)  # That backend's futures hold no result.
        if case.strategy != "ddp" or backend != "accl":
            self._take(steps, count)
            return None
        if "powersgd" in accl.setting("ACCL_COMPRESSION"):
            count = max(count, int(accl.setting("ACCL_POWERSGD_START")) + 1)
        if self.run.tunes:
            autotune(ddp, steps=self.options.tuning_steps)
        while (status := autotune_status(ddp)) and not status.done:
            self._take(steps, 1)
        self._take(steps, count)
        return dict(status.chosen) if status else None

    def _set_rules(self, mesh: DeviceMesh | None) -> None:
        """Each case starts afresh, whatever tuning chose for the one before."""
        if self.run.one_connection:
            cuda = self.device.type == "cuda"
            rules = [Rule(collective, cuda, connections=1) for collective in COLLECTIVES]
            for group in mesh.get_all_groups() if mesh else [dist.group.WORLD]:
                self._backend(group).set_rules(rules)
        elif self.run.backend == "accl" and self._backend(dist.group.WORLD).rules() != self.rules:
            self._backend(dist.group.WORLD).set_rules(self.rules)

    def _backend(self, group: Any) -> Any:
        return group._get_backend(self.device)

    def _take(self, steps: Steps, count: int) -> None:
        for _ in range(count):
            steps.take()
            self.send({})

    def _time_alone(self, name: str) -> float:
        options = self.options
        steps = Steps(options, name, 0, self.device) if self.launch.rank == 0 else None
        for _ in range(options.warmups + options.steps):
            if steps:
                steps.take()
            self.job.exchange(None)  # The others sleep here, and see that rank 0 is alive.
            self.send({})
        return float(
            self.job.exchange(steps and statistics.median(steps.seconds[-options.steps :]))[0]
        )

    def _make_mesh(self, strategy: str) -> DeviceMesh | None:
        kind, ranks, shard = self.device.type, self.options.ranks, self.options.shard
        if strategy == "hsdp":
            return init_device_mesh(kind, (ranks // shard, shard), mesh_dim_names=("copy", "shard"))
        return init_device_mesh(kind, (ranks,)) if strategy == "fsdp2" else None

    def _bytes_sent(self) -> int:
        return netns.bytes_sent() if self.options.netns else 0


def _choose_device(options: Options, launch: Launch) -> torch.device:
    # Namespaces share this machine's cores and GPUs.
    place, neighbours = (
        (launch.rank, launch.size) if options.netns else (launch.local_rank, launch.local_size)
    )
    if "OMP_NUM_THREADS" not in os.environ:
        share = max(len(os.sched_getaffinity(0)) // neighbours, 1)
        torch.set_num_threads(share if options.device == "cpu" else 1)
    if options.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UnsupportedError("--device cuda needs a GPU, and torch finds none")
    device = torch.device("cuda", place % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.cuda.init()  # type: ignore[no-untyped-call]  # Or DeviceMesh picks the device, by rank.
    torch.backends.cudnn.deterministic = True
    return device
