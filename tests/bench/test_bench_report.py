"""`accl bench report`."""

import json
import random
import runpy
import shutil
import sys
from dataclasses import asdict
from xml.etree import ElementTree

import pytest

from accl.bench.report import pages
from accl.bench.report.figures import Figure
from accl.bench.report.machine import Machine
from accl.bench.report.testbeds import CHECKOUT, TESTBEDS
from accl.cli import build_parser, main
from release_files import SAMPLES

VERSION_1 = SAMPLES / "report"
MIB = 1 << 20
SMALL = "--bed host-2,pcie-8 --collective all_gather -d float -e 8K --seconds 0.001 --repeats 1"


def report(folder, words):
    return main(["bench", "report", "-o", str(folder), *words.split()])


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert report(folder, SMALL) == 0
    return folder


@pytest.fixture
def folder(measured, tmp_path, monkeypatch):
    """A copy to change. Plots take the longest, so these tests go without Matplotlib."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lacks = Machine._lacks
    monkeypatch.setattr(
        Machine, "_lacks", lambda self, need: "none" if need == "matplotlib" else lacks(self, need)
    )
    return shutil.copytree(measured, tmp_path / "report")


def test_a_report_has_tables_plots_and_what_was_skipped(measured):
    figures = json.loads((measured / "report.json").read_text())["figures"]
    assert [(f["size"], f["peer"]) for f in figures] == [(1024, "mpi"), (8192, "mpi")]
    text = (measured / "report.md").read_text()
    cells = [f"**{f['ratio']:.2f}**" if f["ratio"] < 1 else f"{f['ratio']:.2f}" for f in figures]
    assert f"| against MPI | {' | '.join(cells)} |" in text
    assert "| pcie-8 | no GPU was found |" in text
    assert (measured / "host-2.png").read_bytes().startswith(b"\x89PNG")


def test_resuming_keeps_only_what_the_same_command_measured(folder, capfd):
    assert report(folder, f"{SMALL} --resume") == 0
    assert "host-2.all_gather: kept" in capfd.readouterr().out
    assert report(folder, f"{SMALL} --resume --repeats 2 --budget 1e-9") == 0
    assert "host-2.all_gather: over the budget" in capfd.readouterr().out


def test_a_slower_figure_is_marked_and_a_machines_name_stays_text(folder):
    file = folder / "jobs/host-2.all_gather.json"
    job = json.loads(file.read_text()) | {"machine": "<b>a|b*"}
    for row, ratio in zip(job["result"]["results"], (0.5, 1.5), strict=True):
        row["in_place"]["peers"]["mpi"]["ratio"] = ratio
    file.write_text(json.dumps(job, indent=1), encoding="utf-16", newline="\r\n")
    assert report(folder, "--redraw") == 0
    text = (folder / "report.md").read_text()
    assert "| against MPI | **0.50** | 1.50 |" in text
    assert "| host-2 | all_gather, float | 1 KiB | 0.50 | - |" in text
    assert r"\<b\>a\|b\*" in text
    assert "| pcie-8 | no GPU was found |" in text


@pytest.mark.parametrize(
    ("spoil", "warning"),
    [
        (lambda job: json.dumps(job)[:99], "line 1"),
        (lambda job: json.dumps(job | {"version": 2}), "newer than this ACCL"),
        (lambda job: json.dumps(job | {"result": job["result"] | {"version": 2}}), "is newer"),
        (lambda job: json.dumps(job).replace("bus_bw", "x"), "in_place.bus_bw is missing"),
        (lambda job: json.dumps(job | {"bed": "tcp"}), "is named like tcp.all_reduce.json"),
        (lambda job: json.dumps(job | {"bed": "moon"}), "there is no testbed 'moon'"),
        (lambda job: json.dumps(job | {"result": {"results": [3]}}), "it is damaged"),
        (lambda job: "[]", "did not write it"),
    ],
)
def test_a_job_that_cannot_be_read_is_named_and_left(folder, capfd, spoil, warning):
    file = folder / "jobs/host-2.all_gather.json"
    file.write_text(spoiled := spoil(json.loads(file.read_text())))
    assert report(folder, "--redraw") == 0
    out, err = capfd.readouterr()
    assert f"ignoring {file}" in err and warning in err
    assert "0 figures" in out
    assert file.read_text() == spoiled


def test_a_newer_report_is_not_overwritten(folder, capfd):
    (folder / "report.json").write_text(newer := '{"format": "accl bench report", "version": 2}')
    assert report(folder, SMALL) == 1
    assert "newer than this ACCL" in capfd.readouterr().err
    assert (folder / "report.json").read_text() == newer


def test_version_1_stays_readable_and_its_names_stay_text(tmp_path, capfd):
    folder = shutil.copytree(VERSION_1, tmp_path / "report")
    for file in (folder / "jobs").iterdir():
        text = file.read_text().replace("Example CPU", "<b>$x^$\\u001b\\ud800 www.a.b")
        file.write_text(text.replace('"gloo"', '"gl\\u0001oo"'))
    assert report(folder, "--redraw --plot-format svg") == 0
    assert capfd.readouterr().err == ""
    figures = json.loads((folder / "report.json").read_text())["figures"]
    assert [(f["bed"], f["work"], f["size"]) for f in figures] == [
        ("host-2", "all_gather, float", 1024),
        ("train-cpu", "bert-tiny, ddp", 0),
    ]
    text = (folder / "report.md").read_text()
    assert r"\<b\>\$x^\$?? www\.a.b" in text and "| pcie-8 | no GPU was found |" in text
    for testbed, name in (("host-2", "<b>$x^$??"), ("train-cpu", "gl?oo")):
        assert name in "".join(ElementTree.parse(folder / f"{testbed}.svg").getroot().itertext())


def parts_of(value):
    """Each dict or list within `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from parts_of(value[key])


@pytest.mark.parametrize("name", ["host-2.all_gather", "train-cpu"])
def test_no_damage_to_a_field_crashes_it(tmp_path, name):
    (tmp_path / "jobs").mkdir()
    job, chance = json.loads((VERSION_1 / f"jobs/{name}.json").read_text()), random.Random(0)
    for part, key in list(parts_of(job)):
        sound = part[key]
        part[key] = chance.choice([None, None, -1, 0, 10**400, float("nan"), "x", [3], {}])
        (tmp_path / f"jobs/{name}.json").write_text(json.dumps(job))
        assert "figures" in pages.write(tmp_path, {}, None)
        part[key] = sound


def test_a_failed_job_is_listed_and_run_again(folder, monkeypatch, capfd):
    monkeypatch.setenv("ACCL_ALGO", "none")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    for _ in range(2):
        assert report(folder, f"{SMALL} --resume") == 1
    text = (folder / "report.md").read_text()
    assert "| host-2.all_gather | exit status 1" in text
    assert "| host-2 against mpi | mpirun is not on PATH |" in text


def test_the_cost_model_is_held_against_a_report(folder, capsys, monkeypatch):
    def printed(*words):
        monkeypatch.setattr(sys, "argv", ["cost_model.py", *map(str, words)])
        runpy.run_path(str(CHECKOUT / "benchmarks" / "cost_model.py"), run_name="__main__")
        return capsys.readouterr().out

    file = folder / "jobs" / "host-2.all_gather.json"
    job = json.loads(file.read_text())
    # The model has a rank copy twice the size, which at this rate takes a microsecond a byte.
    job["result"]["copy_rate"] = 2e6
    for row, slowness in zip(job["result"]["results"], (1, 2), strict=True):
        row["in_place"]["time"] = 2 * row["size"] * slowness
    file.write_text(json.dumps(job))
    assert "| `host-2` | 2 | 25% | -50% (all_gather, 8 KiB) |" in printed(folder)
    with pytest.raises(SystemExit, match="holds no report"):
        printed(folder / "jobs")


def test_every_job_is_a_valid_command(monkeypatch):
    from accl.bench.report.jobs import make_schedule
    from accl.cli.bench.sweep import make_options
    from accl.cli.bench.train import make_options as make_training

    monkeypatch.setattr(Machine, "_lacks", lambda self, need: None)
    machine, parser = Machine(None), build_parser()
    machine.cores = 16
    schedule = make_schedule(parser.parse_args(["bench", "report"]), machine)
    assert ({job.testbed for job in schedule.jobs}, schedule.skipped) == (set(TESTBEDS), {})
    for job in schedule.jobs:
        if job.testbed.kind == "script":
            assert any((CHECKOUT / word).is_file() for word in job.words), job
        else:
            make = make_options if job.testbed.kind == "sweep" else make_training
            assert make(parser.parse_args(job.words[1:]), None).against == job.testbed.peers


@pytest.mark.parametrize(
    ("name", "size", "ratio", "share", "reached"),
    [
        ("host-2", MIB, 0.5, None, "50%"),
        ("host-8", MIB, 2.1, None, None),
        ("host-8", 32 * MIB, 2.1, 0.9, "70%"),
        ("host-8", 32 * MIB, None, 0.9, None),
        ("pcie-8", MIB, 1.1, 0.2, None),
        ("pcie-8", 4 * MIB, 1.5, 0.96, None),
        ("pcie-8", 4 * MIB, 2.0, 0.5, None),
        ("pcie-8", 4 * MIB, 0.9, 0.9, "90%"),
        ("cloud-25", 32 * MIB, 5.0, 0.76, "80%"),
    ],
)
def test_the_aims(tmp_path, capsys, monkeypatch, name, size, ratio, share, reached):
    figure = Figure(name, "all_reduce, float", size, 1.0, "peer", ratio, None, share)
    (tmp_path / "report.json").write_text(json.dumps({"figures": [asdict(figure)]}))
    monkeypatch.setattr(sys, "argv", ["aims.py", str(tmp_path)])
    runpy.run_path(str(CHECKOUT / "benchmarks" / "aims.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert out.endswith(f"| {reached} |\n" if reached else "0 of 1 figures miss their aim\n")


def test_a_script_that_is_not_installed_is_still_quoted(folder, capfd):
    job = json.loads((folder / "jobs/host-2.all_gather.json").read_text())
    (folder / "jobs/a*b.json").write_text(json.dumps(job | {"bed": "a*b", "result": "62 ns"}))
    assert report(folder, "--redraw") == 0
    assert capfd.readouterr().err == ""
    text = (folder / "report.md").read_text()
    assert "## a\\*b" in text and "```\n62 ns\n```" in text
