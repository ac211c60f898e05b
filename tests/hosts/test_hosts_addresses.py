"""Finding a network that works, on machines that make it hard."""

import signal
import time

import numpy as np
import pytest

import accl
from interfaces import add_docker, add_down_interface, add_ipv6, add_vpn
from places import Place, assert_works, failure_of, world
from placing import PROMPTLY, place
from ranks import Ranks

HOST = Place("cpu")


def exercise(me, id=None):
    """Uses the connection for small messages, and those for data."""
    if id:
        me.state["world"] = accl.Communicator(id, me.rank, me.size)
    assert_works(world(me), HOST)
    array = HOST.full(1 << 20, 1)
    world(me).all_reduce(array)
    HOST.check(array, HOST.full(1 << 20, me.size))


def make_id(me):
    return accl.unique_id()


def put_dead_ends_first(network, count=1):
    """Nothing in their names or addresses shows that they are useless."""
    for host in (0, 1):
        network.ip(host, "address flush dev eth0")
        for index in range(count):
            network.add_dead_end(host, f"corp{index}", f"198.19.{10 + index}.{host + 1}/24")
    network.add_cable("eth1", 0)


def put_many_dead_ends_first(network):
    put_dead_ends_first(network, 6)


def share_an_address(network):
    for host in (0, 1):
        network.ip(host, "address flush dev eth0", "address add 198.19.3.1/24 dev eth0")
    network.add_cable("eth1", 0)


@pytest.mark.parametrize(
    "changes",
    [
        [add_docker, add_vpn, add_down_interface],
        [put_dead_ends_first],
        pytest.param([put_many_dead_ends_first], marks=pytest.mark.slow),
        [share_an_address],
    ],
    ids=lambda changes: changes[0].__name__,
)
def test_useless_interfaces_are_passed_over(ranks_on, new_network, changes):
    network = new_network(2)
    for change in changes:
        change(network)
    ranks = ranks_on(network, [0, 1])
    ranks.run(exercise, *ranks.run(make_id, on=[0]), timeout=PROMPTLY)
    assert set(network.calls_made(0)) <= {"198.18.0.2"}


def test_ipv6_only(ranks_on, new_network):
    network = new_network(2)
    for host in (0, 1):
        network.ip(host, "address flush dev eth0", "address del 127.0.0.1/8 dev lo")
    add_ipv6(network)
    ranks_on(network, [0, 0, 1, 1], MASTER_ADDR="2001:db8::1").run(exercise, timeout=PROMPTLY)
    ranks = ranks_on(network, [0, 0, 1, 1])
    ranks.run(exercise, *ranks.run(make_id, on=[0]), timeout=PROMPTLY)
    assert set(network.calls_made(0)) == {"[2001:db8::2]"}


@pytest.mark.parametrize(
    ("setting", "address"),
    [
        ({"NCCL_SOCKET_IFNAME": "eth1"}, "198.18.1.2"),
        ({"NCCL_SOCKET_IFNAME": "^eth0,lo"}, "198.18.1.2"),
        ({"NCCL_SOCKET_IFNAME": "=eth,eth0"}, "198.18.0.2"),
        ({"NCCL_SOCKET_FAMILY": "AF_INET6"}, "[2001:db8::2]"),
        ({"NCCL_SOCKET_FAMILY": "AF_INET", "NCCL_SOCKET_IFNAME": "eth0"}, "198.18.0.2"),
    ],
    ids=str,
)
def test_settings_choose_the_network(ranks_on, new_network, setting, address):
    network = new_network(2)
    network.add_cable("eth1", 1)
    add_ipv6(network)
    ranks_on(network, [0, 1], **setting).run(exercise, timeout=PROMPTLY)
    assert set(network.calls_made(0)) == {address}


@pytest.mark.parametrize(
    ("setting", "uses_tcp"),
    [
        ({}, False),
        ({"NCCL_HOSTID": ["a", "b"]}, True),
        ({"NCCL_SHM_DISABLE": "1"}, True),
        ({"ACCL_TRANSPORT": "tcp"}, True),
    ],
    ids=str,
)
def test_settings_split_a_host(ranks_on, new_network, setting, uses_tcp):
    network = new_network(1)
    ranks_on(network, [0, 0], **setting).run(exercise)
    assert bool(network.calls_made(0)) == uses_tcp


def test_one_host_id_does_not_join_hosts_that_share_no_memory(ranks_on, plain):
    ranks_on(plain, [0, 1], NCCL_HOSTID="same").run(exercise, timeout=PROMPTLY)


