"""What release 0.1.0 stored opens whole. What ACCL only writes still has that release's keys."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import accl
import release_files as files
from accl import _core, topo
from accl.bench.report import stored as report_folder
from accl.bench.report.machine import Machine
from accl.diagnose import records
from accl.tune import profile
from accl.tuning import Rule
from ranks import Ranks
from release_files import LOOPBACK, STORED, lost_keys, stored
from watching import command, files_of

pytestmark = pytest.mark.timeout(300)
JOB = STORED / "job"


@pytest.fixture
def output_of(capsys):
    def run(words, *more):
        status, out, err = command(capsys, *words.split(), *more)
        assert (status, err) == (0, "")
        return out

    return run


def run_accl(words, *more, **env):
    done = subprocess.run(
        [sys.executable, "-m", "accl", *words.split(), *more],
        env=os.environ | LOOPBACK | env,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def holds(old, new):
    """Whether `new` has every value of `old`. It may have more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(holds, old, new))
    return old == new


def pick(entry, keys):
    return [entry.get(key) for key in keys.split()]


def test_a_lost_key_or_a_changed_type_is_found():
    old = {"a": [{"b": 1, "c": None}], "d": "text", "e": [1], "f": 1}
    assert lost_keys(old, {"a": [{"c": 2}], "d": 1, "e": [], "f": 0.5}) == [".a[].b", ".d", ".e"]


@pytest.mark.parametrize("name", ["mesh", "switch"])
def test_a_topology_keeps_every_value(output_of, name):
    file = STORED / f"{name}.json"
    assert holds(stored(file.name), json.loads(output_of("topo --json", file)))
    assert topo.load(file).setting(assumed=True) == file.with_suffix(".setting").read_text().strip()


@pytest.mark.parametrize(("name", "kind"), [("mesh", "nvlink"), ("switch", "nvswitch")])
def test_accl_machine_gives_the_core_its_links(name, kind):
    line = (STORED / f"{name}.setting").read_text().strip()
    machine = stored(f"{name}.json")
    answer = _core.explain("all_reduce", 1 << 30, "float32", line, len(machine["gpus"]), 1, True)
    busiest = answer["busiest_link"]
    assert busiest["kind"] == kind
    assert busiest["lanes"] in {link["lanes"] for link in machine["links"]}
    linked = {frozenset(pick(link, "source target")) for link in machine["links"]}
    edges = {frozenset(edge) for tree in answer["trees"] for edge in tree["edges"]}
    assert edges == (linked if kind == "nvlink" else set())


def test_a_plan_keeps_its_keys(output_of):
    old, new = stored("plan.json"), json.loads(output_of(files.PLAN, STORED / "mesh.json"))
    assert lost_keys(old, new) == []
    same = "version collective bytes dtype gpus ranks_per_host hosts modelled algorithm"
    assert pick(new, same) == pick(old, same)
    times = "seconds bound_seconds"  # The model may improve, but not change its unit.
    assert pick(new, times) == pytest.approx(pick(old, times), rel=0.5)
    assert sum(tree["share"] for tree in new["trees"]) == pytest.approx(1)
    for tree in new["trees"]:
        assert sorted([tree["root"], *(child for _, child in tree["edges"])]) == old["gpus"]


def rules_of_a_job(me, env):
    os.environ.update(env)
    with accl.Communicator.from_env(timeout=60) as comm:
        return comm.rules()


def test_a_job_follows_the_profile(tmp_path):
    text = (STORED / "profile.json").read_text()
    (cluster,) = stored("profile.json")["clusters"]
    rules = [Rule(**rule) for rule in cluster["rules"]]
    assert profile.load(STORED / "profile.json") == [(cluster["shape"], rules)]

    # The name that the release would give this machine's processor.
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    model = " ".join(re.findall(r"^(?:model name|CPU part)\s*:(.*)", first, re.M)[-1].split())
    cpu = f"{model} with {os.cpu_count()} thread{'s' * (os.cpu_count() > 1)}"
    (tmp_path / "profile.json").write_text(text.replace("Example CPU with 2 threads", cpu))
    (tmp_path / "profile.json").chmod(0o644)  # Jobs ignore one that other users can change.
    env = {"ACCL_PROFILE": "", "ACCL_CACHE_DIR": str(tmp_path), "ACCL_TRANSPORT": "tcp"}
    env["ACCL_MACHINE"] = (STORED / "mesh.setting").read_text().strip()
    with Ranks(2, LOOPBACK) as ranks:
        assert ranks.run(rules_of_a_job, env) == [rules, rules]


