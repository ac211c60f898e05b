"""`accl doctor --full`, in host memory and on GPUs."""

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from accl import cli
from accl.doctor import orders, patterns, speed, summary_file
from accl.doctor.report import Link, Report, Trial
from ranks import Ranks

LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "ACCL_PROFILE": "none"}
ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("TEST_BUILD", f"build/{sys.implementation.cache_tag}")
SIM_DRIVER = BUILD / "tests/sim_driver"


def doctor(me, file, *flags, sizes=(1 << 10, 64 << 10)):
    from accl.doctor import calls, orders

    calls.SIZES, calls._MOST_REPEATS = sizes, 2
    orders.SMALL_BYTES, orders.LARGE_BYTES = 4 << 10, 1 << 20
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main(["doctor", "--no-torch", "--full", f"--output={file}", *flags])
    return status, output.getvalue()


def examine(ranks, folder, *flags, **options):
    """The exit status, what rank 0 prints, and the file."""
    file = folder / "found.json"
    results = ranks.run(doctor, file, *flags, **options)
    (status,) = {status for status, _ in results}
    return status, results[0][1], json.loads(file.read_text())


def problems(found, *topics):
    return [f for f in found["findings"] if f["level"] == "problem" and f["topic"] in topics]


def assert_all_ran_well(found, memory):
    calls = [call for call in found["calls"] if call["memory"] == memory]
    assert {call["name"] for call in calls} == set(patterns.CALLS)
    ran = [order for order in found["orders"] if order["memory"] == memory]
    assert [order["name"] for order in ran] == list(orders.CASES)
    assert all(one["seconds"] > 0 and not one["wrong"] for one in calls + ran)
    assert not problems(found, "results", "order", "ranks")
    return {call["algorithm"] for call in calls}


def test_it_checks_every_call_between_hosts_and_writes_no_names(tmp_path):
    private = {"API_KEY": "hunter2", "ACCL_TIMEOUT": "hunter3", "ACCL_PASSWORD": "hunter4"}
    private |= {"ACCL_CACHE_DIR": str(tmp_path / "alice"), "ACCL_DETERMINISTIC": "0"}
    hosts = ["payroll-a", "payroll-a", "payroll-b"]
    env = LOOPBACK | private | {"ACCL_SIMD": "portable"}
    with Ranks(3, lambda rank: env | {"NCCL_HOSTID": hosts[rank]}) as ranks:
        status, shown, found = examine(ranks, tmp_path, "--seconds=1000")
    assert (status, found["ok"], found["complete"]) == (1, False, True)  # For ACCL_TIMEOUT.
    assert (found["format"], found["version"]) == ("accl-doctor", 1)
    assert len(assert_all_ran_well(found, "host")) > 2
    assert {call["bytes"] for call in found["calls"]} == {1 << 10, 64 << 10}
    assert [rank["host"] for rank in found["ranks"]] == [0, 0, 1]
    assert found["ranks"][0]["settings"]["ACCL_SIMD"] == "portable"
    assert found["ranks"][0]["settings"]["ACCL_CACHE_DIR"] == "(set)"
    assert "hunter3" in shown and "payroll-b" in shown and "64 KiB" in shown
    for word in ("hunter", "payroll", "alice", "127.0.0.1", f'"{socket.gethostname()}"'):
        assert word not in json.dumps(found)


def spoil_gathers_and_lose_receives(me):
    import accl

    class Faulty(accl.Communicator):
        def all_gather(self, array, out, **options):
            super().all_gather(array, out, **options)
            out[-1] += 1

        def recv(self, array, peer, **options):
            if self.name == "first":  # As if one queue held all groups' calls.
                super().recv(array, peer)
            return super().recv(array, peer, **options)

    accl.Communicator = Faulty


