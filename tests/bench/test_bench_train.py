"""`accl bench train`. It forks, so real runs get a process of their own."""

import json
import math
import os
import re
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from accl.bench.mpi_runs import LOCAL_MPI
from accl.bench.train import table
from accl.bench.train.options import Case
from accl.bench.train.runs import Outcome, plan
from accl.bench.train.summary import summarize
from accl.cli import build_parser, main
from accl.cli.bench.train import make_options
from release_files import lost_keys, stored


def parse(words):
    return make_options(build_parser().parse_args(["bench", "train", *words.split()]), None)


def train(tmp_path, words, under=()):
    file = tmp_path / "train.json"
    command = [*under, sys.executable, "-m", "accl", "bench", "train", "-J", file, *words.split()]
    done = subprocess.run(
        command, env=LOCAL_MPI | os.environ, capture_output=True, text=True, timeout=600
    )
    assert file.exists(), done.stderr
    return done, json.loads(file.read_text())


def summary_of(words, **changes):
    """A step takes 0.1 s alone, 0.2 s without communication, 0.25 s on ACCL and 1 s on a peer."""
    options = parse(f"--np 2 --batch 5 --model bert-tiny {words}")
    runs = plan(options)
    for run in runs:
        seconds = {"compute": 0.2, "accl": 0.25, "nccl-plugin": 0.5}.get(run.name, 1.0)
        steps = [[seconds / 2] * 3, [seconds, 9 * seconds, seconds]]
        outcome = Outcome(10, steps, {}, [4.0, 2.0], True, 0, alone=0.1)
        run.facts = {"ranks_on_a_gpu": 2}
        run.outcomes[Case("bert-tiny", "ddp")] = replace(outcome, **changes.get(run.name, {}))
    return summarize(options, runs)


def test_the_figures_follow_from_the_slowest_ranks_median():
    summary = summary_of("--against nccl,nccl-plugin")
    names = ("samples_per_second", "exposed_seconds", "efficiency", "ratio")
    rows = summary["results"][0]["runs"]
    assert [rows["accl"][name] for name in names] == pytest.approx([40, 0.05, 0.4, 1])
    assert [rows["nccl"][name] for name in names] == pytest.approx([10, 0.8, 0.1, 4])
    text = "\n".join(table.lines(summary))
    assert "50% efficiency at best" in text
    assert re.search("of 4.00x over NCCL, 2.00x .* transport, and 2.00x .* time-slicing", text)
    assert summary["okay"]


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"losses": [4.0, 2.001]}, None),
        ({"losses": [4.1, 2.0]}, "the loss differs"),
        ({"losses": [4.0, math.nan]}, "the loss is not finite"),
        ({"copies_agree": False}, "ranks ended with different weights"),
    ],
)
def test_a_run_that_trains_differently_is_wrong(change, fault):
    summary = summary_of("--against gloo", accl=change)
    rows = summary["results"][0]["runs"]
    assert (rows["accl"]["fault"], rows["gloo"]["fault"]) == (fault, None)
    assert summary["okay"] == (not fault)
    assert ("WRONG" in "".join(table.lines(summary))) == bool(fault)
    json.dumps(summary, allow_nan=False)


def test_compression_may_move_the_loss():
    name = "accl ACCL_COMPRESSION=powersgd"
    summary = summary_of("--setting accl:ACCL_COMPRESSION=powersgd", **{name: {"losses": [4, 3]}})
    assert summary["results"][0]["runs"][name]["loss_gap"] == 0.5
    assert summary["okay"]


def test_a_setting_that_names_the_plugin_cannot_run_without_it():
    *_, peer, named = plan(parse("--against nccl-plugin --setting nccl:NCCL_NET_PLUGIN=accl"))
    assert named.setting == peer.setting and peer.setting["NCCL_NET"] == "ACCL"
    assert peer.setting["NCCL_NET_PLUGIN"].endswith("/libnccl-net-accl.so")


def test_each_part_of_the_step_is_ablated_on_the_models_that_it_suits():
    options = parse("--np 2 --model bert-tiny,sft-tiny --ablate step --against compile-default")
    runs = {run.name: run for run in plan(options)}
    assert "+ diffusion" not in runs and "flat ring" not in runs
    assert [case.model for case in runs["+ unpad"].cases(options)] == ["sft-tiny"]
    assert runs["+ O2"].parts == plan(parse("--accelerate all"))[-1].parts
    summary = summary_of("--against compile-default")
    assert summary["results"][0]["loss_reference"] == "accl"
    assert summary["results"][0]["runs"]["compile-default"]["exposed_seconds"] is None


