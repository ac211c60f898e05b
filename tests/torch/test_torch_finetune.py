"""examples/finetune.py under torchrun, against Gloo."""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ranks import free_port
from torch_ranks import LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"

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


@pytest.fixture(scope="module")
def gloo_losses(tmp_path_factory):
    """They are the same with FSDP2."""
    return finetune(tmp_path_factory.mktemp("gloo"), "gloo", "ddp", "--steps=6", timeout=600)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
def test_pretrained_losses_match_gloo(tmp_path, gloo_losses, parallel):
    ours = finetune(tmp_path, "accl", parallel, "--steps=6", timeout=600)
    assert ours == pytest.approx(gloo_losses, rel=1e-6)
    assert ours[0] < 6  # Random weights would give 11.
    assert sum(ours[3:]) < sum(ours[:3])


@pytest.fixture(scope="module")
def cuda_runs(tmp_path_factory):
    """Side by side, since most of their time goes on starting."""
    folder = tmp_path_factory.mktemp("losses")
    options = "--device=cuda", "--from-config", "--steps=4"
    with ThreadPoolExecutor(3) as pool:
        return {
            run: pool.submit(finetune, folder, *run, *options, timeout=100)
            for run in [("gloo", "ddp"), ("accl", "ddp"), ("accl", "fsdp2")]
        }


@pytest.mark.gpu
@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
def test_cuda_losses_match_gloo(cuda_runs, parallel):
    ours = cuda_runs["accl", parallel].result()
    assert ours[-1] < ours[0] - 1
    assert ours == pytest.approx(cuda_runs["gloo", "ddp"].result(), rel=1e-3)
