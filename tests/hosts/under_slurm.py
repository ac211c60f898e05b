"""Jobs under a real Slurm on two test hosts. CI has no Slurm, so name this file to run it."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from network import Network

CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SchedulerParameters=bf_interval=1
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=node[0-1] CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""
JOB = """
import os, signal, sys
import numpy as np
import accl

with accl.Communicator.from_env(timeout=30) as comm:
    comm.barrier()
    if "lose-one" in sys.argv:
        if comm.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            comm.barrier()
        except accl.Error:
            comm = comm.shrink()
    ones = np.ones(1 << 20)
    comm.all_reduce(ones)
    os.write(1, f"{ones.min():g}\\n".encode())
    comm.close()
"""
PYTHON = [sys.executable, "-c", JOB]
RANK_0_ON_NODE_1 = ["-n2 -m arbitrary -w node1,node0", "-n1 -w node1 : -n1 -w node0"]


@pytest.fixture(scope="module")
def run(namespaces, tmp_path_factory):
    if not shutil.which("slurmctld"):
        pytest.skip("needs Debian's slurmctld, slurmd and slurm-client")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # This one needs no mount.
    (folder / "hosts").write_text("127.0.0.1 localhost\n198.18.0.1 node0\n198.18.0.2 node1\n")
    clean = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    clean["SLURM_CONF"] = str(folder / "slurm.conf")

    def on(host):
        """What a command starts ends with it, since it has process ids of its own."""
        apart = ["unshare", "--uts", "--pid", "--kill-child", "--mount-proc"]
        enter = f'hostname node{host} && mount --bind "$0" /etc/hosts && "$@"'
        return [*network.prefix(host), *apart, "sh", "-c", enter, folder / "hosts"]

    def run(words, *command, **env):
        command = [*on(0), *words.split(), *command]
        return subprocess.run(command, env=clean | env, capture_output=True, text=True, timeout=90)

    with Network(2) as network, contextlib.ExitStack() as stack:
        for host, name in [(0, "slurmctld"), (0, "slurmd"), (1, "slurmd")]:
            daemon = stack.enter_context(subprocess.Popen([*on(host), name, "-D"], env=clean))
            stack.callback(daemon.kill)
        deadline = time.monotonic() + 30
        while run("sinfo -h -o %t").stdout.split() != ["idle"]:
            assert time.monotonic() < deadline, "Slurm did not start"
            time.sleep(0.2)
        yield run


@pytest.mark.parametrize("layout", ["-N1 -w node1", "-N2", "-N2 -m cyclic", "-N2 --mpi=pmi2"])
def test_ranks_meet(run, layout):
    done = run(f"srun -n5 {layout}", *PYTHON)
    assert done.stdout.split() == ["5"] * 5, done.stderr


@pytest.mark.parametrize("layout", RANK_0_ON_NODE_1)
def test_rank_0_on_a_later_node_needs_its_address(run, layout):
    assert run(f"srun {layout}", *PYTHON).stderr.count("set MASTER_ADDR, or") >= 2
    done = run(f"srun {layout}", *PYTHON, MASTER_ADDR="node1")
    assert done.stdout.split() == ["2"] * 2, done.stderr


def test_survivors_go_on(run):
    done = run("srun -N2 --ntasks-per-node=2 --kill-on-bad-exit=0 --wait=0", *PYTHON, "lose-one")
    assert done.stdout.split() == ["3"] * 3, done.stderr


@pytest.mark.parametrize(
    "start",
    ["srun -N2", "srun -N1 -n2", "salloc -N2 mpirun --allow-run-as-root --map-by node -n 2"],
)
def test_a_plain_torch_script(run, start):
    job = [sys.executable, Path(__file__).parents[1] / "run/job.py", "nccl"]
    done = run(start, sys.executable, "-m", "accl", "run", *job)
    assert done.stdout.splitlines() == ["nccl on accl: 2.0"] * 2, done.stderr
    over = "1 host, over shared memory" if "-N1" in start else "2 hosts, over TCP on eth0"
    assert done.stderr.count("ACCL") == done.stderr.count(f"this job: 2 ranks on {over}") == 1


def test_a_job_that_never_uses_accl(run):
    done = run("srun -N2", sys.executable, "-m", "accl", "run", "true")
    assert done.stderr.count("did not use ACCL") == 1, done.stderr


def test_doctor(run):
    done = run("srun -N2 --ntasks-per-node=2", sys.executable, "-m", "accl", "doctor")
    assert "4 of 4 ranks on 2 hosts, under srun" in done.stdout, done.stderr


@pytest.mark.skipif(not shutil.which("mpiexec.mpich"), reason="needs Debian's mpich")
@pytest.mark.parametrize("before", ["", "salloc -N2 --ntasks-per-node=2"])
def test_mpich(run, before):
    done = run(f"{before} mpiexec.mpich -n 4", *PYTHON)
    assert done.stdout.split() == ["4"] * 4, done.stderr


MPIRUN = "mpirun --allow-run-as-root --bind-to none"


@pytest.mark.parametrize("stale", [{}, {"RANK": "0", "WORLD_SIZE": "1"}])
def test_open_mpi_in_an_allocation(run, stale):
    done = run(f"salloc -N2 --ntasks-per-node=2 {MPIRUN} -n 4", *PYTHON, **stale)
    assert done.stdout.split() == ["4"] * 4, done.stderr


def test_open_mpi_with_rank_0_on_a_later_node_needs_its_address(run):
    second = [":", "-n", "1", "--host", "node0", *PYTHON]
    done = run(f"salloc -N2 {MPIRUN} -n 1 --host node1", *PYTHON, *second)
    assert "set MASTER_ADDR, or" in done.stderr


def test_a_stale_rank_under_srun_is_named(run):
    done = run("srun -N2", *PYTHON, RANK="0", WORLD_SIZE="1")
    assert done.stderr.count("RANK=0 with WORLD_SIZE=1 and SLURM_PROCID=") == 2, done.stderr


def test_torchrun_inside_srun(run):
    torchrun = "--nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint node0 --no-python"
    done = run(
        "srun -N2", sys.executable, "-m", "torch.distributed.run", *torchrun.split(), *PYTHON
    )
    assert done.stdout.split() == ["4"] * 4, done.stderr
