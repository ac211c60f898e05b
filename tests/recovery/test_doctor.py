import asyncio
import contextlib
import io
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

import accl
from accl import cli
from accl.doctor import control
from ranks import Ranks, free_port

LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "ACCL_PROFILE": "none"}
COMMAND = [sys.executable, "-m", "accl", "doctor"]


def doctor(me, *flags, env=None):
    os.environ.update((env or {}).get(me.rank, {}))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main(["doctor", "--no-torch", *flags])
    return status, output.getvalue()


def examine(ranks, *flags, **options):
    """The one report that the ranks print, which their exit status must agree with."""
    results = ranks.run(doctor, "--json", *flags, **options)
    (report,) = [json.loads(output) for _, output in results if output]
    assert {status for status, _ in results} == {0 if report["ok"] else 1}
    assert all(finding["remedy"] for finding in report["findings"])
    return report


def found(report, level="problem"):
    return {one["message"]: one["ranks"] for one in report["findings"] if one["level"] == level}


def blamed_for(report, words, level="problem"):
    (ranks,) = [ranks for message, ranks in found(report, level).items() if words in message]
    return ranks


def run_command(*command, **env):
    environment = {**os.environ, **LOOPBACK, **env}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_a_sound_machine_is_well_and_a_host_s_name_stays_text():
    name = "[bold]a[/x]\x1b[2J"
    done = run_command(*COMMAND, "--np=2", "--no-torch", NCCL_HOSTID=name, ACCL_TRANSPORT="tcp")
    assert "[bold]a[/x]?[2J" in done.stdout, done.stderr
    assert "\x1b" not in done.stdout
    assert "2 ranks formed" in done.stdout
    # On a busy machine one way of the link may really be slow.
    assert done.stdout.endswith("All is well.\n") == (done.returncode == 0)
    assert all("is slow" in line for line in done.stdout.splitlines() if line.startswith("problem"))


def disguise_version(me):
    real = accl.build_info()
    fields = {name: getattr(real, name) for name in ("compiler", "cuda_toolkit", "simd")}
    accl.build_info = lambda: type("Build", (), {**fields, "version": "0.0.1"})


def lower_descriptors(me):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def test_it_names_what_would_stop_a_group_and_checks_the_rest_all_the_same(tmp_path):
    (tmp_path / "profile").write_text("{]")
    env = {
        0: {"ACCL_ALGO": "ring", "ACCL_PROFILE": str(tmp_path / "profile")},
        1: {"ACCL_TIMEOUT": "soon", "ACCL_DETERMINSTIC": "1"},
    }
    with Ranks(4, LOOPBACK) as ranks:
        ranks.run(disguise_version, on=[2])
        ranks.run(lower_descriptors, on=[3])
        report = examine(ranks, env=env)
    assert blamed_for(report, "ACCL_ALGO differs between ranks: auto on ranks 1-3; ring on") == [0]
    assert blamed_for(report, "ACCL_TIMEOUT=soon is not valid") == [1]
    assert blamed_for(report, "0.0.1") == [2]
    assert blamed_for(report, "256 descriptors") == [3]
    assert len(found(report)) == 4
    assert blamed_for(report, "ACCL_DETERMINSTIC is not a setting", "advice") == [1]
    assert blamed_for(report, "is corrupt", "advice") == [0]
    assert (report["group"]["size"], report["group"]["right"]) == (3, True)


def load_doctor(me):
    import accl.doctor.session  # noqa: F401


@pytest.mark.slow
def test_it_names_a_rank_that_is_missing_doubled_or_of_another_world():
    with Ranks(4, LOOPBACK) as ranks:
        ranks.run(load_doctor)
        report = examine(ranks, "--wait=2", env={2: {"WORLD_SIZE": "5"}, 3: {"RANK": "1"}})
    assert blamed_for(report, "did not arrive") == [3]
    assert blamed_for(report, "started twice") == [1]
    assert blamed_for(report, "world size differs") == [2]
    assert report["group"]["size"] == 3


