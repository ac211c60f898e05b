"""A signal, a call or a failure dumps a rank's record, with a verdict on who is behind."""

import os
import re
import signal
import time

import numpy as np
import pytest

import accl
from places import DEVICES, Place, failure_of
from ranks import Ranks
from watching import begin, command, dump_on_signal, files_of, join, leave, reduce, until

ODD_NAME = 'a "b"\\\n\x01é'


@pytest.fixture
def ranks(shared_ranks):
    """On three hosts, of which the first has two ranks."""
    ranks = shared_ranks(4, NCCL_SOCKET_IFNAME="lo")
    ranks.run(join_on_hosts, "aabc")
    return ranks


def join_on_hosts(me, hosts):
    os.environ["NCCL_HOSTID"] = hosts[me.rank]
    join(me)


def who(ranks, rank, host):
    return f"rank {rank} (host {host}, pid {ranks.pid(rank)})"


def own_record(me):
    (record,) = accl.dump(quiet=True)
    return record


def verdict_on(me, name="world"):
    groups = own_record(me)["groups"]
    return next(g["verdict"] for g in groups if g["name"] == name and not g["closed"])


def hold_the_interpreter(me):
    import ctypes

    ctypes.PyDLL(None).system(b"sleep 3")  # With the GIL, and in no call of Python's or ACCL's.


def test_a_signal_to_any_rank_names_the_one_that_is_behind(ranks):
    ranks.run(begin, on=[0, 1, 3])
    for rank in (1, 2):  # One that waits, and the idle culprit.
        text = dump_on_signal(ranks, rank, signal.SIGURG)
        assert (
            f"{who(ranks, 2, 'b')}: behind, has not begun all_reduce #2 (last: all_reduce #1); "
            "now in no call, at "
        ) in text
        assert (
            "rank_worker.py:" in text and "ranks 0-1, 3: waiting in all_reduce #2 for up " in text
        )
        assert 'all_reduce #1 in group "world" (16 bytes of float32): done after' in text
        assert (": running for " in text) == (rank == 1)
    # The dump has done the job no harm.
    ranks.run(reduce, on=[2])
    ranks.run(reduce)


@pytest.mark.slow
def test_a_rank_whose_main_thread_is_stuck_still_dumps(ranks):
    ranks.start(reduce, on=[0, 2, 3])
    ranks.start(hold_the_interpreter, on=[1])
    time.sleep(0.5)
    text = dump_on_signal(ranks, 1, signal.SIGURG)
    line = hold_the_interpreter.__code__.co_firstlineno + 3
    assert f"{who(ranks, 1, 'a')}: behind" in text
    assert f"test_dumps.py:{line} in hold_the_interpreter" in text
    ranks.collect([1])
    ranks.run(reduce, on=[1])
    assert all(outcome.ok for outcome in ranks.collect([0, 2, 3]))


@pytest.mark.parametrize(
    ("frozen", "named"),
    [([2], "rank 2 (host b"), pytest.param([0, 3], "ranks 0, 3", marks=pytest.mark.slow)],
)
def test_frozen_ranks_are_named_by_an_idle_rank(ranks, frozen, named):
    for rank in frozen:
        ranks.signal(rank, signal.SIGSTOP)
    try:
        (verdict,) = ranks.run(verdict_on, on=[1])
    finally:
        for rank in frozen:
            ranks.signal(rank, signal.SIGCONT)
    assert verdict.startswith(named) and verdict.endswith(": gave no answer (frozen or cut off)")
    ranks.run(reduce)


def split_off(me):
    me.state["other"] = me.state["comm"].split(0, name="tp")


def post_receive(me, peer):
    me.state["work"] = me.state["comm"].recv(np.zeros(3, "int8"), peer, tag=7, async_op=True)


def test_the_verdict_sees_other_groups_and_receives(ranks):
    ranks.run(split_off)
    assert ranks.run(verdict_on, on=[3]) == ["no rank is behind, and none waits in a call"]
    ranks.run(post_receive, 3, on=[1])
    behind, waiting = ranks.run(verdict_on, on=[0])[0].splitlines()
    assert behind.startswith(
        f"{who(ranks, 3, 'c')}: behind, has posted no send or receive; now in no"
    )
    assert waiting == f"{who(ranks, 1, 'a')}: waiting in receive from rank 3 with tag 7"
    ranks.start(begin, "other", on=[3])
    ranks.run(begin, on=[0, 1, 2])
    ranks.collect([3])
    assert 'now in all_reduce #1 in group "tp"' in ranks.run(verdict_on, on=[2])[0]
    ranks.close()  # Their unfinished calls would show in another test's verdict.


def make_calls(me, device):
    place = Place(device)
    with accl.Communicator.from_env(name=ODD_NAME) as comm:
        for count in range(1, 1101):
            comm.all_reduce(np.ones(count, "int8"), op="max")
        comm.broadcast(place.full(5, 1, "float64"), root=1)
        comm.batch(
            [
                accl.Send(place.full(3, 1), 1 - me.rank, 9),
                accl.Recv(place.full(3, 0), 1 - me.rank, 9),
            ]
        )
        comm.synchronize()
        failure_of(lambda: comm.broadcast(np.ones(1), root=5))
        comm.barrier()
        return time.time(), own_record(me)


