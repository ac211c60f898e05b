"""Healthy jobs that wait longer than their timeout, and failing ones that must not."""

import sys
import time

import numpy as np
import pytest

import accl
from matrix import scenario
from network import Network

ALL = [0, 1, 2]
ASYNC_FRONTS = ("communicator", "torch")
MEGABYTE = 1 << 18  # In elements.


def post(me, name, kind, count, peer, tag=0):
    """Starts a transfer, and keeps its buffer."""
    me.state["buffer"] = me.full(count, me.rank + 1)
    with me.started():
        me.groups[name].batch([(kind, me.state["buffer"], peer, tag)])


def finish(me, name):
    me.groups[name].finish()
    return me.get(me.state["buffer"])[-1]


@pytest.mark.parametrize(("first", "second"), [("recv", "send"), ("send", "recv")])
@scenario(fronts=ASYNC_FRONTS, memories=["host"], transports=("shm", "tcp"))
def test_a_transfer_that_nobody_waits_for_outlasts_the_timeout(cell, first, second):
    cell.begin().run("split", "brief", ALL, 1)
    cell.run(post, "brief", first, MEGABYTE, 1, on=[0])
    time.sleep(2.5)
    cell.run("check_sum", "brief")
    cell.run(post, "brief", second, MEGABYTE, 0, on=[1])
    outcomes = cell.attempt(finish, "brief", on=[0, 1])
    sent = 1 if first == "send" else 2
    assert [(one.value, one.stderr) for one in outcomes] == [(sent, "")] * 2


@scenario(fronts=ASYNC_FRONTS, memories=["host"], transports=("shm", "tcp"))
def test_its_clock_starts_with_the_wait(cell):
    cell.begin().run("split", "brief", ALL, 1)
    cell.run(post, "brief", "recv", 1, 1, on=[0])
    time.sleep(1.5)
    waited_from = time.monotonic()
    outcomes = cell.attempt(finish, "brief", on=[0])
    cell.expect(outcomes, "timeout", "made no matching call", names=[1])
    assert outcomes[0].ended_at > waited_from + 1
    cell.recover()


def exchange_one_large_block(me, count):
    sends = [me.full(count if (me.rank, peer) == (0, 2) else 1, me.rank) for peer in ALL]
    receives = [me.full(count if (peer, me.rank) == (0, 2) else 1, -1) for peer in ALL]
    me.groups["brief"].all_to_all(sends, receives)
    me.check_sum("brief")
    return [set(me.get(block)) for block in receives]


def queue_sends(me, count):
    """Rank 0 waits for its last send first, and rank 1 for both of the others."""
    comm = me.groups["brief"].comm
    array = me.full(count, me.rank + 1)
    if me.rank == 0:
        for work in reversed([comm.send(array, 2, async_op=True, timeout=1) for _ in range(10)]):
            work.wait()
    for _ in range(10 if me.rank == 2 else 0):
        comm.recv(array, 0, timeout=1)
    comm.barrier(timeout=1)
    return array[-1]


@pytest.mark.usefixtures("with_root")
@scenario(fronts=["communicator"], memories=["host"], transports=["mixed"])
def test_no_call_times_out_while_the_groups_data_moves(cell):
    network = cell.clean_up.enter_context(Network(2, "20mbit"))
    cell.place([0, 0, 1], network, ACCL_LOSSLESS="0").join().run("split", "brief", ALL, 1)
    assert cell.run(exchange_one_large_block, 9 * MEGABYTE) == [[{0}, {1}, {2}]] * 3
    assert cell.run(queue_sends, MEGABYTE) == [1, 2, 1]


def beat(me):
    """Ranks 1 and 2 keep talking, and never make the call that rank 0 waits in."""
    if me.rank == 0:
        me.check_sum("brief")
    comm, array = me.groups["brief"].comm, me.full(1, 0)
    while True:
        comm.batch([accl.Send(array, 3 - me.rank), accl.Recv(me.full(1, 0), 3 - me.rank)])
        time.sleep(0.02)


@scenario(fronts=["communicator"], memories=["host"], transports=("shm", "tcp"))
def test_a_heartbeat_does_not_keep_a_hung_call_alive(cell):
    cell.begin().run("split", "brief", ALL, 1)
    # They are named apart if they are at different lines.
    late = "(ranks 1-2|rank 1 .* did not make this call.* rank 2 .*) did not make this call"
    cell.expect(cell.attempt(beat), "timeout", late)
    cell.recover()


def send_many(me, count):
    comm = me.groups["brief"].comm
    values = np.arange(count * 4, dtype="float32").reshape(count, 4) * (me.rank == 0)
    if me.rank == 0:
        for row in values:
            comm.send(row, 1, async_op=True, timeout=4)
        comm.synchronize()
    else:
        time.sleep(3.2)
        for row in values:
            comm.recv(row, 0)
    return np.array_equal(values.ravel(), np.arange(count * 4))


@scenario(fronts=["communicator"], memories=["host"], transports=("shm", "tcp"))
def test_thousands_of_late_sends_get_one_warning(cell):
    cell.begin().run("split", "brief", ALL)
    sender, receiver = cell.attempt(send_many, 15_000, on=[0, 1])
    assert sender.ok and receiver.value, f"{sender}{receiver}"
    assert sender.stderr.count("still waiting") == 1, str(sender)


def exit_with_a_message(me):
    sys.exit("fatal")


def raise_and_clean_up(me):
    try:
        raise KeyError("fatal")
    finally:
        me.leave()


