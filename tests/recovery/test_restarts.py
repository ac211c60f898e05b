"""Runs the examples. torchrun's stores listen on every address, so it gets a namespace."""

import contextlib
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from places import DEVICES
from ranks import Ranks

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
TRAINING = ["--steps=30", "--save-every=10"]
ENV = {**os.environ, "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
ETCD = "http://127.0.0.1:2379"
# Add "etcd" for torch's older backend.
ETCD_BACKENDS = os.environ.get("ETCD_BACKENDS", "etcd-v2").split()


@contextlib.contextmanager
def running(command, log):
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=ENV, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        # SIGTERM first, because only torchrun can end its workers.
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(35)


def train(me, path, device):
    sys.argv = ["elastic.py", *TRAINING, f"--checkpoint={path}", f"--device={device}"]
    runpy.run_path(str(EXAMPLES / "elastic.py"), run_name="__main__")


@pytest.fixture(scope="module")
def undisturbed(adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")

    def weights(device):
        if not (path := folder / device).exists():
            with Ranks(2, {"NCCL_SOCKET_IFNAME": "lo"}) as ranks:
                ranks.run(train, path, device)
        return torch.load(path)["model"]

    return weights


def train_through_a_kill(prefix, folder, agents, options, device="cpu"):
    """Two workers in all. Returns the final weights."""
    command = [
        *(*prefix, sys.executable, "-m", "torch.distributed.run", *options),
        *(f"--nnodes={agents}", f"--nproc-per-node={2 // agents}", "--max-restarts=2"),
        *("--rdzv-id=job", "--local-addr=127.0.0.1", EXAMPLES / "elastic.py", *TRAINING),
        *(f"--checkpoint={folder / 'model.pt'}", f"--device={device}", "--kill-at=15"),
    ]
    logs = [folder / f"agent{number}.log" for number in range(agents)]
    with contextlib.ExitStack() as stack, contextlib.suppress(subprocess.TimeoutExpired):
        processes = [stack.enter_context(running(command, log)) for log in logs]
        for process in processes:
            process.wait(300)
    output = "".join(log.read_text() for log in logs)
    assert [process.returncode for process in processes] == [0] * agents, output
    assert "2 ranks start after step 0" in output
    assert "2 ranks start after step 10" in output
    state = torch.load(folder / "model.pt")
    assert state["step"] == 30
    return state["model"]


@pytest.mark.parametrize("device", DEVICES)
def test_training_resumes_with_c10d_s_store_which_outlives_the_restart(
    hosts, undisturbed, tmp_path, device
):
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400"]
    wanted = undisturbed(device)
    weights = train_through_a_kill(hosts(1).prefix(0), tmp_path, 1, options, device)
    torch.testing.assert_close(weights, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ETCD_BACKENDS)
def test_training_resumes_on_two_agents_with_etcd(hosts, undisturbed, tmp_path, backend):
    pytest.importorskip("etcd")
    if not shutil.which("etcd"):
        pytest.skip("needs etcd, from the package etcd-server")
    wanted, prefix, peers = undisturbed("cpu"), hosts(1).prefix(0), "http://127.0.0.1:2380"
    server = [
        *(*prefix, "etcd", "--enable-v2", f"--data-dir={tmp_path / 'etcd'}", "--name=test"),
        *(f"--listen-client-urls={ETCD}", f"--advertise-client-urls={ETCD}"),
        *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
        *(f"--initial-cluster=test={peers}", "--election-timeout=500"),
    ]
    log = tmp_path / "etcd.log"
    with running(server, log) as etcd:
        deadline = time.monotonic() + 60
        while "ready to serve client requests" not in log.read_text():
            assert etcd.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        options = [f"--rdzv-backend={backend}", "--rdzv-endpoint=127.0.0.1:2379"]
        weights = train_through_a_kill(prefix, tmp_path, 2, options)
    torch.testing.assert_close(weights, wanted, rtol=0, atol=0)


def test_the_shrink_example_finishes_without_rank_0(tmp_path):
    with running([sys.executable, EXAMPLES / "shrink.py"], tmp_path / "log") as process:
        status = process.wait(120)
    output = (tmp_path / "log").read_text()
    assert status == 0, output
    assert "lost (0,)" in output
    assert "3 ranks found [2.0, -3.0, 0.5]" in output