def test_without_rank_0_another_reports():
    with Ranks(3, LOOPBACK) as ranks:
        report = examine(ranks, "--wait=0.2", on=[1, 2])
    assert blamed_for(report, "could not reach rank 0") == [0]
    assert [facts["rank"] for facts in report["ranks"]] == [1]


def die_in_the_checks(me):
    from accl.doctor import facts

    facts.gather = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    doctor(me)


def test_a_rank_that_dies_in_a_check_is_named_and_strangers_are_dropped():
    port, strangers = free_port(), []

    def intrude():
        for junk in (b"", b"\xff\n", b'{"token": 5}\n', b'{"token": "x", "rank": 1, "size": 9}\n'):
            for _ in range(1000):
                with contextlib.suppress(OSError):
                    strangers.append(socket.create_connection(("127.0.0.1", port)))
                    strangers[-1].sendall(junk)
                    break
                time.sleep(0.03)
        ranks.start(die_in_the_checks, on=[1])

    with Ranks(3, {**LOOPBACK, "LOCAL_WORLD_SIZE": "1", "MASTER_PORT": str(port - 1)}) as ranks:
        intruder = threading.Thread(target=intrude)
        intruder.start()
        report = examine(ranks, on=[0, 2])
        intruder.join()
    assert len(strangers) == 4
    for stranger in strangers:
        stranger.close()
    assert found(report) == {'rank 1 died or hung in the check "facts"': [1]}


def test_whatever_answers_as_rank_0_changes_only_a_group_s_settings(monkeypatch):
    from accl.doctor import agent

    before = {"ACCL_ALGO": "auto", "CXX": "c++"}
    for name, value in before.items():
        monkeypatch.setenv(name, value)
    task = {"do": "adopt", "settings": {"ACCL_ALGO": "ring", "CXX": "other"}}
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(json.dumps(task).encode() + b'\n{"not": "a task"}\n')
        assert agent.serve(ours, control.Seal(), 10) is None
    assert [os.environ[name] for name in before] == ["ring", "c++"]


def on_hosts(network, layout):
    env = {"NCCL_SOCKET_IFNAME": "eth0", "MASTER_ADDR": "198.18.0.1", "ACCL_PROFILE": "none"}
    return Ranks(len(layout), {**env, "LOCAL_WORLD_SIZE": "1"}, lambda r: network.prefix(layout[r]))


def test_hosts_with_no_secret_are_advised_and_a_wrong_one_is_refused(hosts):
    secrets = {rank: {"ACCL_SECRET": letter * 32} for rank, letter in enumerate("aba")}
    with on_hosts(hosts(2), [0, 1, 1]) as ranks:
        report = examine(ranks, "--seconds=0.1")
        assert blamed_for(report, "torchrun offers no secret", "advice") == [0, 1, 2]
        outputs = [text for _, text in ranks.run(doctor, "--json", "--wait=1.5", env=secrets)]
    leaders, strays = json.loads(outputs[0]), json.loads(outputs[1])
    assert blamed_for(leaders, "198.18.0.2 was refused, because it has another secret") == [1]
    assert (leaders["group"]["size"], leaders["group"]["right"]) == (2, True)
    assert not any("no secret" in message for message in found(leaders, "advice"))
    assert blamed_for(strays, "rank 1 has another secret than rank 0") == [0]
    assert "a" * 32 not in outputs[0]


@pytest.mark.slow
def test_the_throttled_host_is_marked_and_no_other(hosts):
    network = hosts(4, "200mbit")
    shape = "qdisc replace dev eth0 root tbf rate 30mbit burst 64kb latency 500ms"
    subprocess.run(["tc", "-n", network.namespace(2), *shape.split()], check=True)
    with on_hosts(network, [0, 0, 1, 2, 3]) as ranks:
        report = examine(ranks)
    assert report["slow_hosts"] == [3]
    assert list(found(report).values()) == [[3]]
    assert blamed_for(report, "(rank 3) sends slowly") == [3]
    assert len(report["links"]) == 12
    for link in report["links"]:
        assert link["slow"] == (link["source"] == 3)
        assert not link["slow"] or 5e6 < 8 * link["bytes_per_second"] < 45e6


