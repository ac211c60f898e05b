"""Sweeps whose ranks are Python processes: ACCL, its peers, launchers and failures."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from accl.bench.collectives import COLLECTIVES
from accl.bench.mpi_runs import LOCAL_MPI
from ranks import free_port

needs_mpi = pytest.mark.skipif(
    not (shutil.which("mpirun") and importlib.util.find_spec("mpi4py")),
    reason="needs mpirun and mpi4py",
)
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")

SMALL = "-b 1K -e 1K -n 2"


def assert_compared(report, *peers):
    for half in report.halves:
        assert tuple(half["peers"]) == peers
        for peer in half["peers"].values():
            assert peer["nwrong"] == 0
            assert peer["ratio"] == pytest.approx(peer["time"] / half["time"])
    assert report.out.index("Avg bus bandwidth") < report.out.index(f"{peers[0]}/accl")


def sweep_every_collective(me, library, api, store):
    from accl.bench.libraries.communicator import Accl
    from accl.bench.rank import Rank
    from accl.cli import build_parser
    from accl.cli.bench.sweep import make_options
    from accl.launcher import detect

    if api == "torch":
        from accl.bench.libraries.torch_distributed import TorchDistributed
    group = TorchDistributed(library, detect(), store) if api == "torch" else Accl(None)
    wrong = {}
    for collective in COLLECTIVES:
        words = f"bench {collective} -r 1 -d float,uint16 -o sum,mulsum -b 8 -e 80K -f 100 -n 1"
        options = make_options(build_parser().parse_args(words.split()), detect())
        rank = Rank(options, group, me.rank, lambda record: None)
        trials = filter(group.supports, options.trials)
        wrong[collective] = {rank.measure(trial)["wrong"] for trial in trials}
    group.close()
    return wrong


@pytest.mark.parametrize(
    ("library", "api"),
    [
        ("accl", "python"),
        pytest.param("accl", "torch", marks=needs_torch),
        pytest.param("gloo", "torch", marks=needs_torch),
    ],
)
def test_every_collective(shared_ranks, tmp_path, library, api):
    results = shared_ranks(3).run(sweep_every_collective, library, api, tmp_path / "store")
    assert results == [{collective: {0} for collective in COLLECTIVES}] * 3


@needs_mpi
@pytest.mark.parametrize(
    "collective",
    [
        pytest.param(name, marks=() if name == "reduce_scatter" else pytest.mark.slow)
        for name in COLLECTIVES
    ],
)
def test_against_mpi(bench, collective):
    report = bench(f"{collective} --np 3 -r 1 {SMALL} --against mpi --setting mpi:default")
    report.assert_right(rows=1)
    assert_compared(report, "mpi")


@needs_mpi
@pytest.mark.slow
def test_against_a_second_mpi(bench, tmp_path):
    """The same one, in a folder whose mpirun leaves a mark."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "lib").mkdir()
    mpirun = tmp_path / "bin/mpirun"
    mpirun.write_text(
        '#!/bin/sh\necho "$MPI4PY_LIBMPI" > "$0.used"\nunset MPI4PY_LIBMPI\nmpirun "$@"'
    )
    mpirun.chmod(0o755)
    words = f"all_gather --np 2 {SMALL} --against mpi --setting mpi:default --mpi {tmp_path}"
    assert "has no lib/libmpi.so" in bench(words).err
    (tmp_path / "lib/libmpi.so.12").touch()
    report = bench(words)
    report.assert_right(rows=1)
    assert all(half["peers"]["mpi.2"]["nwrong"] == 0 for half in report.halves)
    assert (tmp_path / "bin/mpirun.used").read_text() == f"{tmp_path}/lib/libmpi.so.12\n"


@needs_mpi
def test_under_mpirun(bench, monkeypatch):
    for name, value in LOCAL_MPI.items():
        monkeypatch.setenv(name, value)
    report = bench(f"all_reduce {SMALL} --against mpi", under=("mpirun", "-n", "2"))
    report.assert_right(rows=1)
    assert_compared(report, "mpi")
    report = bench(f"all_gather {SMALL} -t 2", under=("mpirun", "-n", "2"))
    report.assert_right(rows=1)
    assert report.json["config"]["ranks"] == 4


@needs_torch
@pytest.mark.slow
def test_under_torchrun(bench):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python")
    where = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    report = bench(f"all_reduce {SMALL} --api torch --against gloo", under=(*torchrun, *where))
    report.assert_right(rows=1)
    assert_compared(report, "gloo")


def test_a_wrong_result_on_another_rank_fails_the_run(bench, in_workers):
    in_workers("""
import accl

def all_reduce(self, array, op, out, real=accl.Communicator.all_reduce):
    real(self, array, op, out)
    if self.rank == 1 and out is not None:
        out[7] = -0.5

accl.Communicator.all_reduce = all_reduce
""")
    report = bench(f"all_reduce --np 2 {SMALL}")
    assert report.status == 1
    assert [(row[8], row[12]) for row in report.rows] == [("1", "0")]
    assert "# Out of bounds values : 1 FAILED" in report.out


@needs_mpi
@pytest.mark.slow
def test_a_peer_that_crashes_or_hangs_costs_only_its_own_results(bench, in_workers):
    in_workers("""
import os, time
if os.environ.get("FAULT") == "crash":
    os._exit(3)
if os.environ.get("FAULT") == "hang":
    time.sleep(600)
""")
    settings = "--setting mpi:FAULT=crash --setting mpi:FAULT=hang --setting mpi:default"
    report = bench(f"all_reduce --np 2 {SMALL} -T 15 --against mpi {settings}")
    report.assert_right(rows=1)
    failures = [run["failure"] for run in report.json["runs"].values()]
    assert failures[0] is failures[3] is None
    assert "exited" in failures[1]
    assert "no progress" in failures[2]
    assert all(half["peers"]["mpi.3"]["nwrong"] == 0 for half in report.halves)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_ranks_end_with_the_command(tmp_path, number):
    command = [sys.executable, "-m", "accl", "bench", "all_reduce", "--np=2", "-b4", "-i4", "-e64K"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as parent:
        next(line for line in parent.stdout if not line.startswith("#"))
        ranks = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
        parent.send_signal(number)
    assert len(ranks) == 2
    deadline = time.monotonic() + 30
    while any(map(is_running, ranks)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(is_running, ranks))
