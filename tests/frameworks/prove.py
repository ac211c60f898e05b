"""Runs other projects' trainers under `accl run`, and compares each with a run on Gloo.

    pip install -r tests/frameworks/requirements.txt
    pytest tests/frameworks/prove.py

A plain `pytest` passes this file over, because of its name. A missing framework is a failure.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from ranks import free_port

JOBS = Path(__file__).with_name("jobs")
PYTHON = sys.executable
LIMIT = 900  # Seconds. On the CPU, DeepSpeed compiles an extension the first time.
# Neither library can make a group with these, so a job that ends well has used neither.
NO_GLOO_OR_NCCL = {"GLOO_SOCKET_IFNAME": "no-such-nic", "NCCL_NET": "no-such-network"}


@dataclass
class Case:
    job: str
    variant: str = ""
    launcher: str = "torchrun"
    collectives: tuple[str, ...] = ("all_reduce",)  # ACCL's log must show that it ran these.


CASES = {
    "ddp": Case("torch", "ddp"),
    "fsdp2": Case("torch", "fsdp2", collectives=("all_gather", "reduce_scatter")),
    "tensor-parallel": Case("torch", "tp", collectives=("all_gather", "reduce_scatter")),
    "pipeline-gpipe": Case("torch", "gpipe", collectives=()),
    "pipeline-1f1b": Case("torch", "1f1b", collectives=()),
    "pipeline-interleaved": Case("torch", "interleaved", collectives=()),
    "trainer": Case("trainer"),
    "accelerate": Case("accelerate", launcher="accelerate"),
    "lightning": Case("lightning", launcher="itself"),
    "zero-2": Case("deepspeed", "2", "deepspeed", ("all_reduce", "all_gather")),
    "zero-3": Case("deepspeed", "3", "deepspeed", ("reduce_scatter", "all_gather")),
    "megatron": Case("megatron"),
}


def launchers(case: Case, device: str, port: int) -> list[list[str]]:
    torchrun = [PYTHON, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={port}")
    if device == "cuda":
        # As two hosts of one rank each, so that both ranks take GPU 0.
        return [[*torchrun, "--nnodes=2", f"--node-rank={node}"] for node in range(2)]
    accelerate = [PYTHON, "-m", "accelerate.commands.launch", "--num_processes=2", "--multi_gpu"]
    accelerate += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    deepspeed = [PYTHON, "-m", "deepspeed.launcher.runner", "--num_gpus=2", "--hostfile="]
    deepspeed += ["--master_addr=127.0.0.1", f"--master_port={port}", "--no_local_rank"]
    by_name = {
        "torchrun": [*torchrun, "--nproc-per-node=2"],
        "accelerate": accelerate,  # --multi_gpu only selects its torchrun-like launcher.
        "deepspeed": deepspeed,
        "itself": [PYTHON],
    }
    return [by_name[case.launcher]]


@dataclass
class Run:
    folder: Path
    processes: list[subprocess.Popen]

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def results(self) -> list[dict]:
        statuses = [process.wait(LIMIT) for process in self.processes]
        assert not any(statuses), f"{self.folder.name} failed:\n{self.log()[-8000:]}"
        return [json.loads((self.folder / f"rank-{rank}.json").read_text()) for rank in range(2)]


@contextlib.contextmanager
def started(case: Case, device: str, folder: Path, prefix: list[str], **env: str) -> Iterator[Run]:
    folder.mkdir()
    port = free_port()
    env = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "DS_ACCELERATOR": device,
        "ACCL_LOG": "info",
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
        **env,
    }
    job = [JOBS / f"{case.job}_job.py", folder, device, *filter(None, [case.variant])]
    run = Run(folder, [])
    try:
        with (folder / "log").open("a") as log:
            options = {"stdout": log, "stderr": log, "env": env, "start_new_session": True}
            for launcher in launchers(case, device, port):
                run.processes.append(subprocess.Popen([*prefix, *launcher, *job], **options))
        yield run
    finally:
        for process in run.processes:
            process.terminate()  # First, so that a launcher can end ranks in other sessions.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(40)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        for leftover in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{port}_*"):
            leftover.unlink()


def compare(case: Case, device: str, log: str, ours: list[dict], theirs: list[dict]) -> None:
    assert 'group "world" has 2 ranks' in log
    for collective in case.collectives:
        assert f"{collective} from " in log

    # A sum of two numbers has one answer, but a GPU rounds its products in another order.
    tolerance = {"cpu": {"rel": 0, "abs": 0}, "cuda": {"rel": 1e-4, "abs": 1e-5}}[device]
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual["backend"] == {"cpu": "gloo", "cuda": "nccl"}[device]
        assert actual["losses"] == pytest.approx(expected["losses"], **tolerance)
        assert actual["weights"] == pytest.approx(expected["weights"], **tolerance)
    losses = ours[1]["losses"]
    assert losses[-1] < 0.95 * losses[0], "the job must learn, or its gradients would not matter"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def test_matches_gloo(tmp_path, name, device):
    case = CASES[name]
    accl_run = [PYTHON, "-m", "accl", "run"]
    with (
        started(case, "cpu", tmp_path / "gloo", [], ACCL_ENABLE="0") as gloo,
        started(case, device, tmp_path / "accl", accl_run, **NO_GLOO_OR_NCCL) as accl,
    ):
        theirs, ours = gloo.results(), accl.results()
    assert 'group "world" has 2 ranks' not in gloo.log()
    compare(case, device, accl.log(), ours, theirs)


def test_gloo_cannot_run_where_accl_is_proved(tmp_path):
    with started(CASES["ddp"], "cpu", tmp_path / "gloo", [], **NO_GLOO_OR_NCCL) as gloo:
        assert gloo.processes[0].wait(LIMIT) != 0
    assert "no-such-nic" in gloo.log()