@pytest.mark.slow
def test_two_hosts_that_cannot_reach_each_other_are_named(hosts):
    network = hosts(3, "200mbit")
    for host, other in ((1, 3), (2, 2)):
        network.ip(host, f"route add prohibit 198.18.0.{other}/32")
    with on_hosts(network, [0, 1, 2]) as ranks:
        ranks.run(load_doctor)
        report = examine(ranks, "--wait=2")
    assert blamed_for(report, "cannot exchange data") == [1, 2]


@pytest.mark.slow
def test_under_mpirun_it_says_when_the_adapter_cannot_be_built(tmp_path):
    pytest.importorskip("torch.distributed")
    from accl.bench.mpi_runs import LOCAL_MPI

    env = {**LOCAL_MPI, "ACCL_CACHE_DIR": str(tmp_path), "CXX": "no-such-compiler"}
    done = run_command("mpirun", "-n", "2", *COMMAND, "--json", **env)
    report = json.loads(done.stdout)
    assert (done.returncode, report["launcher"], report["group"]["size"]) == (1, "mpirun", 2)
    assert blamed_for(report, "tried no-such-compiler") == [0]


@pytest.mark.gpu
@pytest.mark.parametrize(("disabled", "peers"), [("0", [[1], [0]]), ("1", [[], []])])
def test_peer_access_is_checked_with_data(disabled, peers):
    env = {"CUDA_VISIBLE_DEVICES": "0", "NCCL_P2P_DISABLE": disabled}
    done = run_command(*COMMAND, "--np=2", "--no-torch", "--json", **env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [one["peers"] for one in json.loads(done.stdout)["peer_access"]] == peers


@pytest.mark.parametrize("flag", ["--np=0", "--wait=nan", "--seconds=-1"])
def test_a_bad_flag_is_refused(flag, capsys):
    with pytest.raises(SystemExit):
        cli.main(["doctor", flag])
    assert "is not a " in capsys.readouterr().err


@contextlib.contextmanager
def as_another_user():
    os.seteuid(54321)
    try:
        yield
    finally:
        os.seteuid(0)


def test_a_control_line_holds_only_in_its_own_place_and_hides_its_id():
    def ends(nonce="n"):
        key = control.Rendezvous("job", [], [], b"secret").session_key([nonce, "m"])
        return control.Seal(key, is_rank_0=True), control.Seal(key)

    task = {"do": "group", "id": bytes(range(128)).hex()}
    leader, rank = ends()
    first, second = leader.write(task), leader.write(task)
    assert task["id"][10:42].encode() not in first + second
    assert [rank.read(first), rank.read(second), rank.read(leader.write({}))] == [task, task, {}]
    for reader, line in [
        (ends()[1], first.replace(b"group", b"adopt")),
        (ends()[1], control.encode(task)),
        (ends()[1], second),  # One was dropped.
        (rank, first),  # Repeated.
        (ends()[0], first),  # Sent back.
        (ends("other")[1], first),
    ]:
        with pytest.raises(ValueError, match="altered"):
            reader.read(line)


def meet_another_user(me):
    """A socket keeps the user who made it listen or connect."""
    rendezvous = control.Rendezvous(f"test/{os.getpid()}", [], [])
    with as_another_user():
        theirs = control.listen_locally(rendezvous)
    with theirs, pytest.raises(OSError, match="another user listens there"):
        control.connect(rendezvous, {}, 0.1)

    coordinator = control.Coordinator(rendezvous)
    with control.listen_locally(rendezvous) as ours, socket.socket(socket.AF_UNIX) as client:
        with as_another_user():
            client.connect(rendezvous.local_name)
        client.sendall(control.encode({"token": rendezvous.token, "rank": 0, "size": 1}))
        asyncio.run(coordinator.admit([ours], 0.5))
        return coordinator.clients, client.recv(1)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
def test_another_user_who_has_the_token_is_refused():
    with Ranks(1) as ranks:
        assert ranks.run(meet_another_user) == [([], b"")]