def test_records_keep_every_operation():
    for file in JOB.glob("*.record.json"):
        old, record = json.loads(file.read_text()), records.load(file)
        assert [record.rank, record.host, record.pid] == pick(old, "rank host pid")
        assert [peer.rank for peer in record.peers] == [p["rank"] for p in old["stats"]["peers"]]
        for group, member in zip(old["groups"], record.members, strict=True):
            assert [member.group_name, member.index] == pick(group, "name rank")
            assert member.error == group.get("error", "")
            assert [
                [c.name, c.state, c.number, c.local_peer, c.tag, c.began, c.arguments["count"]]
                for c in member.operations
            ] == [
                pick(call, "operation state number peer tag began count")
                for call in old["operations"]
                if call["group"] == group["id"]
            ]


def test_the_verdict_finds_the_cause(output_of):
    cause, groups, *_ = output_of("verdict", JOB).split("\n\n")
    assert re.match(
        r'rank 2 \(host b, pid \d+\) passed 5 elements to all_reduce #3 in .*"world"', cause
    )
    assert "with records of 3 of its 3 ranks" in groups
    assert "ranks 0-1: made all_reduce #3 with count 4, dtype float32, op sum" in groups
    assert "has not begun" not in groups


def test_traces_merge_as_they_did(output_of, tmp_path):
    output_of("trace", JOB, "-o", tmp_path / "all.json")
    assert holds(stored("merged-trace.json"), json.loads((tmp_path / "all.json").read_text()))


def test_the_same_job_leaves_the_same_keys(tmp_path):
    def calls(trace):
        keys = "group operation memory state bytes count dtype number root peer tag op"
        return [pick(event["args"], keys) for event in trace if event.get("cat") == "call"]

    files.run_failing_job(tmp_path)
    for rank, old in files_of(JOB, "record").items():
        new = files_of(tmp_path, "record")[rank]
        for call in old["operations"]:
            call.pop("waiting_for", None)  # That depends on which rank came first.
        assert lost_keys(old, new) == []
    for rank, old in files_of(JOB, "trace").items():
        new = files_of(tmp_path, "trace")[rank]
        assert lost_keys(old[0], new[0]) == [] and calls(new) == calls(old)


def test_a_report_is_redrawn_with_all_its_jobs(output_of, tmp_path, monkeypatch):
    monkeypatch.setattr(Machine, "_lacks", lambda *_: "no plots")  # They take the longest.
    folder = shutil.copytree(STORED / "report", tmp_path / "report")
    # The testbeds' own training takes too long to store, so the plain commands' files stand in.
    job = stored("report/jobs/host-2.all_gather.json")
    for name, file in {"host-2.all_reduce": "sweep.json", "train-cpu": "train.json"}.items():
        entry = job | {"bed": name.partition(".")[0], "result": stored(file)}
        (folder / "jobs" / f"{name}.json").write_text(json.dumps(entry))
    output_of("bench report --redraw -o", folder)

    assert len(report_folder.load(folder)) == 4
    old, new = stored("report/report.json"), json.loads((folder / "report.json").read_text())
    assert lost_keys(old, new) == [] and holds(old["skipped"], new["skipped"])
    *sweep, first, second, training = new["figures"]
    assert holds(old["figures"], [first, second])
    (row,) = stored("sweep.json")["results"]
    assert [pick(figure, "seconds ratio") for figure in sweep] == [
        [half["time"] / 1e6, half["peers"]["mpi"]["ratio"]]
        for half in pick(row, "out_of_place in_place")
    ]
    runs = stored("train.json")["results"][0]["runs"]
    assert pick(training, "seconds ratio") == [runs["accl"]["step_seconds"], runs["gloo"]["ratio"]]
    text = (folder / "report.md").read_text()
    assert stored("report/jobs/drop-in.json")["result"] in text and "6.2495" in text


def test_a_sweep_keeps_its_keys(tmp_path):
    run_accl(files.SWEEP, tmp_path / "sweep.json")
    old, new = stored("sweep.json"), json.loads((tmp_path / "sweep.json").read_text())
    assert lost_keys(old, new) == []
    assert holds(pick(old, "format version config"), pick(new, "format version config"))
    (row,), same = new["results"], "size count type redop root"
    assert pick(row, same) == pick(old["results"][0], same)
    ours, peer = row["in_place"], row["in_place"]["peers"]["mpi"]
    assert ours["alg_bw"] == ours["bus_bw"] == pytest.approx(1024 / ours["time"] / 1000)
    assert peer["ratio"] == pytest.approx(peer["time"] / ours["time"])


def test_the_doctor_keeps_its_keys_and_every_setting_its_default():
    old = stored("doctor.json")
    new = json.loads(run_accl(files.DOCTOR, **files.DOCTOR_SETTINGS))
    assert lost_keys(old, new) == []
    assert pick(new, "version launcher size") == pick(old, "version launcher size")
    assert holds(old["findings"][0], next(f for f in new["findings"] if f["topic"] == "settings"))
    assert [pick(link, "source target") for link in new["links"]] == [[0, 1], [1, 0]]
    before, now = old["ranks"][0], new["ranks"][0]
    for name in before["settings"].keys() - {*before["changed_settings"], *now["changed_settings"]}:
        assert now["settings"][name] == before["settings"][name], name
