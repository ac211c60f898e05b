"""ACCL_ACCELERATE, on jobs that are not edited."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from accl import train
from accl.cli import main
from accl_torch_autoload import ACCELERATIONS, accelerations
from ranks import Ranks
from tiny_models import Net, batch, fit

JOB = Path(__file__).with_name("unedited_job.py")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("", []),
        ("none", []),
        (" ALL", list(ACCELERATIONS)),
        ("unpad, compile", ["compile", "unpad"]),
    ],
)
def test_the_values(monkeypatch, text, parts):
    monkeypatch.setenv("ACCL_ACCELERATE", text)
    assert accelerations() == parts


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"ACCL_ACCELERATE": "compile,bf16"}, "is not valid; it takes: none, all"),
        ({"ACCL_ACCELERATE": "all", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, "does not load ACCL"),
    ],
)
def test_accl_run_refuses_what_would_do_nothing(monkeypatch, capfd, setting, message):
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    assert main(["run", "--via", "plugin", "/nonexistent"]) not in (0, 127)
    assert message in capfd.readouterr().err


def several_models(me):
    from accl.train.auto import Accelerator

    Accelerator(ACCELERATIONS)
    first, second, theirs = Net(), Net(depth=3), torch.compile(Net(), backend="eager")
    with torch.no_grad():
        first(batch(0))
    fit(first, 2)
    fit(second, 2, torch.optim.RMSprop(second.parameters()))
    fit(theirs, 2)
    assert not torch.nn.modules.module._global_forward_pre_hooks
    return [train.compile_status(model) is not None for model in (first, second, theirs)]


@pytest.mark.slow
def test_each_model_and_optimizer_is_found_and_rank_0_says_what_it_did(monkeypatch):
    monkeypatch.undo()  # So that the ranks are forked.
    with Ranks(2) as ranks:
        zero, one = ranks.attempt(several_models)
    assert zero.value == one.value == [True, True, False], zero
    assert "ACCL" not in one.stderr
    for words, times in {
        "SGD: applied fused_optimizer": 2,
        "RMSprop: skipped fused_optimizer (torch has no fused kernel": 1,
        "Net: applied compile; skipped recompute (it is not on a GPU); skipped unpad (": 2,
        "skipped compile (the job compiles it itself)": 1,
    }.items():
        assert zero.stderr.count(words) == times, zero.stderr


def fills_the_gpu(me, accelerate):
    from accl.train.auto import Accelerator

    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((1 << 30) / total)
    if accelerate:
        Accelerator(["recompute"])
    return fit(Net(12, inner=1024).cuda(), 4, rows=lambda step: 12_000)


@pytest.mark.gpu
def test_a_job_that_would_not_fit_is_recomputed():
    with Ranks(1) as plain, Ranks(1) as ours:
        assert plain.attempt(fills_the_gpu, False)[0].error_type == "OutOfMemoryError"
        (outcome,) = ours.attempt(fills_the_gpu, True)
    assert outcome.ok and "chosen" in outcome.stderr, outcome


@pytest.mark.slow
def test_under_accl_run(device):
    def run(setting):
        command = [sys.executable, "-m", "accl", "run", sys.executable, JOB, device.type]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | setting
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr

    (plain, _), (ours, printed) = run({}), run({"ACCL_ACCELERATE": "all"})
    assert ours.pop("losses") == pytest.approx(plain.pop("losses"), rel=1e-4)
    assert plain == {"tokens": [48] * 3, "fused": None, "types": ["torch.float32"], "loaded": False}
    assert ours["tokens"][-1] == 25 and ours["fused"] and ours["types"] == plain["types"]
    assert "LlamaForCausalLM: applied compile" in printed and "skipped diffusion" in printed