@pytest.mark.slow
def test_the_parts_of_the_step_keep_the_loss(tmp_path):
    parts = "fused_optimizer,unpad,balance,diffusion,mixed_precision,recompute"
    done, summary = train(
        tmp_path, f"--np 2 --model sft-tiny,dreambooth-tiny -n 2 --accelerate {parts}"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for result in summary["results"]:
        assert 0 < result["runs"]["accelerated"]["loss_gap"] < 0.01
    assert done.stdout.count("accelerated chose") == 2


def test_hsdp_shards_within_a_host():
    assert parse("--parallel hsdp --np 6 --netns a,b,c").shard == 2
    assert parse("--parallel hsdp --np 8").shard == 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model gpt", "resnet-50"),
        ("--parallel hsdp --np 3", "hsdp needs two or more copies"),
        ("--parallel hsdp --np 4 --shard 3", "does not divide 4"),
        ("--shard 2 --np 4", "needs --parallel hsdp"),
        ("--against nccl-plugin --device cpu", "needs --device cuda"),
        ("--model resnet-tiny --batch 1", "batch normalization"),
        ("--wire-rate 2gbit", "--netns"),
        ("--np 2 --netns accl-none-a,accl-none-b", "cannot enter"),
        ("--plot plot.gif", ".png, .svg or .pdf"),
        ("-J /none/train.json", "cannot write"),
        ("-n 0", "not a whole number"),
    ],
)
def test_bad_flags_are_explained(capfd, words, message):
    try:
        status = main(["bench", "train", *words.split()])
    except SystemExit as stop:
        status = stop.code
    out, err = capfd.readouterr()
    assert (bool(status), out) == (True, "")
    assert message in err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "peer"), [("cpu", "gloo"), pytest.param("cuda", "nccl", marks=pytest.mark.gpu)]
)
def test_every_strategy_and_backend_trains_alike(tmp_path, device, peer):
    done, summary = train(
        tmp_path,
        f"--np 4 --device {device} --precision fp32 --against {peer} --parallel ddp,fsdp2,hsdp "
        "--model resnet-tiny,bert-tiny,llama-tiny --batch 2 -w 1 -n 2",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(summary["results"]) == 9
    if peer == "gloo":
        assert lost_keys(stored("train.json"), summary) == []
    first = {}
    for result in summary["results"]:
        assert list(result["runs"]) == ["accl", peer]
        assert min(result["alone_seconds"], result["compute_seconds"]) > 0
        for row in result["runs"].values():
            losses = first.setdefault(result["model"], row["losses"])
            assert row["losses"] == pytest.approx(losses, rel=1e-5)
            # The third step sees the first batch again, and has learned more than that tolerance.
            assert losses[2] < losses[0] * (1 - 1e-4)
            assert [len(steps) for steps in row["steps"]] == [2] * 4


@pytest.mark.slow
def test_under_a_launcher_a_failed_run_costs_only_its_own_results(tmp_path):
    plot = tmp_path / "train.svg"
    done, summary = train(
        tmp_path,
        f"--model llama-tiny -w 2 -n 2 --ablate communication --tuning-steps 8 --plot {plot} "
        "--setting accl:ACCL_ALGO=none --setting accl:TEXT=$x^<b>$",
        under=("mpirun", "-n", "2"),
    )
    assert done.returncode
    assert [name for name, run in summary["runs"].items() if run["failure"]] == [
        "accl ACCL_ALGO=none"
    ]
    assert "ACCL_ALGO=none is not valid" in done.stderr
    assert done.stdout.count("llama-tiny, ddp") == 1
    rows = summary["results"][0]["runs"]
    assert set(rows) == set(summary["runs"]) - {"compute", "accl ACCL_ALGO=none"}
    assert not any(row["fault"] for row in rows.values())
    assert [name for name, row in rows.items() if row["tuned"] is not None] == ["+ autotune"]
    assert rows["or + PowerSGD"]["loss_gap"] > rows["+ Hybrid+"]["loss_gap"] == 0
    assert set(rows) <= set(ElementTree.parse(plot).getroot().itertext())
