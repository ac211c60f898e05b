"""An unedited job under each way of starting it."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import accl
from launching import complete, launch

JOB = Path(__file__).with_name("job.py")
RUN = [sys.executable, "-m", "accl", "run"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]

# Every process imports torch anew.
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]


def assert_carried(result, backend):
    assert result.stdout.splitlines() == [f"{backend} on accl: 2.0"] * 2
    line = f"ACCL {accl.__version__} carries this job: 2 ranks on 1 host, over shared memory"
    assert [said for said in result.stderr.splitlines() if "ACCL" in said] == [line]


def test_before_torchrun():
    assert_carried(complete(*RUN, *TORCHRUN, JOB, "nccl"), "nccl")


def test_after_torchrun():
    assert_carried(complete(*TORCHRUN, "--no-python", *RUN, sys.executable, JOB, "gloo"), "gloo")


@pytest.mark.skipif(shutil.which("mpirun") is None, reason="needs Open MPI")
def test_after_mpirun():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
    loopback = {"OMPI_MCA_oob_tcp_if_include": "lo", "PMIX_MCA_ptl_tcp_if_include": "lo"}
    unset = dict.fromkeys(["MASTER_ADDR", "MASTER_PORT"])
    result = complete(*mpirun, *RUN, sys.executable, JOB, "gloo", **loopback, **unset)
    assert_carried(result, "gloo")


def test_enable_reaches_spawned_workers(tmp_path):
    script = "import sys, job, accl; accl.enable(); job.spawn('nccl', sys.argv[1])"
    path = os.pathsep.join(filter(None, [str(JOB.parent), os.environ.get("PYTHONPATH")]))
    lines = launch(sys.executable, "-c", script, tmp_path, PYTHONPATH=path)
    assert lines == ["nccl on accl: 2.0"] * 2


ALONE = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD._get_backend(torch.device("cpu")).name(), "accl" in sys.modules)
import accl
print(accl.in_use(), accl.in_use(dist.group.WORLD))
dist.destroy_process_group()
print(accl.in_use())
"""


@pytest.mark.parametrize("autoload", ["1", "0"])
def test_enable_before_importing_torch(autoload):
    script = f"import accl; accl.enable(){ALONE}"
    lines = launch(sys.executable, "-c", script, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
    assert lines == ["accl True", "True True", "False"]


def test_job_that_does_not_ask_loads_none_of_accl():
    assert launch(sys.executable, "-c", ALONE) == ["gloo False", "False False", "False"]
