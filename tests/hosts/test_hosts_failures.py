"""Ranks on other hosts that die, freeze, are cut off or leave."""

import os
import signal
import time

import numpy as np
import pytest

import accl
import lifetime_cases as cases
from failure_cases import HOST, assert_all_ok, assert_lost, kill, sum_large, time_out
from places import failure_of, world
from placing import PROMPTLY, UNCOMPRESSED, leave_world


def join(me):
    world(me)


def then_leave(me, action):
    """As a script does, so that a rank's peers lose it too, soon after the first failure."""
    try:
        action(me)
    finally:
        leave_world(me)


@pytest.mark.parametrize(
    ("layout", "algorithm", "victim"),
    [([0, 0, 1, 1], "auto", 3), ([0, 1, 2, 3], "ring", 0)],
    ids=str,
)
def test_a_rank_killed_mid_call_is_named(ranks_on, plain, layout, algorithm, victim):
    ranks = ranks_on(plain, layout, ACCL_ALGO=algorithm)
    ranks.run(cases.join)
    ranks.start(then_leave, cases.reduce_for_ever)
    time.sleep(0.2)
    others, killed_at = kill(ranks, victim)
    assert_lost(ranks.collect(others, PROMPTLY), victim, killed_at)


def test_rank_0_killed_before_first_use_is_named_to_a_latecomer_too(ranks_on, plain):
    ranks = ranks_on(plain, [0, 1, 2, 3])
    ranks.run(join)
    _, killed_at = kill(ranks, 0)
    # Rank 3 hears nothing from rank 0 in a barrier, and its own peer is gone when it calls.
    assert_lost(ranks.attempt(then_leave, cases.meet, on=[1, 2], timeout=PROMPTLY), 0, killed_at)
    called_at = time.monotonic()
    assert_lost(ranks.attempt(cases.meet, on=[3], timeout=PROMPTLY), 0, called_at)


def test_a_dead_end_does_not_hide_a_death(ranks_on, new_network):
    network = new_network(2)
    for host in (0, 1):
        network.add_dead_end(host, "tun0", f"198.19.1.{host + 1}/24")
    ranks = ranks_on(network, [0, 1])
    ranks.run(join)
    others, killed_at = kill(ranks, 1)
    assert_lost(ranks.attempt(cases.meet, on=others, timeout=PROMPTLY), 1, killed_at)


def test_a_frozen_rank_is_harmless_until_the_timeout_and_then_named(ranks_on, plain):
    ranks, victim = ranks_on(plain, [0, 0, 1, 1]), 3
    ranks.run(join)
    ranks.signal(victim, signal.SIGSTOP)
    ranks.start(sum_large)
    time.sleep(1.2)
    ranks.signal(victim, signal.SIGCONT)
    assert_all_ok(ranks.collect(timeout=PROMPTLY))

    ranks.signal(victim, signal.SIGSTOP)
    messages = ranks.run(time_out, on=sorted({0, 1, 2, 3} - {victim}), timeout=PROMPTLY)
    ranks.signal(victim, signal.SIGCONT)
    assert all(f"rank {victim} (" in message for message in messages), messages


def test_a_cut_link_is_harmless_until_the_timeout_and_then_named(ranks_on, new_network):
    network = new_network(3, "200mbit")
    ranks = ranks_on(network, [0, 1, 2], **UNCOMPRESSED)
    ranks.run(cases.join)
    ranks.start(sum_large)
    time.sleep(0.15)
    network.set_cut(2, True)
    time.sleep(1)
    network.set_cut(2, False)
    assert_all_ok(ranks.collect(timeout=PROMPTLY))

    network.set_cut(2, True)
    *connected, alone = ranks.run(time_out, timeout=PROMPTLY)
    network.set_cut(2, False)
    assert all("rank 2 (" in message and "cut off" in message for message in connected), connected
    assert "cut off" in alone


@pytest.mark.slow
def test_ranks_that_first_call_each_other_during_an_outage_recover(ranks_on, new_network):
    network = new_network(2)
    ranks = ranks_on(network, [0, 0, 1, 1])
    ranks.run(join)
    network.set_cut(1, True)
    network.ip(1, "neighbour flush dev eth0")
    ranks.start(sum_large)
    time.sleep(5)  # The kernel gives up looking for a host after 3 s.
    network.set_cut(1, False)
    assert_all_ok(ranks.collect(timeout=PROMPTLY))


def test_a_rank_killed_at_start_up_is_named(ranks_on, new_network):
    network = new_network(2)
    ranks = ranks_on(network, [0, 1, 1, 0])
    (id,) = ranks.run(cases.make_id, on=[0])
    ranks.start(cases.join_by_id, id, on=[0, 1, 2])
    deadline = time.monotonic() + PROMPTLY
    while len(network.calls_made(1)) < 2:
        assert time.monotonic() < deadline
    time.sleep(0.3)
    _, killed_at = kill(ranks, 2)
    assert_lost(ranks.collect([0, 1], PROMPTLY), 2, killed_at)


