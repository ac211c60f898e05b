"""Firewalls, and strangers who call our ports."""

import contextlib
import socket
import time

import pytest

import accl
from places import Place, assert_works, failure_of, world
from placing import PROMPTLY
from strangers import hang_up, pester

HOST = Place("cpu")


def exercise(comm):
    assert_works(comm, HOST)
    array = HOST.full(1 << 19, 1)
    comm.all_reduce(array)
    HOST.check(array, HOST.full(1 << 19, comm.size))


def start_groups(me, id=None):
    """Each follows the one before at once, whether that is still open or not."""
    with accl.Communicator(id, me.rank, me.size) if id else accl.Communicator.from_env() as first:
        for _ in range(3):
            with accl.Communicator.from_env() as comm:
                exercise(comm)
        exercise(first)
    for _ in range(3):
        with accl.Communicator.from_env() as comm:
            exercise(comm)


def make_id(me):
    return accl.unique_id()


def test_groups_start_one_straight_after_another(ranks_on, plain):
    ranks_on(plain, [0, 1, 0, 1]).run(start_groups, timeout=PROMPTLY)


@pytest.mark.parametrize("by_id", [False, True], ids=["from_env", "by id"])
def test_a_firewall_that_opens_only_the_port_range(ranks_on, new_network, by_id):
    network = new_network(2)
    for host in (0, 1):
        network.filter(host, "tcp dport 50000-50002 accept", "tcp flags == syn drop")
    ranks = ranks_on(network, [0, 0, 1, 1], ACCL_PORT_RANGE="50000-50002")
    ranks.run(start_groups, *(ranks.run(make_id, on=[0]) if by_id else []), timeout=PROMPTLY)


def join_while_ports_are_taken(me, ports):
    with contextlib.ExitStack() as stack:
        for port in ports:
            stack.enter_context(socket.create_server(("", port)))
        return failure_of(lambda: accl.Communicator.from_env(timeout=0.3))


@pytest.mark.parametrize("taken", [[50000], [50000, 50001]], ids=["the rendezvous port", "all"])
def test_ports_that_are_in_use_are_named(ranks_on, plain, taken):
    ranks = ranks_on(plain, [0, 1], ACCL_PORT_RANGE="50000-50001")
    failure, _ = ranks.run(join_while_ports_are_taken, taken)
    assert failure.kind is accl.SystemCallError
    assert "50000" in failure.message
    assert "ACCL_PORT_RANGE" in failure.message


def use_world(me):
    exercise(world(me))


def test_strangers_are_dropped_and_keep_no_rank_out(ranks_on, new_network):
    network = new_network(2)
    ranks = ranks_on(network, [0, 1])
    ranks.start(use_world, on=[0])
    deadline = time.monotonic() + PROMPTLY
    while not (ports := network.ports(0)):  # The rendezvous server's.
        assert time.monotonic() < deadline
    ranks.run(pester, ports, on=[1])
    # Well within the time that a silent caller is given, so none was waited for.
    ranks.run(use_world, on=[1], timeout=15)
    (outcome,) = ranks.collect([0], PROMPTLY)
    assert outcome.ok, outcome
    assert len(network.sockets(0, "established")) < 200
    ranks.run(hang_up, on=[1])
    ranks.run(pester, network.ports(0), on=[1])  # The rank's own.
    ranks.run(use_world)
    assert len(network.sockets(0, "established")) < 200
    ranks.run(hang_up, on=[1])
