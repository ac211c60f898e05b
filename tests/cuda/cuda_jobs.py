"""Machines, and how a scenario's ranks are started on one."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("TEST_BUILD", f"build/{sys.implementation.cache_tag}")
PROGRAM = BUILD / "tests/cuda/accl_cuda_ranks"
SIM_DRIVER = BUILD / "tests/sim_driver"
JOB_SECONDS = 180

Pair = tuple[int, int]


@dataclass(frozen=True)
class Machine:
    # For each process, the GPU of each of its ranks.
    processes: Sequence[Sequence[int]]
    # What the log says of a large all_reduce.
    algorithm: str
    nvlinks: Mapping[Pair, int] = field(default_factory=dict)
    switch_lanes: int = 0
    # Between GPUs that have no NVLink: a letter of SIM_CUDA_LINKS.
    pcie: Callable[[int, int], str] = lambda a, b: "P"
    # Whether ACCL is told what discovery would find. If not, it has only the driver to ask.
    discovered: bool = True
    one_visible_gpu: bool = False
    least_gpus: int = 1  # For GPUs that no rank starts on.
    hosts: str = ""  # A letter for each process.
    env: Mapping[str, str] = field(default_factory=dict)
    # All ranks are on the real GPU 0, and act as if they were on the GPUs above.
    real: bool = False

    @property
    def gpus(self) -> int:
        return max(self.least_gpus, 1 + max(map(max, self.processes)))

    @property
    def size(self) -> int:
        return sum(map(len, self.processes))

    def links(self) -> str:
        def link(a: int, b: int) -> str:
            if a == b:
                return "X"
            linked = self.switch_lanes or (min(a, b), max(a, b)) in self.nvlinks
            return "N" if linked else self.pcie(a, b)

        return ",".join("".join(link(a, b) for b in range(self.gpus)) for a in range(self.gpus))

    def description(self) -> str:
        """As `accl topo --setting` would print it."""
        gpus = [
            f"gpu=5a00:{0xA0 + gpu:02x}:00.0,{2 * gpu // self.gpus},{self.switch_lanes},"
            for gpu in range(self.gpus)
        ]
        links = [f"link={a}-{b}:{lanes}" for (a, b), lanes in self.nvlinks.items()]
        return ";".join(["v1", *["assumed"] * self.real, *gpus, *links])

    def environment(self, process: int) -> dict[str, str]:
        gpus = self.processes[process]
        env = {"NCCL_SOCKET_IFNAME": "lo", "ACCL_LOG": "info", "ACCL_TIME_LINKS": "0"}
        if len(set(gpus)) < len(gpus) or (self.real and len(gpus) > 1):
            env["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # Transfers between threads need their own.
        if self.discovered and self.gpus > 1:
            env["ACCL_MACHINE"] = self.description()
        if self.hosts:
            env["NCCL_HOSTID"] = self.hosts[process]
        if not self.real:
            env["SIM_CUDA_LINKS"] = self.links()
            # Three thread blocks for a call: ACCL spares four, and a first group gets a third.
            env["SIM_CUDA_SMS"] = str(4 + 9 * max(map(gpus.count, gpus)))
            visible = gpus if self.one_visible_gpu else range(self.gpus)
            env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, visible))
        return env | dict(self.env)

    def devices(self, process: int) -> list[str]:
        gpus = self.processes[process]
        return ["0" if self.real or self.one_visible_gpu else str(gpu) for gpu in gpus]


def processes(*gpus: int) -> list[list[int]]:
    return [[gpu] for gpu in gpus]


def threads(*gpus: int) -> list[list[int]]:
    return [list(gpus)]


@dataclass(frozen=True)
class Outcome:
    statuses: list[int]
    log: str


def require_program() -> None:
    if not PROGRAM.exists():
        pytest.skip(f"needs {PROGRAM.name}, which tools/check builds if it finds nvcc")


def run(
    scenario: str,
    machine: Machine,
    libraries: Sequence[Path] = (),
    env: Mapping[str, str] | None = None,
) -> Outcome:
    """`libraries` are folders that come before the simulated driver's."""
    require_program()
    search = [*libraries, *([] if machine.real else [SIM_DRIVER])]
    search += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    common = {**os.environ, "LD_LIBRARY_PATH": ":".join(map(str, search)), **(env or {})}
    job = uuid.uuid4().hex
    firsts = itertools.accumulate(map(len, machine.processes), initial=0)
    with tempfile.TemporaryFile("a+") as log, ExitStack() as stack:
        started = []
        for index, first in zip(range(len(machine.processes)), firsts, strict=False):
            process = subprocess.Popen(
                [PROGRAM, scenario, job, str(machine.size), str(first), *machine.devices(index)],
                env=common | machine.environment(index),
                stdout=log,
                stderr=log,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            started.append(process)
        deadline = time.monotonic() + JOB_SECONDS
        try:
            statuses = [process.wait(deadline - time.monotonic()) for process in started]
        except subprocess.TimeoutExpired:
            log.seek(0)
            pytest.fail(f"{scenario} hangs:\n{log.read()}")
        log.seek(0)
        return Outcome(statuses, log.read())


def run_well(scenario: str, machine: Machine, last_status: int = 0) -> str:
    """Returns the log of a job whose processes must succeed, but perhaps for the last."""
    outcome = run(scenario, machine)
    expected = [0] * (len(machine.processes) - 1) + [last_status]
    assert outcome.statuses == expected, f"{outcome.statuses}\n{outcome.log}"
    assert "simulated GPU" not in outcome.log, outcome.log
    return outcome.log
