"""Records outlast a job's end. SIGTERM makes a stalled job say why, and changes nothing else."""

import ctypes
import faulthandler
import os
import signal
import stat
import time

import numpy as np
import pytest

from accl.diagnose import records
from ranks import Ranks
from watching import begin, command, dump_on_signal, join, reduce, until


def stall(me):
    begin(me)
    time.sleep(1.3)  # Until it has asked the others.


def handle_sigterm(me):
    heard = me.state["heard"] = []
    assert signal.signal(signal.SIGTERM, lambda *_: heard.append(True)) == signal.SIG_DFL


def count_heard(me):
    until(lambda: me.state["heard"])
    time.sleep(0.1)
    return len(me.state["heard"])


def chain_in_c(me):
    """Faulthandler puts the handler that it replaced back, and raises the signal again."""
    faulthandler.register(signal.SIGTERM, chain=True)


def ignore_sigterm(me):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def test_a_stalled_job_says_why_on_sigterm_and_each_handler_does_what_it_did():
    with Ranks(5) as ranks:
        ranks.run(join)
        for rank, choose in enumerate([handle_sigterm, chain_in_c, ignore_sigterm]):
            ranks.run(choose, on=[rank])
        ranks.run(stall, on=range(4))
        late = f"rank 4 (host {os.uname().nodename}, pid {ranks.pid(4)}) did not make this call"
        ranks.signal(0, signal.SIGTERM)
        (handled,) = ranks.attempt(count_heard, on=[0])
        assert handled.value == 1
        for rank in (2, 1, 3):
            ranks.signal(rank, signal.SIGTERM)
        chained, plain = ranks.collect([1, 3])
        assert chained.exit_code == plain.exit_code == -signal.SIGTERM
        assert chained.stderr.count("Current thread") == 1
        for outcome in (handled, chained, plain):
            assert outcome.stderr.count(f"ACCL: rank {outcome.rank} got SIGTERM after ") == 1
            assert f"{late} (last operation: all_reduce #1), and is at " in outcome.stderr
        assert "SIGTERM" not in ranks.attempt(ignore_sigterm, on=[2])[0].stderr


def sigterm_handler(me):
    action = (ctypes.c_void_p * 32)()
    ctypes.CDLL(None).sigaction(signal.SIGTERM, None, action)
    return action[0]


def end_a_child(me):
    if (child := os.fork()) == 0:
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_healthy_job_ends_in_silence_and_a_child_speaks_for_nobody(tmp_path):
    def environment(rank):
        return {"ACCL_DUMP_DIR": str(tmp_path)} | ({"ACCL_DUMP_SIGNAL": "none"} if rank else {})

    with Ranks(2, environment) as ranks:
        ranks.run(join)
        assert [bool(handler) for handler in ranks.run(sigterm_handler)] == [True, False]
        assert ranks.run(end_a_child, on=[0]) == [-signal.SIGTERM]
        (journal,) = tmp_path.glob("rank0*")
        assert b"sigterm" not in journal.read_bytes()
        ranks.signal(0, signal.SIGTERM)
        (outcome,) = ranks.collect([0])
    assert (outcome.exit_code, outcome.stderr) == (-signal.SIGTERM, "")
    assert b"sigterm" in journal.read_bytes()


def test_sigterm_keeps_its_default_action_except_during_a_stall():
    with Ranks(2) as ranks:
        ranks.run(join)
        assert ranks.run(sigterm_handler) == [None, None]
        ranks.run(stall, on=[0])
        assert ranks.run(sigterm_handler, on=[0]) != [None]
        ranks.run(reduce, on=[1])
        ranks.run(await_default_action)


def await_default_action(me):
    until(lambda: sigterm_handler(me) is None)


def make_many_calls(me):
    os.umask(0)
    join(me)
    for count in range(1, 1501):
        me.state["comm"].all_reduce(np.ones(count, "int8"))
        if count % 400 == 0:
            time.sleep(0.15)  # So that the ring is written in parts, and wraps round inside one.
    # These make the rest of the journal outgrow its place.
    me.state["parts"] = [me.state["comm"].split(0) for _ in range(8)]


def test_records_outlast_sigkill_and_only_their_user_can_read_them(tmp_path, capsys):
    with Ranks(2, dict.fromkeys(["ACCL_DUMP_DIR", "ACCL_TRACE_DIR"], str(tmp_path))) as ranks:
        ranks.run(make_many_calls)
        dump_on_signal(ranks, 0, signal.SIGURG)
        ranks.start(reduce, on=[0])
        until(lambda: " did not make " in command(capsys, "verdict", tmp_path)[1])
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for rank in (0, 1):
                ranks.signal(rank, number)
    kinds = {
        (file.name.split(".")[1], stat.S_IMODE(file.stat().st_mode)) for file in tmp_path.iterdir()
    }
    assert kinds == {(kind, 0o600) for kind in ("journal", "record", "trace")}
    for file in tmp_path.glob("*.json"):
        file.unlink()
    out = command(capsys, "verdict", tmp_path)[1]
    assert (
        out.startswith("rank 1 (host ") and 'did not make all_reduce #1510 in group "world"' in out
    )
    assert "its main thread is at " in out
    (journal,) = tmp_path.glob("rank0*")
    world, *parts = records.load(journal).members
    *ended, running = world.operations
    assert [call.number for call in ended] == list(range(1510 - 1024, 1510)) and len(parts) == 8
    assert all(call.arguments["count"] == call.number - 1 for call in ended[:-8])
    assert running.state == "running" and "in reduce" in running.site

    # A kill can cut a write short, which leaves the state before it.
    whole = journal.read_bytes()
    for start in (whole.find(b'{"serial"'), whole.rfind(b'{"serial"')):
        journal.write_bytes(whole[: start + 50] + b"\0" + whole[start + 51 :])
        assert len(records.load(journal).members) >= 1
    journal.write_bytes(whole.replace(b'"version":1}', b'"version":2}', 1))
    assert "newer than this ACCL" in command(capsys, "verdict", journal)[2]


def finish(me):
    join(me)
    me.state["comm"].close()
    os._exit(0)


@pytest.mark.slow
def test_a_job_that_ended_well_has_no_culprit(tmp_path, capsys):
    with Ranks(2, {"ACCL_DUMP_DIR": str(tmp_path)}) as ranks:
        assert [outcome.exit_code for outcome in ranks.attempt(finish)] == [0, 0]
    assert command(capsys, "verdict", tmp_path)[1].startswith("no rank is behind, none waits")