@pytest.mark.parametrize("device", DEVICES)
def test_the_record_holds_the_last_1024_operations(shared_ranks, device):
    now, record = shared_ranks(2).run(make_calls, device)[0]
    operations = [call for call in record["operations"] if call["operation"] != "set_up"]
    assert len(record["operations"]) == 1024 and record["groups"][-1]["name"] == ODD_NAME
    *reductions, broadcast, send, receive, rejected, barrier = operations
    assert [call["number"] for call in reductions] == list(range(1101 - len(reductions), 1101))
    assert all(
        (c["count"], c["dtype"], c["op"]) == (c["number"], "int8", "max") for c in reductions
    )
    memory = "cuda" if device == "cuda" else "host"
    assert broadcast.items() >= {"root": 1, "bytes": 40, "memory": memory, "state": "done"}.items()
    for call, name in ((send, "send"), (receive, "receive")):
        assert call.items() >= {"operation": name, "peer": 1, "tag": 9, "memory": memory}.items()
    assert (rejected["state"], barrier["operation"]) == ("rejected", "barrier")
    times = [call[end] for call in reductions for end in ("began", "ended")]
    assert times == sorted(times) and now - 60 < times[0] and barrier["ended"] < now + 0.01


def reduce_or_fail(me, count=4):
    return failure_of(lambda: reduce(me, count)).message


def test_a_failure_is_dumped_and_the_files_name_the_dead_rank(tmp_path, capsys):
    folder = tmp_path / "not" / "yet"
    with Ranks(3, {"ACCL_DUMP_DIR": str(folder)}) as ranks:
        ranks.run(join)
        ranks.run(begin, on=[0])
        # One signal gets every rank's file.
        assert f"the whole record is in {folder}/rank2-" in dump_on_signal(ranks, 2, signal.SIGURG)
        until(lambda: len(files_of(folder, "record")) == 3)
        _, out, _ = command(capsys, "verdict", folder)
        assert out.startswith('ranks 1-2 did not make all_reduce #2 in group "world"\n')
        assert "  ranks 1-2: behind, has not begun all_reduce #2 (last: all_reduce #1)" in out

        for file in folder.iterdir():
            file.unlink()
        pid = ranks.pid(2)
        ranks.signal(2, signal.SIGKILL)
        outcomes = ranks.attempt(reduce_or_fail, on=[0, 1])
    for outcome in outcomes:
        assert f"  verdict: {outcome.value}\n" in outcome.stderr
        assert len(outcome.stderr.splitlines()) <= 8
    assert re.search(r"all_reduce #2 .*: failed after .*, waiting for rank", outcomes[0].stderr)
    record = files_of(folder, "record")[0]
    assert (record["version"], record["reason"]) == (2, "failure")
    assert record["stats"]["calls"][0].items() >= {"calls": 1, "failures": 1}.items()
    status, out, _ = command(capsys, "verdict", folder)
    assert status == 0 and "with records of 2 of its 3 ranks" in out
    assert out.splitlines()[0].endswith(f"pid {pid}) died, and left no record")


@pytest.mark.slow
def test_two_ranks_of_a_large_job_print_and_a_bad_folder_hides_no_error(tmp_path):
    (tmp_path / "file").touch()
    with Ranks(10, {"ACCL_DUMP_DIR": str(tmp_path / "file" / "below")}) as ranks:
        ranks.run(join)
        ranks.start(reduce_or_fail, 5, on=[4])
        ranks.start(reduce_or_fail, on=[rank for rank in range(10) if rank != 4])
        outcomes = ranks.collect()
    assert [outcome.rank for outcome in outcomes if "ACCL record" in outcome.stderr] == [0, 9]
    for outcome in outcomes:
        assert "passed 5 elements" in outcome.value and "cannot write" in outcome.stderr


def join_with_signals(me):
    """Rank 0 has a handler of its own, rank 1 blocks the signal, and rank 2 has chosen another."""
    heard = me.state["heard"] = []
    if me.rank == 0:
        signal.signal(signal.SIGURG, lambda *_: heard.append(True))
    elif me.rank == 1:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
    else:
        os.environ["ACCL_DUMP_SIGNAL"] = "SIGUSR2"
    me.state["comm"] = accl.Communicator.from_env()


def has_heard(me):
    return until(lambda: me.state["heard"])


def signal_a_child(me):
    if (child := os.fork()) == 0:
        os.kill(os.getpid(), signal.SIGUSR2)
        os._exit(0 if accl.dump() == [] and accl.stats()["open_groups"] == 0 else 1)
    status = os.waitpid(child, 0)[1]
    time.sleep(0.3)
    return status


def test_signals_leave_the_program_and_its_children_alone():
    with Ranks(3) as ranks:
        ranks.run(join_with_signals)
        (forked,) = ranks.attempt(signal_a_child, on=[2])
        assert (forked.value, forked.stderr) == (0, "")
        ranks.signal(0, signal.SIGURG)
        assert "no rank is behind" in dump_on_signal(ranks, 1, signal.SIGURG)
        assert "no operations so far" in dump_on_signal(ranks, 2, signal.SIGUSR2)
        (handled,) = ranks.attempt(has_heard, on=[0])
        assert (handled.value, handled.stderr) == ([True], "")
        # Aborting an idle group is no failure worth a dump.
        assert ranks.attempt(leave, on=[0])[0].stderr == ""


def dump_an_odd_name(me):
    with accl.Communicator.from_env(name="\x1b[2Jdp"):
        accl.dump()


def test_a_name_cannot_steer_the_terminal():
    with Ranks(1, {"ACCL_LOG": "info"}) as ranks:
        (outcome,) = ranks.attempt(dump_an_odd_name)
    assert outcome.stderr.count('"?[2Jdp"') >= 2 and "\x1b" not in outcome.stderr
