"""examples/finetune.py against Gloo."""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ranks import Ranks, free_port
from torch_ranks import LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
RUNS = [("gloo", "ddp"), ("accl", "ddp"), ("accl", "fsdp2")]

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("transformers") is None, reason="needs transformers"
)


def finetune(folder, backend, parallel, *options, timeout):
    losses = folder / f"{backend}-{parallel}.json"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", EXAMPLE]
    command += [f"--backend={backend}", f"--parallel={parallel}", f"--losses={losses}", *options]
    with subprocess.Popen(
        command,
        # Without huge pages, much of a step goes on page faults.
        env={**os.environ, **LOOPBACK, "THP_MEM_ALLOC_ENABLE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.terminate()  # Not kill: torchrun must get to end its ranks.
            output = f"timed out\n{job.communicate()[0]}"
    assert job.returncode == 0, f"{backend} with {parallel}:\n{output[-6000:]}"
    return json.loads(losses.read_text())


def run_example(me, port, losses, backend, parallel):
    os.environ["MASTER_PORT"] = str(port)
    options = f"--backend={backend}", f"--parallel={parallel}", f"--losses={losses}"
    sys.argv = [EXAMPLE.name, "--steps=3", "--batch=1", "--length=24", *options]
    runpy.run_path(str(EXAMPLE), run_name="__main__")


@pytest.mark.slow
def test_pretrained_losses_match_gloo(tmp_path):
    """In one pair of processes, since their imports take longer than the steps."""
    losses = {}
    # Without huge pages, much of a step goes on page faults.
    with Ranks(2, LOOPBACK | {"THP_MEM_ALLOC_ENABLE": "1"}) as ranks:
        for run in RUNS:
            ranks.run(run_example, free_port(), tmp_path / "losses", *run, timeout=600)
            losses[run] = json.loads((tmp_path / "losses").read_text())
    wanted = losses["gloo", "ddp"]
    assert len(wanted) == 3
    assert max(wanted) < 7  # Random weights would give 11.
    assert losses["accl", "ddp"] == pytest.approx(wanted, rel=1e-6)
    assert losses["accl", "fsdp2"] == pytest.approx(wanted, rel=1e-6)


@pytest.fixture(scope="module")
def cuda_runs(tmp_path_factory):
    """Side by side, since most of their time goes on starting."""
    folder = tmp_path_factory.mktemp("losses")
    options = "--device=cuda", "--from-config", "--steps=4"
    with ThreadPoolExecutor(3) as pool:
        return {run: pool.submit(finetune, folder, *run, *options, timeout=100) for run in RUNS}


@pytest.mark.gpu
@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
def test_cuda_losses_match_gloo(cuda_runs, parallel):
    ours = cuda_runs["accl", parallel].result()
    assert ours[-1] < ours[0] - 1
    assert ours == pytest.approx(cuda_runs["gloo", "ddp"].result(), rel=1e-3)
