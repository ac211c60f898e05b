"""Hosts behind real NAT, which lets calls out, and none in but to the ports that it forwards."""

import signal
import time

import numpy as np
import pytest

import accl
import failure_cases as failures
import lifetime_cases as cases
from failure_cases import assert_all_ok, sum_large
from places import failure_of, world
from placing import PROMPTLY
from resets import reset_connections

SECRET = "0123456789abcdef0123456789abcdef"


@pytest.fixture(scope="module")
def one_hidden(namespaces):
    """Host 1 is behind NAT, and hosts 0 and 2 are not."""
    from network import Network

    with Network(3) as network:
        network.add_nat(1)
        yield network


def send_to_whoever_is_not_expecting_it(me, source, target):
    """A receive from any rank makes no call, so only the sender has cause to."""
    comm, data = world(me), np.arange(1 << 20)
    if me.rank == source:
        comm.send(data, target)
    elif me.rank == target:
        got = np.empty_like(data)
        time.sleep(0.7)  # Longer than a peer that refuses calls is given.
        comm.recv(got, None)
        assert np.array_equal(got, data)


def test_a_hidden_rank_is_reached_with_no_setting(ranks_on, one_hidden):
    ranks = ranks_on(one_hidden, [0, 1, 2])
    ranks.run(send_to_whoever_is_not_expecting_it, 2, 1, timeout=PROMPTLY)
    # Its notes, its spare and several connections for data, all of which the hidden rank opened.
    deadline = time.monotonic() + PROMPTLY
    while one_hidden.calls_made(1).count("198.18.0.3") < 4:
        assert time.monotonic() < deadline
    assert "198.18.0.2" not in one_hidden.calls_made(2)
    for victim in (1, 2, 0):
        assert reset_connections(ranks.pid(victim)) != 0
        ranks.run(sum_large, timeout=PROMPTLY)
    ranks_on.leave_groups()


def shrink_and_sum(me):
    with world(me).shrink() as comm:
        array = np.ones(1 << 20)
        comm.all_reduce(array)
        assert (array == 2).all()
        return comm.parent_ranks


@pytest.mark.parametrize("victim", [0, 1], ids=["the public rank", "the hidden rank"])
def test_a_death_across_nat_is_named_at_once(ranks_on, one_hidden, victim):
    ranks = ranks_on(one_hidden, [0, 1, 2], ACCL_SECRET=SECRET)
    ranks.run(sum_large, timeout=PROMPTLY)
    ranks.start(cases.reduce_for_ever)
    time.sleep(0.2)
    survivors, killed_at = failures.kill(ranks, victim)
    failures.assert_lost(ranks.collect(survivors, PROMPTLY), victim, killed_at)
    assert ranks.run(shrink_and_sum, on=survivors, timeout=PROMPTLY) == [tuple(survivors)] * 2


def form(me):
    world(me)


def test_a_hidden_rank_that_is_frozen_is_waited_for(ranks_on, one_hidden):
    ranks = ranks_on(one_hidden, [0, 1])
    ranks.run(form)
    ranks.signal(1, signal.SIGSTOP)
    ranks.start(sum_large)
    time.sleep(1.5)
    ranks.signal(1, signal.SIGCONT)
    assert_all_ok(ranks.collect(timeout=PROMPTLY))
    ranks_on.leave_groups()


def sum_by_id(me, id):
    me.state["world"] = accl.Communicator(id, me.rank, me.size)
    sum_large(me)


def test_containers_advertise_the_ports_that_lead_to_them(ranks_on, new_network):
    """Both hosts are hidden, and have the same inner address. Only the first has ports."""
    network = new_network(2)
    network.add_nat(0, {41007: 5000, 41003: 5001, 41005: 5002, 29501: 5000})
    network.add_nat(1)
    outer = "198.18.0.1:41007,41003,41005"
    env = {"ACCL_PORT_RANGE": "5000-5002", "ACCL_ADVERTISE": [outer, outer, ""]}
    ranks = ranks_on(network, [0, 0, 1], **env)
    (id,) = ranks.run(cases.make_id, on=[0])
    ranks.run(sum_by_id, id, timeout=PROMPTLY)
    assert set(network.calls_made(1)) >= {"198.18.0.1"}
    # The launcher's port serves from_env.
    ranks_on(network, [0, 0, 1], **env).run(sum_large, timeout=PROMPTLY)


def test_a_firewall_that_lets_no_call_in(ranks_on, new_network):
    network = new_network(2)
    network.filter(1, "tcp flags == syn reject with tcp reset")
    ranks = ranks_on(network, [0, 1], ACCL_ADVERTISE=["", "none"])
    ranks.run(send_to_whoever_is_not_expecting_it, 0, 1, timeout=PROMPTLY)


def send_between_the_last_two(me):
    comm, data = world(me), np.zeros(1)
    call = comm.send if me.rank == 1 else comm.recv
    return failure_of(lambda: call(data, 3 - me.rank, timeout=1)).message


def test_two_hidden_ranks_are_told_what_they_need(ranks_on, new_network):
    network = new_network(3)
    for host in (1, 2):
        network.add_nat(host)
    ranks = ranks_on(network, [0, 1, 2])
    ranks.run(form)
    ranks.start(send_between_the_last_two, on=[2])
    (outcome,) = ranks.collect([2], PROMPTLY)
    assert "one needs ACCL_ADVERTISE" in outcome.value


@pytest.mark.slow
def test_a_long_lossy_way_through_nat(ranks_on, new_network):
    network = new_network(2)
    network.add_nat(1)
    network.add_delay(1, 25, 0.1)
    ranks = ranks_on(network, [0, 1], ACCL_SECRET=SECRET)
    ranks.run(cases.join, timeout=PROMPTLY)
    started = time.monotonic()
    ranks.run(cases.meet)
    assert time.monotonic() - started > 0.025
    assert reset_connections(ranks.pid(0)) != 0
    ranks.run(sum_large, timeout=2 * PROMPTLY)