def wait_for_rank_0(me, name, call):
    if call == "collective":
        me.check_sum(name)
    elif call == "receive":
        me.groups[name].batch([("recv", me.full(1, 0), 0, 7)])
    else:
        me.groups[name].receive_from_any(me.full(1, 0))


@pytest.mark.parametrize(
    ("name", "call"),
    [("pair", "collective"), ("world", "collective"), ("pair", "receive"), ("pair", "any")],
)
@scenario(fronts=ASYNC_FRONTS, memories=["host"], transports=("shm", "tcp"))
def test_a_rank_that_exits_with_an_unmatched_send_is_missed_at_once(cell, name, call):
    cell.place([0, cell.layout[1]]).join().run("split", "pair", [0, 1])
    cell.run(post, "pair", "send", MEGABYTE, 1, 1, on=[0])
    cell.start(wait_for_rank_0, name, call, on=[1])
    cell.start(exit_with_a_message, on=[0])
    cell.expect(cell.collect([1]), "lost", "has closed the group", names=[0])
    cell.run("leave", on=[1])
    assert cell.collect([0])[0].exit_code == 1


@scenario(fronts=ASYNC_FRONTS, memories=["host"], transports=("shm", "tcp"))
def test_a_rank_that_cleans_up_after_an_exception_does_not_wait_for_its_sends(cell):
    cell.place([0, cell.layout[1]]).join().run("split", "pair", [0, 1])
    cell.run(post, "pair", "send", MEGABYTE, 1, on=[0])
    cell.start("check_sum", on=[1])
    assert cell.attempt(raise_and_clean_up, on=[0])[0].error_type == "KeyError"
    cell.expect(cell.collect([1]), "lost", "KeyError", names=[0])
    cell.recover()


def start_and_never_look(me):
    me.state["buffer"] = me.full(8, 1)
    with me.started():
        me.world.all_reduce(me.state["buffer"])


@scenario(fronts=["communicator"], memories=["host"], transports=["shm"])
def test_an_error_that_was_never_seen_is_raised_at_close_or_exit(cell):
    cell.begin().run(start_and_never_look, on=[0, 1])
    cell.kill(2)
    cell.expect(cell.attempt("leave", on=[0]), "lost", names=[2])
    (exited,) = cell.exit([1])
    assert exited.exit_code == 1 and cell.named(exited.stderr)[-1] == 2, str(exited)


def poll_while_idle(me):
    import libnccl

    deadline = time.monotonic() + 10
    while not (code := libnccl.ask("GetAsyncError", me.world.comm)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    raise libnccl.NcclError(f"code {code}: {libnccl.last_error()}")


@scenario(fronts=["dropin"], memories=["host"], transports=("shm", "tcp"))
def test_a_death_is_reported_to_an_idle_rank_that_asks(cell):
    cell.place([0] * 4 if cell.transport == "shm" else [0, 1, 2, 2]).join()
    cell.kill(3)
    for rank in ALL:
        cell.expect(cell.attempt(poll_while_idle, on=[rank]), "lost", "has died", names=[3])
    cell.recover(ALL)


def fail_and_shrink(me):
    group = me.groups["brief"]
    blocks = [me.full(1, 0) for _ in ALL]
    with pytest.raises(accl.TimedOutError) as caught:
        group.all_to_all(blocks, [me.full(1, 0) for _ in ALL])
        group.comm.barrier(timeout=group.timeout)
    try:
        with group.comm.shrink(patience=1) as smaller:
            smaller.all_to_all(np.zeros(smaller.size))
            return str(caught.value), caught.value.ranks, smaller.parent_ranks
    except accl.AbortedError as error:
        assert "left out" in str(error)
        return str(caught.value), caught.value.ranks, None


@pytest.mark.usefixtures("with_firewall")
@scenario(fronts=["communicator"], memories=["host"], transports=["tcp"])
def test_two_hosts_that_cannot_reach_each_other_are_named_and_one_is_left_out(cell):
    network = cell.clean_up.enter_context(Network(3))
    cell.place(network=network).join().run("split", "brief", ALL, 2)
    network.filter(1, "ip saddr 198.18.0.3 drop")
    network.filter(2, "ip saddr 198.18.0.2 drop")
    texts, at_fault, survivors = zip(*cell.run(fail_and_shrink), strict=True)
    assert all("cannot reach each other" in text and cell.named(text) == [1, 2] for text in texts)
    assert [list(ranks) for ranks in at_fault] == [[1, 2]] * 3
    assert survivors == ((0, 1), (0, 1), None)
    for host in (1, 2):
        network.filter(host)


def flood(me):
    """More offers than the link to a frozen rank holds."""
    array = me.full(MEGABYTE, 1)
    for _ in range(30_000):
        me.groups["brief"].comm.send(array, 2, async_op=True)


def shrink_and_time_closing(me):
    smaller = me.groups["brief"].comm.shrink(patience=0.5)
    start = time.monotonic()
    for _ in range(5):
        smaller.split(0).close()
    me.leave()
    smaller.close()
    return time.monotonic() - start


@scenario(fronts=["communicator"], memories=["host"], transports=["shm"])
def test_closing_does_not_wait_for_a_frozen_rank_that_was_left_out(cell):
    cell.begin().run("split", "brief", ALL)
    cell.freeze(2)
    cell.run(flood, on=[0])
    # One wait for the frozen rank would take 3 s.
    assert max(cell.run(shrink_and_time_closing, on=[0, 1])) < 3
    cell.kill(2)
