"""Finding the other ranks, and refusing a job whose ranks do not fit together."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import accl
from accl.launcher import detect
from places import Place, assert_works, failure_of
from ranks import Ranks, free_port

SCRIPT = Path(__file__).with_name("launched.py")


def launch(command, how, folder):
    process = subprocess.Popen([*command, SCRIPT, how, folder])
    try:
        assert process.wait(120) == 0
    finally:
        process.terminate()  # Not kill(): the launcher must get to end its ranks.
        process.wait()
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"0": "6", "1": "6"}


def mpirun(count):
    if "Open MPI" not in subprocess.getoutput("mpirun --version"):
        pytest.skip("needs Open MPI's mpirun")
    options = f"--allow-run-as-root --oversubscribe --bind-to none -np {count}"
    return f"mpirun {options} --mca btl self,vader --mca oob_tcp_if_include lo".split()


def torchrun(count):
    pytest.importorskip("torch")
    options = f"--nproc-per-node {count} --master-addr 127.0.0.1 --master-port {free_port()}"
    return [sys.executable, "-m", "torch.distributed.run", *options.split()]


@pytest.mark.parametrize("how", ["env", "mpi"])
def test_mpirun(how, tmp_path):
    if how == "mpi":
        pytest.importorskip("mpi4py")
    launch([*mpirun(2), sys.executable], how, tmp_path)


def test_ported_calls_give_what_mpi4py_gives():
    pytest.importorskip("mpi4py")
    script = Path(__file__).with_name("beside_mpi4py.py")
    command = ["timeout", "90", *mpirun(3), sys.executable, "-m", "mpi4py", script]
    assert subprocess.check_output(command) == b"alike" * 3


def test_torchrun_inside_mpirun(tmp_path):
    launch([*mpirun(1), *torchrun(2)], "env", tmp_path)


def test_torchrun(tmp_path):
    launch(torchrun(2), "env", tmp_path)


COPY_RANK = ["sh", "-c", 'RANK=$OMPI_COMM_WORLD_RANK "$@"; exit', "-"]


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("RANK=0 WORLD_SIZE=1", []),
        ("RANK=0 WORLD_SIZE=2", []),
        ("RANK=0 WORLD_SIZE=2", COPY_RANK),
        ("RANK=2 WORLD_SIZE=3 TORCHELASTIC_RUN_ID=outer", []),
    ],
    ids=["a pod of one", "as many", "a script copies the rank", "inside torchrun"],
)
def test_mpirun_wins_over_what_it_inherits(outer, inner, tmp_path):
    launch(["env", *outer.split(), *mpirun(2), *inner, sys.executable], "env", tmp_path)


def test_a_program_that_starts_ranks_wins_over_what_it_inherits():
    """As one task of srun may start a worker for each GPU."""
    show = "from accl.launcher import detect; print(detect().rank, detect().size)"
    start = ["sh", "-c", 'RANK=3 WORLD_SIZE=$0 "$@"; exit', "8", sys.executable, "-c", show]
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "WORLD_SIZE": "8"}
    assert subprocess.check_output(start, env=os.environ | step, timeout=60) == b"3 8\n"


@pytest.mark.parametrize("inner", [[], ["sh", "-c", 'RANK=0 WORLD_SIZE=1 "$@"; exit', "-"]])
def test_launchers_that_cannot_be_told_apart_are_both_named(inner):
    step = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
    stale = {} if inner else {"RANK": "0", "WORLD_SIZE": "1"}
    command = [*inner, sys.executable, "-c", "import accl; accl.Communicator.from_env()"]
    done = subprocess.run(command, env=os.environ | step | stale, capture_output=True, timeout=60)
    assert b"RANK=0 with WORLD_SIZE=1 and SLURM_PROCID=1 with SLURM_STEP_NUM_TASKS=2" in done.stderr


def join_twice(me):
    with accl.Communicator.from_env() as first, accl.Communicator.from_env() as second:
        assert_works(first, Place("cpu"))
        assert_works(second, Place("cpu"))
        return detect().name, first.rank


def test_srun():
    def task(rank):
        step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
        return {"RANK": "", "MASTER_PORT": "", "SLURM_PROCID": str(1 - rank), **step}

    with Ranks(2) as ranks:
        for rank in range(2):
            ranks.run(set_environment, task(rank), on=[rank])
        assert ranks.run(join_twice) == [("srun", 1), ("srun", 0)]


def set_environment(me, variables):
    os.environ.update(variables)


TORCHRUN = {
    "RANK": "5",
    "WORLD_SIZE": "8",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "4",
    "MASTER_ADDR": "node0.invalid",
    "MASTER_PORT": "29500",
}
SRUN = {
    "SLURM_PROCID": "9",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_STEP_NODELIST": "rack[2-3]-gpu[03,09],cpu1",
    "SLURM_JOB_ID": "77",
}
# As Slurm 22.05 sets them for `srun -n2 -w node02 : -n1 -w node01`.
HETEROGENEOUS = {
    "SLURM_HET_SIZE": "2",
    "SLURM_PROCID": "1",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "0",
    "SLURM_GTIDS": "0,1",
    "SLURM_STEP_TASKS_PER_NODE": "1,2",
    "SLURM_STEP_NODELIST": "node[01-02]",
}
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}
# On the second node, where mpirun has started its daemon with srun.
OPEN_MPI_IN_SLURM = {
    "OMPI_COMM_WORLD_RANK": "2",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "0",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "SLURM_JOB_NODELIST": "node[09-10]",
    "SLURM_STEP_NODELIST": "node10",
}


@pytest.mark.parametrize(
    ("environ", "wanted"),
    [
        (TORCHRUN, ("torchrun", 5, 8, 1, 4, "node0.invalid")),
        ({**SRUN, "RANK": "9", "WORLD_SIZE": "11"}, ("srun", 9, 11, 1, 3, "rack2-gpu03")),
        (OPEN_MPI_IN_SLURM, ("mpirun", 2, 4, 0, 2, "node09")),
        ({**TORCHRUN, "LOCAL_WORLD_SIZE": "8"}, ("torchrun", 5, 8, 1, 8, "")),
        ({"RANK": "1", "WORLD_SIZE": "2"}, ("torchrun", 1, 2, 1, 2, "")),
        (SRUN, ("srun", 9, 11, 1, 3, "rack2-gpu03")),
        ({**SRUN, "SLURM_DISTRIBUTION": "arbitrary"}, ("srun", 9, 11, 1, 3, "")),
        (HETEROGENEOUS, ("srun", 1, 3, 1, 2, "")),
        ({**HETEROGENEOUS, "MASTER_ADDR": "node02"}, ("srun", 1, 3, 1, 2, "node02")),
        (HYDRA, ("mpirun", 1, 2, 1, 2, "")),
    ],
)
def test_detect_reads_each_launcher(environ, wanted):
    found = detect(environ)
    assert (found.name, found.rank, found.size, found.local_rank, found.local_size) == wanted[:5]
    assert found.host == wanted[5]
    assert found.port not in (0, 29500)


def test_a_batch_script_is_not_a_rank():
    assert detect({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None


def test_torchruns_with_the_default_run_id_have_tokens_of_their_own():
    def job(folder, rank):
        file = f"/tmp/torchelastic_a/none_{folder}/attempt_0/{rank}/error.json"
        return detect({**TORCHRUN, "LOCAL_WORLD_SIZE": "8", "TORCHELASTIC_ERROR_FILE": file}).job

    assert job("x", 0) == job("x", 1) != job("y", 0)


def test_a_restart_is_a_new_job():
    local = {**TORCHRUN, "LOCAL_WORLD_SIZE": "8"}
    assert detect(local).job != detect({**local, "TORCHELASTIC_RESTART_COUNT": "1"}).job


def test_hosts_that_count_restarts_differently_are_one_job():
    assert detect(TORCHRUN).job == detect({**TORCHRUN, "TORCHELASTIC_RESTART_COUNT": "1"}).job


@pytest.mark.parametrize("change", [{"RANK": "8"}, {"WORLD_SIZE": "x"}, {"MASTER_PORT": "70000"}])
def test_a_bad_launcher_variable_is_named(change):
    with pytest.raises(accl.InvalidArgumentError, match=next(iter(change))):
        detect({**TORCHRUN, **change})


def test_from_env_without_a_launcher_says_what_to_do(monkeypatch):
    for name in ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(accl.InvalidArgumentError, match="torchrun, mpirun or srun"):
        accl.Communicator.from_env()


@pytest.mark.parametrize(("id", "rank"), [(b"short", 0), (bytes(128), 0), (None, 2), (None, "0")])
def test_a_bad_id_or_rank_is_an_error(id, rank):
    with pytest.raises(accl.InvalidArgumentError):
        accl.Communicator(id or accl.unique_id(), rank, 2, timeout=5)


def make_id(me):
    return accl.unique_id()


def join_wrongly(me, id, ranks, sizes, setting):
    with pytest.MonkeyPatch.context() as patch:
        if setting and me.rank == 1:
            patch.setenv(setting, "1")
        return failure_of(lambda: accl.Communicator(id, ranks[me.rank], sizes[me.rank], timeout=20))


@pytest.mark.parametrize(
    ("numbers", "sizes", "setting", "words"),
    [
        ([0, 1, 2], [3, 3, 4], None, ["3", "4"]),
        ([0, 1, 1], [3, 3, 3], None, ["rank 1"]),
        ([0, 1, 2], [3, 3, 3], "ACCL_DETERMINISTIC", ["ACCL_DETERMINISTIC=1", "rank 1"]),
    ],
    ids=["sizes", "one rank twice", "settings"],
)
def test_ranks_that_do_not_fit_fail_at_start_up(shared_ranks, numbers, sizes, setting, words):
    ranks = shared_ranks(3)
    id = ranks.run(make_id)[0]
    for failure in ranks.run(join_wrongly, id, numbers, sizes, setting):
        assert failure.kind is accl.MismatchError, failure
        assert all(word in failure.message for word in words), failure


def test_a_rank_that_never_starts_is_named():
    with pytest.raises(accl.TimedOutError, match="rank 1"):
        accl.Communicator(accl.unique_id(), 0, 2, timeout=0.3)