def test_hosts_with_one_name_that_resolves_to_loopback(new_network, tmp_path):
    network = new_network(2)
    (tmp_path / "0").write_text("127.0.1.1 node head\n")
    (tmp_path / "1").write_text("127.0.1.1 node\n198.18.0.1 head\n")
    script = 'hostname node && mount --bind "$0" /etc/hosts && exec "$@"'
    layout = [0, 0, 1]

    def prefix(rank):
        private = ["unshare", "--mount", "--uts", "sh", "-c", script]
        return [*network.prefix(layout[rank]), *private, str(tmp_path / str(layout[rank]))]

    with Ranks(3, prefix=prefix) as ranks:
        place(ranks, network, layout, MASTER_ADDR="head", NCCL_DEBUG="INFO")
        outcomes = ranks.attempt(exercise, timeout=PROMPTLY)
    assert all(outcome.ok for outcome in outcomes), "\n".join(map(str, outcomes))
    assert "3 ranks on 2 hosts" in outcomes[0].stderr
    assert "connected to 198.18.0." in "".join(outcome.stderr for outcome in outcomes)


def fail_to_join(me, id=None, timeout=1):
    if id:
        return failure_of(lambda: accl.Communicator(id, me.rank, me.size, timeout=timeout))
    return failure_of(lambda: accl.Communicator.from_env(timeout=timeout))


@pytest.mark.parametrize("by_id", [False, True], ids=["from_env", "by id"])
def test_no_route_to_rank_0_is_explained(ranks_on, new_network, by_id):
    network = new_network(2)
    network.filter(0, "meta l4proto tcp drop")
    ranks = ranks_on(network, [0, 1])
    first, second = ranks.run(fail_to_join, *(ranks.run(make_id, on=[0]) if by_id else []))
    assert "rank 1 did not join" in first.message
    for words in ("198.18.0.1 port", "no answer", "NCCL_SOCKET_IFNAME"):
        assert words in second.message


def join(me):
    world(me)


def fail_to_meet(me):
    return failure_of(lambda: world(me).barrier(timeout=1))


@pytest.mark.parametrize("verdict", ["drop", "reject with tcp reset"])
def test_no_route_between_ranks_is_explained(ranks_on, new_network, verdict):
    network = new_network(2)
    ranks = ranks_on(network, [0, 1])
    ranks.run(join)
    for host in (0, 1):
        network.filter(host, f"tcp flags == syn {verdict}")
    for other, failure in zip((1, 0), ranks.run(fail_to_meet, timeout=PROMPTLY), strict=True):
        for words in (f"rank {other} (", f"198.18.0.{other + 1} port", "NCCL_SOCKET_IFNAME"):
            assert words in failure.message
    for host in (0, 1):
        network.filter(host)


def fail_to_reach(me):
    return failure_of(world(me).barrier)


@pytest.mark.slow
def test_a_peer_that_never_answers_is_given_up_long_before_the_timeout(ranks_on, new_network):
    network = new_network(2)
    ranks = ranks_on(network, [0, 1])
    ranks.run(join)
    network.set_cut(1, True)
    for failure in ranks.run(fail_to_reach, timeout=2 * PROMPTLY):
        assert failure.kind is accl.PeerLostError, failure
        assert "NCCL_SOCKET_IFNAME" in failure.message


@pytest.mark.parametrize("names", [["eth9", "eth9"], ["", "eth9"]], ids=["all", "one"])
def test_a_setting_that_leaves_no_interface_is_named(ranks_on, plain, names):
    ranks = ranks_on(plain, [0, 1], NCCL_SOCKET_IFNAME=names)
    for failure in ranks.run(fail_to_join, timeout=PROMPTLY):
        assert "NCCL_SOCKET_IFNAME" in failure.message


@pytest.mark.slow
def test_a_host_that_can_call_but_not_be_called(ranks_on, new_network):
    network = new_network(2)
    network.filter(1, "tcp flags == syn drop")
    ranks_on(network, [0, 1]).run(exercise, timeout=PROMPTLY)


def pass_a_message(me):
    (world(me).recv if me.rank else world(me).send)(np.zeros(1), 1 - me.rank)


def test_a_peer_that_answers_late_on_two_routes_is_not_lost(ranks_on, new_network):
    network = new_network(2)
    network.add_cable("eth1", 1)
    ranks = ranks_on(network, [0, 1])
    ranks.run(join)
    ranks.signal(1, signal.SIGSTOP)
    ranks.run(pass_a_message, on=[0])
    time.sleep(0.7)
    ranks.signal(1, signal.SIGCONT)
    time.sleep(0.4)
    ranks.run(pass_a_message, on=[1], timeout=PROMPTLY)
    ranks.run(exercise, timeout=PROMPTLY)
