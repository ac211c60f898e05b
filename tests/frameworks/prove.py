"""Runs other projects' trainers under `accl run`, and compares each with a run on Gloo.

    pip install -r tests/frameworks/requirements.txt
    pytest tests/frameworks/prove.py
    pytest tests/frameworks/prove.py -m gpu -n 6 --dist loadgroup  # Six jobs at once, on one GPU.

A plain `pytest` passes this file over, because of its name. A missing framework is a failure.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from ranks import free_port

JOBS = Path(__file__).with_name("jobs")
PYTHON = sys.executable
LIMIT = 600  # Seconds. The first job may compile the torch adapter.
# Neither library can make a group with these, so a job that ends well has used neither.
NO_GLOO_OR_NCCL = {"GLOO_SOCKET_IFNAME": "no-such-nic", "NCCL_NET": "no-such-network"}


@dataclass
class Case:
    job: str
    variant: str = ""
    launcher: str = "torchrun"
    collectives: tuple[str, ...] = ("all_reduce",)  # ACCL's log must show that it ran these.
    ranks: int = 2
    exact: bool = True  # A sum of two numbers has one answer. A sum of more depends on its order.


SHARDED = ("all_gather", "reduce_scatter")
# The longest come first, so that jobs that run at once end together.
CASES = {
    "3d": Case("parallel_3d", collectives=("all_reduce", *SHARDED), ranks=8),
    "megatron-overlapped": Case("megatron_pipeline", ranks=4),
    "experts": Case("experts", collectives=("all_to_all", "all_reduce"), ranks=4, exact=False),
    "trainer": Case("trainer"),
    "accelerate": Case("accelerate", launcher="accelerate"),
    "lightning": Case("lightning", launcher="itself"),
    "zero-2": Case("deepspeed", "2", "deepspeed", ("all_reduce", "all_gather")),
    "zero-3": Case("deepspeed", "3", "deepspeed", ("reduce_scatter", "all_gather")),
    "megatron": Case("megatron"),
    "ddp": Case("torch", "ddp"),
    "fsdp2": Case("torch", "fsdp2", collectives=SHARDED),
    "tensor-parallel": Case("torch", "tp", collectives=SHARDED),
    "pipeline-gpipe": Case("torch", "gpipe", collectives=()),
    "pipeline-1f1b": Case("torch", "1f1b", collectives=()),
    "pipeline-interleaved": Case("torch", "interleaved", collectives=()),
}
GPU_PATHS = ("cpu_reduce", "peer_access")


def settings_for(path: str, ranks: int) -> dict[str, str]:
    """Has ranks that share a GPU act as if each had its own, on an NVSwitch."""
    if path == "cpu":
        return {}
    gpus = [f"gpu=0000:{0xA0 + gpu:02x}:00.0,0,12," for gpu in range(ranks)]
    return {
        "ACCL_MACHINE": ";".join(["v1", "assumed", *gpus]),
        "NCCL_P2P_DISABLE": str(int(path == "cpu_reduce")),
    }


def launchers(case: Case, device: str, port: int) -> list[list[str]]:
    if device == "cuda":
        # Launchers give each local rank a GPU. These ranks are each the first, so all take GPU 0.
        shared = ["env", f"WORLD_SIZE={case.ranks}", "LOCAL_RANK=0", "LOCAL_WORLD_SIZE=1"]
        return [[*shared, f"RANK={r}", f"GROUP_RANK={r}", PYTHON] for r in range(case.ranks)]
    torchrun = [PYTHON, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={port}", f"--nproc-per-node={case.ranks}"]
    accelerate = [PYTHON, "-m", "accelerate.commands.launch", "--num_processes=2", "--multi_gpu"]
    accelerate += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    deepspeed = [PYTHON, "-m", "deepspeed.launcher.runner", "--num_gpus=2", "--hostfile="]
    deepspeed += ["--master_addr=127.0.0.1", f"--master_port={port}", "--no_local_rank"]
    by_name = {
        "torchrun": torchrun,
        "accelerate": accelerate,  # --multi_gpu only selects its torchrun-like launcher.
        "deepspeed": deepspeed,
        "itself": [PYTHON],
    }
    return [by_name[case.launcher]]


@dataclass
class Run:
    folder: Path
    ranks: int
    processes: list[subprocess.Popen]

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def results(self) -> list[dict]:
        deadline = time.monotonic() + LIMIT
        while None in (statuses := [process.poll() for process in self.processes]):
            if any(statuses) or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        assert set(statuses) == {0}, (
            f"{self.folder.name} ended as {statuses}:\n{self.log()[-8000:]}"
        )
        files = [self.folder / f"rank-{rank}.json" for rank in range(self.ranks)]
        return [json.loads(file.read_text()) for file in files]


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
    run = Run(folder, case.ranks, [])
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


def check_log(case: Case, path: str, log: str) -> None:
    assert f'group "world" has {case.ranks} ranks on 1 hosts' in log
    for collective in case.collectives:
        calls = re.findall(rf"{collective} from (\d+) bytes uses (.*)", log)
        assert calls, f"the log has no {collective}"
        if path != "cpu":
            _, algorithm = max(calls, key=lambda call: int(call[0]))
            assert ("cpu_reduce" in algorithm) == (path == "cpu_reduce"), calls


def compare(case: Case, device: str, ours: list[dict], theirs: list[dict]) -> None:
    is_exact = case.exact and device == "cpu"  # A GPU rounds its products in another order.
    tolerance = {"rel": 0, "abs": 0} if is_exact else {"rel": 1e-4, "abs": 1e-5}
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual["backend"] == {"cpu": "gloo", "cuda": "nccl"}[device]
        assert actual["losses"] == pytest.approx(expected["losses"], **tolerance)
        assert actual["weights"] == pytest.approx(expected["weights"], **tolerance)
    losses = ours[-1]["losses"]
    assert losses[-1] < 0.95 * losses[0], "the job must learn, or its gradients would not matter"


@pytest.fixture(scope="module")
def on_gloo() -> dict[str, list[dict]]:
    """The results of each case that has run on Gloo. All its paths are compared with them."""
    return {}


@pytest.mark.parametrize(
    "path", ["cpu", *(pytest.param(path, marks=pytest.mark.gpu) for path in GPU_PATHS)]
)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in CASES]
)
def test_matches_gloo(tmp_path, on_gloo, name, path):
    case = CASES[name]
    device = "cpu" if path == "cpu" else "cuda"
    settings = NO_GLOO_OR_NCCL | settings_for(path, case.ranks)
    with started(
        case, device, tmp_path / "accl", [PYTHON, "-m", "accl", "run"], **settings
    ) as accl:
        if name not in on_gloo:
            with started(case, "cpu", tmp_path / "gloo", [], ACCL_ENABLE="0") as gloo:
                on_gloo[name] = gloo.results()
            assert 'group "world" has' not in gloo.log()
        ours = accl.results()
    check_log(case, path, accl.log())
    compare(case, device, ours, on_gloo[name])


def test_gloo_cannot_run_where_accl_is_proved(tmp_path):
    with started(CASES["ddp"], "cpu", tmp_path / "gloo", [], **NO_GLOO_OR_NCCL) as gloo:
        assert gloo.processes[0].wait(LIMIT) != 0
    assert "no-such-nic" in gloo.log()
