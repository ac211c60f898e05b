"""Under `accl run`, Horovod's modules are ours."""

import os
import shutil
import subprocess
import sys

import pytest

RUN = [sys.executable, "-m", "accl", "run"]

IMPORTS = """
import importlib
import accl, accl.horovod.common.basics as ours
import horovod, horovod.common.basics as theirs
from horovod.common.exceptions import HorovodInternalError

assert horovod is accl.horovod and theirs is ours
assert HorovodInternalError is ours.HorovodInternalError
assert ours.__spec__.name == "accl.horovod.common.basics"
theirs.init()
assert (theirs.rank(), theirs.size()) == (0, 1)
attempts = [horovod.run, theirs.elastic.run, lambda: theirs.start_timeline("file")]
for name in ("spark", "spark.torch", "runner.launch", "ray", "mxnet", "absent"):
    attempts.append(lambda name=name: importlib.import_module(f"horovod.{name}"))
for attempt in attempts:
    try:
        attempt()
    except (accl.UnsupportedError, ImportError) as error:
        print(error)
"""

TRAINING = """
import torch
import horovod.torch as hvd
from horovod.torch.elastic import TorchState
from horovod.torch.mpi_ops import synchronize

hvd.init()
weight = torch.nn.Parameter(torch.full((1,), float(hvd.rank())))
hvd.broadcast_parameters({"weight": weight}, root_rank=1)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
(weight * hvd.rank()).sum().backward()
optimizer.step()
print(f"{hvd.local_rank()} of {hvd.size()}: {weight.item()}\\n", end="")
"""


def run(folder, *command, **variables):
    environment = {**os.environ, "NCCL_SOCKET_IFNAME": "lo", **variables}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120
    )


def test_ours_comes_before_an_installed_horovod_and_says_what_it_lacks(tmp_path):
    (tmp_path / "installed" / "horovod").mkdir(parents=True)
    (tmp_path / "installed" / "horovod" / "__init__.py").write_text("raise SystemExit('theirs')")
    path = str(tmp_path / "installed")
    result = run(tmp_path, *RUN, sys.executable, "-c", IMPORTS, PYTHONPATH=path)
    assert result.returncode == 0, result.stderr
    advice = ["mpirun", "--max-restarts", "ACCL_TRACE_DIR", "TorchDistributor", "TorchDistributor"]
    advice += ["mpirun", "Ray Train", "horovod.torch", "No module named 'horovod.absent'"]
    for line, words in zip(result.stdout.splitlines(), advice, strict=True):
        assert words in line


def test_horovodrun_says_what_to_use(tmp_path):
    script = "import accl.horovod.common.basics as hvd; hvd.init()"
    for result in (
        run(tmp_path, *RUN, "horovodrun", "-np", "2", "python", "train.py"),
        run(tmp_path, sys.executable, "-c", script, HOROVOD_RANK="0"),
    ):
        assert result.returncode == 1
        assert "mpirun -np 4 accl run python train.py" in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("mpirun") is None, reason="needs Open MPI")
def test_an_unedited_script_under_mpirun(tmp_path):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
    loopback = {"OMPI_MCA_oob_tcp_if_include": "lo", "PMIX_MCA_ptl_tcp_if_include": "lo"}
    result = run(tmp_path, *mpirun, *RUN, sys.executable, "-c", TRAINING, **loopback)
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["0 of 2: 0.5", "1 of 2: 0.5"]
