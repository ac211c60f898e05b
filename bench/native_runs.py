"""Sweeps made by the native driver, whose ranks are threads."""

import math
import os
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import IO

from accl._spawn import netns
from accl._spawn.processes import Command, Record, supervise
from accl.bench import nccl
from accl.bench.limits import Pcie
from accl.bench.native_job import Job
from accl.bench.options import Options
from accl.bench.results import Run
from accl.errors import UnsupportedError
from accl.topo import core_setting

DRIVER = Path(__file__).with_name("accl-bench-driver")
# For every library, unless the user has set them. Loading a kernel lazily can wait for the whole
# GPU, and streams that share a hardware queue wait for each other.
CUDA_DEFAULTS = {"CUDA_MODULE_LOADING": "EAGER", "CUDA_DEVICE_MAX_CONNECTIONS": "32"}


class NativeRuns:
    def __init__(self, options: Options, scratch: Path):
        self.options = options
        self.scratch = scratch
        self.started = 0
        self.endpoints = [netns.probe(name) for name in options.netns]
        self.copies = nccl.make_copies(options, scratch) if "nccl" in options.against else []
        patched = self.copies and options.no_peer_access
        self.p2p_transport = nccl.find_p2p_transport(self.copies[0]) if patched else 0
        found = ask_driver("gpus", options.timeout) if options.device == "cuda" else []
        self.gpus = [row["gpu"] for row in found]
        if options.device == "cuda" and not self.gpus:
            raise UnsupportedError("--device cuda needs a GPU, and none was found")
        processes = options.launch.local_size if options.launch else options.processes
        self.local_ranks = processes * options.threads

    def plan(self) -> list[Run]:
        settings = nccl.settings(self.options, self._sharing()) if self.copies else []
        runs = [Run("accl"), *(Run("nccl", setting) for setting in settings)]
        if "uncompressed" in self.options.against:
            runs += [Run("uncompressed", s) for s in self.options.settings_of("uncompressed", [{}])]
        return runs

    def measure_pcie(self) -> Pcie | None:
        rates = ask_driver("pcie", self.options.timeout) if self.gpus else []
        return Pcie(**rates[0]) if rates else None

    def execute(self, run: Run, on_record: Callable[[Record], None]) -> None:
        options, is_nccl = self.options, run.library == "nccl"
        trials = [
            i for i, trial in enumerate(options.trials) if not is_nccl or nccl.supports(trial)
        ]
        job = Job(
            options,
            run.library,
            trials,
            self._rendezvous(),
            len(self.gpus),
            self.copies,
            self.p2p_transport,
        )
        ours = [options.launch.rank] if options.launch else range(options.processes)
        environment = self._environment(run)
        commands = [
            Command([DRIVER, "run", file], environment) for file in job.write(self.scratch, ours)
        ]
        if not is_nccl:
            run.failure = supervise(commands, on_record, options.timeout)
            return
        with (self.scratch / f"log{self.started}").open("ab+") as log:
            run.failure = supervise(commands, on_record, options.timeout, log)
            log.seek(0)
            text = log.read().decode(errors="replace")
        nccl.read_log(options, run, text)
        if "NCCL_DEBUG" in os.environ:
            print(text, file=sys.stderr)
        elif run.failure:
            lines = text.splitlines()
            warnings = [line for line in lines if line and " NCCL INFO " not in line]
            print(*warnings[:10], "...", *lines[-5:], sep="\n", file=sys.stderr)

    def _sharing(self) -> int:
        return math.ceil(self.local_ranks / len(self.gpus))

    def _environment(self, run: Run) -> dict[str, str]:
        environment = CUDA_DEFAULTS | dict(os.environ)
        if self.endpoints:
            netns.forget_real_host(environment)
        if run.library != "nccl":
            if self.options.no_peer_access:
                environment["NCCL_P2P_DISABLE"] = "1"
            if self.gpus and (machine := core_setting()):
                environment["ACCL_MACHINE"] = machine  # The driver has no Python to discover it.
            return environment | run.setting
        if self.endpoints:
            interfaces = sorted({endpoint.interface for endpoint in self.endpoints})
            environment["NCCL_SOCKET_IFNAME"] = "=" + ",".join(interfaces)
        elif self.local_ranks == self.options.ranks:
            environment.setdefault("NCCL_SOCKET_IFNAME", "lo")
        environment.pop("NCCL_DEBUG_FILE", None)
        return environment | nccl.environment(self._sharing()) | nccl.resolve(run.setting)

    def _rendezvous(self) -> tuple[str, str, int]:
        self.started += 1
        if launch := self.options.launch:
            return f"{launch.job}/bench{self.started}", launch.host, launch.port
        if not self.options.netns:
            return uuid.uuid4().hex, "", 0
        endpoint = netns.probe(self.options.netns[0])
        return uuid.uuid4().hex, endpoint.address, endpoint.port


def ask_driver(question: str, timeout: float, log: IO[bytes] | None = None) -> list[Record]:
    records: list[Record] = []
    supervise([Command([DRIVER, question], os.environ)], records.append, timeout, log)
    return records
