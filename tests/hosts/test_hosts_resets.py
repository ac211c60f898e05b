"""Connections between hosts that are reset or go silent."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import accl
import failure_cases as failures
import lifetime_cases as cases
from failure_cases import assert_all_ok, sum_large
from places import DEVICES, Place, world
from placing import PROMPTLY, UNCOMPRESSED
from ranks import Ranks
from resets import reset_connections, resetting

HOST = Place("cpu")


def pids_of(ranks):
    return [ranks.pid(rank) for rank in range(ranks.size)]


def trade(me, seed, rounds, device="cpu"):
    """Calls of every size class, on one buffer that each of them reuses at once."""
    comm, place, random = world(me), Place(device), np.random.default_rng(seed)
    buffer = place.full(1 << 20, 0, "int32")
    for turn in range(rounds):
        count = int(2 ** random.uniform(0, 20))
        data = random.integers(0, 1000, (me.size, count), "int32")
        array, root = buffer[:count], turn % me.size
        array.set(data[me.rank]) if place.on_gpu else np.copyto(array, data[me.rank])
        if turn % 3 == 0:
            comm.all_reduce(array)
            wanted = data.sum(0, dtype="int32")
        elif turn % 3 == 1:
            comm.broadcast(array, root)
            wanted = data[root]
        else:
            if me.rank in (0, me.size - 1):
                comm.recv(array, 0) if me.rank else comm.send(array, me.size - 1)
            wanted = data[me.rank % (me.size - 1)]
        place.check(array, wanted, f"round {turn} of seed {seed}")


def trade_under_resets(ranks, device, least):
    ranks.run(cases.join, device)
    for seed in range(100):
        with resetting(pids_of(ranks), seed, pause=0.01, easing=1.005) as counts:
            ranks.run(trade, seed, 30, device, timeout=2 * PROMPTLY)
        least -= sum(counts)
        if least <= 0:
            return
    pytest.fail("too few connections were reset")


@pytest.mark.parametrize(
    ("layout", "algorithm"),
    [([0, 0, 1, 1], "auto"), pytest.param([0, 1, 2, 3], "ring", marks=pytest.mark.slow)],
    ids=str,
)
def test_resets_at_random_moments_change_no_result(ranks_on, plain, layout, algorithm):
    trade_under_resets(ranks_on(plain, layout, ACCL_ALGO=algorithm), "cpu", 100)


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), *DEVICES[1:]])
def test_resets_between_faked_hosts_change_no_result(device):
    with Ranks(3, lambda rank: {"NCCL_HOSTID": "aab"[rank], "NCCL_SOCKET_IFNAME": "lo"}) as ranks:
        trade_under_resets(ranks, device, 200)


def count_descriptors(me):
    return len(list(Path("/proc/self/fd").iterdir()))


def test_idle_connections_are_replaced_and_none_pile_up(ranks_on, plain):
    ranks = ranks_on(plain, [0, 1])
    ranks.run(cases.join)
    before = ranks.run(count_descriptors)
    for turn in range(10):
        assert reset_connections(ranks.pid(turn % 2)) != 0
        ranks.run(cases.join, timeout=PROMPTLY)
    # One connection may have become two, and a dial may be under way.
    assert max(np.subtract(ranks.run(count_descriptors), before)) <= 3


@pytest.mark.parametrize("hosts", [[0, 1], [1]], ids=["both ends", "one end"])
def test_a_firewall_that_resets_everything_for_a_moment(ranks_on, new_network, hosts):
    network = new_network(2, "200mbit")
    ranks = ranks_on(network, [0, 1], **UNCOMPRESSED)
    ranks.run(cases.join)
    ranks.start(sum_large)
    time.sleep(0.15)
    for host in hosts:
        # The rule ends by itself, however slow this test is to take it away.
        rule = "tcp flags != rst limit rate 1/minute burst 6 packets counter reject with tcp reset"
        network.filter(host, rule)
    assert_all_ok(ranks.collect(timeout=PROMPTLY))
    assert "counter packets 0 " not in network.rules(hosts[0])


def callers_ports(network):
    listening = {port for host in network.hosts for port in network.ports(host)}
    ends = [end for host in network.hosts for end in network.sockets(host, "established")]
    return sorted({port for _, port, _ in ends} - listening)


def silence(network, ports):
    listed = ", ".join(map(str, ports))
    for host in network.hosts:
        network.filter(host, f"tcp sport {{ {listed} }} drop", f"tcp dport {{ {listed} }} drop")


@pytest.mark.slow
@pytest.mark.parametrize("which", ["half", "all"])
def test_connections_that_go_silent_are_replaced(ranks_on, new_network, which):
    """As when a NAT or a firewall has lost its state. The rules stay for good."""
    network = new_network(2)
    ranks = ranks_on(network, [0, 1])
    ranks.run(sum_large)
    silence(network, callers_ports(network)[:: 2 if which == "half" else 1])
    ranks.run(sum_large, timeout=PROMPTLY)


@pytest.mark.slow
def test_a_peer_that_stays_unreachable_is_named_at_the_timeout(ranks_on, new_network):
    network = new_network(2)
    ranks = ranks_on(network, [0, 1])
    ranks.run(cases.join)
    network.set_cut(1, True)
    for pid in pids_of(ranks):
        reset_connections(pid)
    ranks.start(sum_large)
    time.sleep(2.5)
    network.set_cut(1, False)
    assert_all_ok(ranks.collect(timeout=PROMPTLY))

    network.set_cut(1, True)
    for pid in pids_of(ranks):
        reset_connections(pid)
    messages = ranks.run(failures.time_out, timeout=PROMPTLY)
    network.set_cut(1, False)
    for other, message in zip((1, 0), messages, strict=True):
        assert f"rank {other} (" in message
        assert f"198.18.0.{other + 1} port" in message


def fork_a_worker(me):
    cases.join(me)
    if os.fork() == 0:
        time.sleep(PROMPTLY)
        os._exit(0)


def send_to_rank_1(me):
    world(me).send(np.zeros(1), 1)


def test_a_peer_killed_amid_resets_is_named_at_once(ranks_on, plain):
    ranks = ranks_on(plain, [0, 1])
    ranks.run(fork_a_worker)
    ranks.start(cases.reduce_for_ever)
    with resetting(pids_of(ranks), seed=1):
        time.sleep(0.3)
        _, killed_at = failures.kill(ranks, 1)
        outcomes = ranks.collect([0], PROMPTLY)
    failures.assert_lost(outcomes, 1, killed_at)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["closed", "reset"])
def test_a_killed_peer_whose_host_then_vanishes_is_named_at_once(ranks_on, new_network, ending):
    network = new_network(2)
    ranks = ranks_on(network, [0, 1])
    ranks.run(fork_a_worker)
    time.sleep(0.3)
    ranks.signal(1, signal.SIGSTOP)
    if ending == "reset":  # As a process's connections are if it dies with bytes unread.
        ranks.run(send_to_rank_1, on=[0])
        network.filter(1, "tcp flags == syn limit rate over 1/minute burst 1 packets drop")
    else:
        network.filter(1, "tcp flags == syn drop")
    _, killed_at = failures.kill(ranks, 1)
    ranks.collect([1], PROMPTLY)
    failures.assert_lost(ranks.attempt(cases.meet, on=[0], timeout=PROMPTLY), 1, killed_at)


def start_work_and_close(me, rounds):
    for turn in range(rounds):
        with accl.Communicator.from_env() as comm:
            array = HOST.full(1 + turn % 2 * 100_000, me.rank + turn)
            comm.broadcast(array)
        HOST.check(array, HOST.full(array.size, turn))


@pytest.mark.slow
def test_resets_while_groups_start_and_close(ranks_on, plain):
    ranks, count = ranks_on(plain, [0, 1, 2, 0]), 0
    for seed in range(100):
        with resetting(pids_of(ranks), seed, pause=0.004, easing=1.02) as counts:
            ranks.run(start_work_and_close, 6, timeout=PROMPTLY)
        count += sum(counts)
        if count >= 40:
            return
    pytest.fail("too few connections were reset")


def test_ranks_that_wait_at_the_rendezvous_come_back(ranks_on, new_network):
    network = new_network(2)
    ranks = ranks_on(network, [0, 1, 1, 0])
    ranks.start(cases.join, on=[0, 1, 2])
    for victim in (1, 0, 2):
        deadline = time.monotonic() + PROMPTLY
        while len(network.calls_made(1)) < 2 or reset_connections(ranks.pid(victim)) == 0:
            assert time.monotonic() < deadline
    ranks.start(cases.join, on=[3])
    assert_all_ok(ranks.collect(timeout=PROMPTLY))