def send_last_words(me, count):
    for tag in range(3):
        world(me).send(HOST.full(count, tag), 1, tag)
    leave_world(me)


def hear_last_words(me, count):
    for tag in range(3):
        array = HOST.full(count, -1)
        world(me).recv(array, 0, tag)
        HOST.check(array, HOST.full(count, tag))


@pytest.mark.parametrize("count", [1, 1 << 20])
def test_messages_outlive_a_sender_that_closes(ranks_on, plain, count):
    ranks = ranks_on(plain, [0, 1])
    ranks.run(join)
    ranks.start(send_last_words, count, on=[0])
    time.sleep(0.4)
    ranks.run(hear_last_words, count, on=[1], timeout=PROMPTLY)
    assert_all_ok(ranks.collect([0], PROMPTLY))


def send_to_rank_0(me):
    world(me).send(np.zeros(1), 0)


def test_last_words_that_the_network_drops_are_sent_again(ranks_on, new_network):
    network = new_network(2)
    ranks = ranks_on(network, [0, 1])
    ranks.run(cases.join)
    network.filter(1, "meta l4proto tcp drop")
    ranks.start(send_last_words, 1, on=[0])
    time.sleep(0.3)
    ranks.run(send_to_rank_0, on=[1])  # A socket that had been closed would now be reset.
    network.filter(1)
    ranks.run(hear_last_words, 1, on=[1], timeout=PROMPTLY)
    assert_all_ok(ranks.collect([0], PROMPTLY))


def close_after_each_call(me):
    for count in (1, 300_000):
        for name in ("all_reduce", "broadcast", "reduce"):
            with accl.Communicator.from_env() as comm:
                array = HOST.full(count, me.rank + 1)
                getattr(comm, name)(array)
            wanted = {"all_reduce": 10, "broadcast": 1, "reduce": me.rank + 1 if me.rank else 10}
            HOST.check(array, HOST.full(count, wanted[name]))


def test_ranks_close_straight_after_a_collective(ranks_on, plain):
    ranks_on(plain, [0, 1, 2, 0]).run(close_after_each_call, timeout=PROMPTLY)


def test_a_script_that_just_exits_is_quiet_and_pays_what_it_owes(ranks_on, plain):
    ranks = ranks_on(plain, [0, 1])
    ranks.start(cases.owe_data, "cpu")
    assert_all_ok(ranks.collect([0]))
    (first,) = ranks.exit([0], PROMPTLY)
    assert_all_ok(ranks.collect([1], PROMPTLY))
    assert (first.exit_code, first.stderr) == (0, "")


def sum_and_vanish(me):
    sum_large(me)
    if me.rank == 1:
        os._exit(0)


def test_a_rank_that_vanishes_after_its_last_collective_fails_no_other(ranks_on, plain):
    first, second = ranks_on(plain, [0, 1]).attempt(sum_and_vanish, timeout=PROMPTLY)
    assert first.ok, first
    assert second.exit_code == 0, second


def receive_from_a_rank_that_left(me):
    world(me)  # Keeps the ranks' ports open.
    with accl.Communicator.from_env() as comm:
        if me.rank == 0:
            time.sleep(0.3)
            return failure_of(lambda: comm.recv(np.zeros(1), 1))


def test_a_rank_that_left_before_it_was_ever_called_is_named(ranks_on, plain):
    failure, _ = ranks_on(plain, [0, 1]).run(receive_from_a_rank_that_left, timeout=PROMPTLY)
    assert failure.kind is accl.PeerLostError, failure
    assert "has closed the group" in failure.message


def send_two_slowly(me):
    """Each takes a second, so the calls behind them stand still for longer than the timeout."""
    arrays = [HOST.full(3 << 20, 1 + tag if me.rank == 0 else 0) for tag in range(2)]
    call = world(me).recv if me.rank else world(me).send
    works = [call(arrays[tag], 1 - me.rank, tag, async_op=True, timeout=0.5) for tag in range(2)]
    sum_large(me, timeout=0.5)
    for tag, work in enumerate(works):
        work.wait()
        HOST.check(arrays[tag], HOST.full(3 << 20, 1 + tag))


def test_sends_that_outlast_the_timeout_finish_while_their_link_moves(ranks_on, new_network):
    ranks = ranks_on(new_network(2, "100mbit"), [0, 1], **UNCOMPRESSED)
    ranks.run(cases.join)
    ranks.run(send_two_slowly)