@pytest.mark.slow
def test_it_names_wrong_results_and_orders_that_hang(tmp_path):
    with Ranks(2, LOOPBACK) as ranks:
        ranks.run(spoil_gathers_and_lose_receives, on=[0])
        status, shown, found = examine(ranks, tmp_path, "--wait=2", "--seconds=0.001")
    assert status == 1 and "WRONG" in shown
    assert {call["bytes"] for call in found["calls"]} == {1 << 10}, "there was no time for more"
    assert {call["name"] for call in found["calls"] if call["wrong"]} == {"all_gather"}
    wrong = problems(found, "results")[0]
    assert wrong["message"] == "all_gather of 1 KiB by auto in host memory gave 2 wrong elements"
    assert wrong["ranks"] == [0]
    assert problems(found, "order")[0]["message"].startswith("a receive posted before another")
    assert found["orders"][0]["name"] == next(iter(orders.CASES))


def test_a_file_that_cannot_be_written_is_a_problem_before_the_long_checks(tmp_path):
    with Ranks(2, LOOPBACK) as ranks:
        (status, output), _ = ranks.run(doctor, tmp_path / "no" / "file", "--json")
    report = json.loads(output)
    assert status == 1 and not report["calls"]
    assert "cannot write" in report["findings"][0]["message"]


def test_output_needs_full(capsys):
    assert cli.main(["doctor", "--output=file"]) != 0
    assert "--output needs --full" in capsys.readouterr().err


def test_messages_in_the_file_lose_names_addresses_and_paths():
    report = Report("none", 1)
    report.ranks[0] = {"host": 1, "name": "db.corp", "gpus": [], "transport": "TCP on eth0"}
    report.ranks[0]["changed_settings"] = []
    message = "rank 0 (host db.corp) at 10.1.2.3:80 or [fe80::1%eth0] read /home/al/x at 2 Gbit/s"
    report.problem("group", [0], message, "")
    (finding,) = summary_file.contents(report, complete=True)["findings"]
    expected = "rank 0 (host #0) at ADDRESS:80 or [ADDRESS] read PATH at 2 Gbit/s"
    assert finding["message"] == expected


@pytest.mark.parametrize(("chosen", "advice"), [(0.04, 0), (0.065, 1), (0.2, 2)])
def test_it_advises_on_a_quicker_algorithm_and_on_an_idle_link(chosen, advice):
    report = Report("none", 2, {rank: {"host": rank} for rank in range(2)}, links=[Link(0, 1, 1e8)])
    times = {"auto": chosen, "ring": 0.042}
    report.calls = [Trial("all_reduce", "cuda", times[name], 0, 4 << 20, name) for name in times]
    speed.judge(report)
    words = ["as quick with ring", "the slowest link has 800.0 Mbit/s"][:advice]
    assert all(word in one.message for word, one in zip(words, report.findings, strict=True))


def list_simulated_gpus(me, count):
    """In place of NVML, which the simulator lacks."""
    from accl.doctor import facts
    from accl.topo.machine import Gpu, Machine

    gpus = tuple(Gpu(index=index, name="simulated", uuid="GPU-serial") for index in range(count))
    facts.discover = lambda: Machine(gpus, (), (), (), ())


@pytest.mark.slow
@pytest.mark.skipif(not SIM_DRIVER.exists(), reason="needs the simulated driver, and so nvcc")
def test_it_checks_gpus_with_and_without_peer_access(tmp_path):
    simulated = {"LD_LIBRARY_PATH": str(SIM_DRIVER), "SIM_CUDA_LINKS": "XN,NX"}
    with Ranks(2, LOOPBACK | simulated) as ranks:
        ranks.run(list_simulated_gpus, 2)
        status, shown, found = examine(ranks, tmp_path, sizes=(1 << 10,))
    assert status == 0, shown
    assert {"direct", "cpu_reduce"} <= assert_all_ran_well(found, "cuda")
    assert [one["peers"] for one in found["peer_access"]] == [[1], [0]]
    assert "GPU-serial" not in json.dumps(found)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_command_passes_on_a_real_gpu(tmp_path):
    command = [sys.executable, "-m", "accl", "doctor", "--full", "--no-torch", "--seconds=2"]
    options = {"env": os.environ | LOOPBACK, "cwd": tmp_path, "timeout": 600}
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert_all_ran_well(json.loads((tmp_path / "accl-doctor.json").read_text()), "cuda")
