"""What `accl run` tells the user about a job, and the job about its launcher."""

import json
import os
import signal
import subprocess
import sys

import pytest

import accl
from launching import complete

RUN = [sys.executable, "-m", "accl", "run"]
USES = [sys.executable, "-c", "import accl; accl.Communicator(accl.unique_id(), 0, 1)"]
CARRIES = f"ACCL {accl.__version__} carries this job: "
UNUSED = "accl: warning: this job did not use ACCL on this host: "
ON_THE_DROP_IN = """
import ctypes, accl
nccl, comms = ctypes.CDLL("libnccl.so.2"), (ctypes.c_void_p * 8)()
assert not accl.in_use() and nccl.ncclCommInitAll(comms, 8, None) == 0 and accl.in_use()
"""


@pytest.mark.parametrize("way", ["torch", "libnccl", "plugin"])
def test_a_job_that_never_uses_accl_says_so(way):
    (line,) = complete(*RUN, "--via", way, "true").stderr.splitlines()
    assert line.startswith(UNUSED) and "Put `accl run`" not in line


def test_the_warning_says_if_the_launcher_should_have_come_first(tmp_path):
    (tmp_path / "mpirun").touch(0o700)
    (line,) = complete(*RUN, str(tmp_path / "mpirun")).stderr.splitlines()
    assert line.startswith(UNUSED) and "Put `accl run` after mpirun" in line


@pytest.mark.parametrize("between", [[], ["sh", "-c", '"$@"; exit', "-"], RUN])
def test_a_job_that_does_says_only_that(between):
    assert complete(*RUN, *between, *USES).stderr == f"{CARRIES}1 rank\n"


def test_the_drop_in_says_so_too_whichever_thread_is_ready_first():
    job = [sys.executable, "-c", ON_THE_DROP_IN]
    for _ in range(5):
        result = complete(*RUN, "--via", "libnccl", *job, CUDA_VISIBLE_DEVICES="")
        assert result.stderr == f"{CARRIES}8 ranks on 1 host, over shared memory\n"


def test_nothing_is_said_unasked_or_without_a_log():
    assert complete(*USES).stderr == complete(*RUN, *USES, ACCL_LOG="none").stderr == ""


def test_a_job_may_want_only_accelerations():
    assert complete(*RUN, "true", ACCL_ACCELERATE="all").stderr == ""


def test_a_job_that_leaves_a_daemon_may_yet_use_accl():
    result = complete(*RUN, "sh", "-c", "sleep 60 >&- 2>&- & echo $!")
    os.kill(int(result.stdout), signal.SIGKILL)
    assert result.stderr == ""


def test_the_job_has_no_child_to_wait_for():
    result = subprocess.run(
        [*RUN, sys.executable, "-c", "import os; os.wait()"], capture_output=True, timeout=60
    )
    assert b"ChildProcessError" in result.stderr


def test_in_use_takes_only_a_torch_group():
    with pytest.raises(accl.InvalidArgumentError, match=r"torch\.distributed group"):
        accl.in_use("world")


NAMES = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
SHOW = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
SRUN = {
    "SLURM_PROCID": "5",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2)",
    "SLURM_STEP_NODELIST": "node[03-04]",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "1",
    "MASTER_PORT": "77",
}
MPIRUN = {
    **{f"OMPI_COMM_WORLD_{name}": "1" for name in ("RANK", "LOCAL_RANK")},
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "MASTER_PORT": "77",
}
ALONE = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "MASTER_PORT": "77"}


@pytest.mark.parametrize(
    ("outer", "task", "wanted"),
    [
        ({}, SRUN, "5 8 1 4 node03 77"),
        ({}, {**SRUN, "LOCAL_RANK": "0", "MASTER_ADDR": "mine"}, "5 8 0 4 mine 77"),
        ({"WORLD_SIZE": "64"}, SRUN, "- 64 - - - 77"),
        ({"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}, SRUN, "5 8 1 4 node03 77"),
        ({}, {**SRUN, "RANK": "1", "WORLD_SIZE": "2"}, "1 2 - - - 77"),
        ({}, MPIRUN, "1 4 1 2 - 77"),
        ({}, ALONE, "0 1 0 1 127.0.0.1 77"),
        (ALONE, {}, "- - - - - 77"),
    ],
    ids=[
        *("srun", "the user's choices", "a script that counts for itself", "in a pod"),
        *("two launchers", "mpirun on several hosts", "one task", "a shell in one task"),
    ],
)
def test_a_task_gets_torchruns_variables(outer, task, wanted):
    start = ["env", *(f"{name}={value}" for name, value in task.items())]
    result = complete(*start, *RUN, *SHOW, **{**dict.fromkeys(NAMES), **outer})
    environment = json.loads(result.stdout)
    assert " ".join(environment.get(name, "-") for name in NAMES) == wanted
    assert (UNUSED in result.stderr) == (wanted[:3] in ("0 1", "- -", "1 2"))
