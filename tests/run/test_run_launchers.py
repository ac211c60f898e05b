"""An unedited job under each way of starting it."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from launching import launch

JOB = Path(__file__).with_name("job.py")
RUN = [sys.executable, "-m", "accl", "run"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]

# Every process imports torch anew.
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]


def test_before_torchrun():
    assert launch(*RUN, *TORCHRUN, JOB, "nccl") == ["nccl on accl: 2.0"] * 2


def test_after_torchrun():
    lines = launch(*TORCHRUN, "--no-python", *RUN, sys.executable, JOB, "gloo")
    assert lines == ["gloo on accl: 2.0"] * 2


@pytest.mark.skipif(shutil.which("mpirun") is None, reason="needs Open MPI")
def test_after_mpirun():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
    loopback = {"OMPI_MCA_oob_tcp_if_include": "lo", "PMIX_MCA_ptl_tcp_if_include": "lo"}
    lines = launch(*mpirun, *RUN, sys.executable, JOB, "gloo", **loopback)
    assert lines == ["gloo on accl: 2.0"] * 2


def test_enable_reaches_spawned_workers(tmp_path):
    script = "import sys, job, accl; accl.enable(); job.spawn('nccl', sys.argv[1])"
    path = os.pathsep.join(filter(None, [str(JOB.parent), os.environ.get("PYTHONPATH")]))
    lines = launch(sys.executable, "-c", script, tmp_path, PYTHONPATH=path)
    assert lines == ["nccl on accl: 2.0"] * 2


ALONE = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD._get_backend(torch.device("cpu")).name(), "accl" in sys.modules)
"""


@pytest.mark.parametrize("autoload", ["1", "0"])
def test_enable_before_importing_torch(autoload):
    script = f"import accl; accl.enable(){ALONE}"
    lines = launch(sys.executable, "-c", script, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
    assert lines == ["accl True"]


def test_job_that_does_not_ask_loads_none_of_accl():
    assert launch(sys.executable, "-c", ALONE) == ["gloo False"]
