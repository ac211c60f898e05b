import os
import pty
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import accl
from accl.bench.mpi_runs import LOCAL_MPI
from accl.cli import main
from accl.tune import profile, session
from accl.tune.display import Display
from accl.tune.probe import HOST, Case, Memory, Probe
from accl.tuning import COLLECTIVES
from places import failure_of, world
from ranks import free_port
from release_files import SAMPLES

TUNE = [sys.executable, "-m", "accl", "tune"]
BRIEFLY = ["--budget", "40", "--collectives", "all_reduce", "-b", "8K", "-e", "8K"]
SAMPLE = SAMPLES / "profile.json"


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The default place, which holds other clusters' rules."""
    monkeypatch.setenv("ACCL_PROFILE", "")
    monkeypatch.setenv("ACCL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    (tmp_path / "profile.json").write_bytes(SAMPLE.read_bytes())
    return tmp_path / "profile.json"


def run(*command, **env):
    done = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow
def test_it_adds_this_cluster_to_the_profile(path):
    done = run(*TUNE, *BRIEFLY, "--np", "2", "--device", "cpu", ACCL_ALGO="ring")
    *others, ours = profile.load(path)
    assert others == profile.load(SAMPLE) and ours.shape["hosts"] == "1 x 2 ranks"
    assert re.search(r"all_reduce +8 KiB +[\d,.]+ us +[\d,.]+ us", done.stdout)
    assert f"{len(ours.rules)} of 1 ranges got faster" in done.stdout
    said = [line for line in done.stderr.splitlines() if "of at most 40 s" not in line]
    assert said == ["accl tune: ACCL_ALGO is left out, since a profile serves every job"]


def test_without_a_terminal_it_shows_progress_in_lines(path, capsys):
    with Display(session.Request(path, False, 60, 0)) as display:
        for at in range(25):
            display.take({"at": at, "cuda": False, "collective": "gather", "nbytes": 4096})
    lines = [f"accl tune: {at} of at most 60 s  gather, 4 KiB" for at in (10, 20)]
    assert capsys.readouterr().err.splitlines() == lines


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_it_runs_under_a_launcher(path, launcher):
    words = ["mpirun", "-n", "2", *TUNE]
    if launcher == "torchrun":
        words = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        words += ["--master-addr", "127.0.0.1", "--master-port", str(free_port()), *TUNE[1:]]
    done = run(*words, *BRIEFLY, "--device", "cpu", ACCL_TRANSPORT="tcp", **LOCAL_MPI)
    assert done.stdout.count("Saved in") == 1
    assert profile.load(path)[-1].shape["transport"] == "tcp"


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_it_shows_progress_and_an_interruption_leaves_the_old_profile(path, number):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*TUNE, "--np", "2", "-e", "1M", "--device", "cpu"],
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as tune:
        os.close(theirs)
        shown = b""
        while not re.search(rb"of at most 60 s +all_reduce", shown):
            shown += os.read(ours, 4096)
        tune.send_signal(number)
        with pytest.raises(OSError):  # Once no rank holds the terminal any more.
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    assert tune.returncode in (128 + number, -number) and b"Traceback" not in shown
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == SAMPLE.read_bytes()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "or give --np"),
        ("--np 1", "not a whole number from 2"),
        ("--np 5000", "from 2 to 4096"),
        ("--np 2 --budget 1m", "not a time above 0"),
        ("--np 2 --budget 0", "not a time above 0"),
        ("--np 2 --collectives barrier", "not one of all_reduce"),
        ("--np 2 -b 2M -e 1M", "above the last"),
        ("--np 2 -e 2G", "1G at most"),
        ("--np 2 --netns a,b,c", "3 namespaces need as many ranks"),
        ("--np 2 -o {folder}", "is not a file"),
        ("--np 2 -o {folder}/profile.json/below", "Not a directory"),
        ("--np 2 -o {folder}/newer", "is newer than this ACCL"),
    ],
)
def test_bad_input_is_refused_before_any_measuring(path, capsys, words, cause):
    path.with_name("newer").write_text('{"format": "accl-profile", "version": 2}')
    try:
        status = main(["tune", *words.format(folder=path.parent).split()])
    except SystemExit as stop:
        status = stop.code
    assert status and cause in capsys.readouterr().err


class Spoiled:
    """A group whose calls leave one element of rank 0's result wrong."""

    def __init__(self, comm, name):
        self.comm, self.name, self.target = comm, name, None

    def __getattr__(self, name):
        method = getattr(self.comm, name)

        def spoil(array, *arguments, **options):
            method(array, *arguments, **options)
            if self.comm.rank == 0 and array.dtype == np.float32:
                self.target[499] += 1

        return spoil if name == self.name else method


def check_spoiled_calls(me):
    messages = []
    for name in COLLECTIVES:
        probe = Probe(spoiled := Spoiled(world(me), name), HOST, 6000, time.monotonic())
        spoiled.target = probe._target
        messages.append(failure_of(lambda: probe.check(Case(name, 2000), [])).message)  # noqa: B023
    return messages


def test_a_wrong_result_on_one_rank_stops_all(shared_ranks):
    for messages in shared_ranks(2).run(check_spoiled_calls):
        assert [message.split(" of 2000 bytes gave a wrong")[0] for message in messages] == [
            *COLLECTIVES
        ]


def tune_with_a_budget_of_its_own(me, path):
    request = session.Request(path, False, 5 + (me.rank == 1), time.monotonic())
    with pytest.raises(accl.MismatchError) as caught:
        session.run_rank(request, accl.launcher.detect(), print)
    return str(caught.value)


def test_ranks_with_different_flags_are_told_so(shared_ranks, path):
    for message in shared_ranks(2).run(tune_with_a_budget_of_its_own, path):
        assert re.match("rank 1 got `--budget 6 .*, but rank 0 got `--budget 5 ", message)


def test_a_lack_of_memory_names_the_flag():
    def full(array):
        raise MemoryError("the GPU is full")

    with (
        accl.Communicator(accl.unique_id(), 0, 1) as comm,
        pytest.raises(accl.SystemCallError, match="8 KiB, so lower -e: the GPU is full"),
    ):
        Probe(comm, Memory(0, full), 8192, 0)


def rules_on_a_gpu(me):
    with accl.Communicator.from_env() as comm:
        before = comm.rules()
        comm.attach_device(0)
        return before, comm.rules()


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_cuda_calls_are_tuned_with_either_library(path, tmp_path, shared_ranks, library):
    other = "torch" if library == "cupy" else "cupy"
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{other!r}] = None")
    hidden = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    words = ["--np", "2", "-b", "4M", "-e", "4M", "--budget", "15" if other == "torch" else "30"]
    done = run(*TUNE, *BRIEFLY, *words, PYTHONPATH=hidden)
    assert re.search(r"CUDA all_reduce +4 MiB +[\d,.]+ us", done.stdout)
    host, gpu = profile.load(path)[2:]
    profile.save(path, [gpu._replace(rules=[accl.tuning.Rule("gather", True, channels=3)])])
    for before, after in shared_ranks(2, ACCL_PROFILE=str(path)).run(rules_on_a_gpu):
        assert before == host.rules and after == host.rules + profile.load(path)[3].rules
