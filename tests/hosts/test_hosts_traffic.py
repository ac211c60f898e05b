"""What goes over the wire: how many bytes, on how many connections and cards."""

import subprocess

import numpy as np
import pytest

import accl
from places import Place, assert_works, world
from placing import UNCOMPRESSED

BYTES = 12 << 20


def join(me):
    world(me)


def call(me, name, size=BYTES, **options):
    comm, whole = world(me), np.ones(size // 4, "float32")
    share = whole[: whole.size // me.size].copy()
    arguments = {"all_gather": (share, whole), "reduce_scatter": (whole, share)}
    getattr(comm, name)(*arguments.get(name, (whole,)), **options)


@pytest.mark.parametrize("layout", [[0, 0, 1, 1], [0, 1, 1, 1], [0, 1, 2, 0]], ids=str)
def test_no_more_than_the_least_bytes_cross(ranks_on, plain, layout):
    ranks, hosts = ranks_on(plain, layout, **UNCOMPRESSED), set(layout)
    ranks.run(join)
    # Each byte of a result must reach, or come from, every other host once.
    crossings = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "broadcast": 1, "reduce": 1}
    for name, times in crossings.items():
        before = sum(map(plain.sent_bytes, hosts))
        ranks.run(call, name)
        sent = sum(map(plain.sent_bytes, hosts)) - before
        assert 1 <= sent / (times * (len(hosts) - 1) * BYTES) <= 1.05, name


def call_compressed(me, name, compression):
    call(me, name, compression=compression)


@pytest.mark.parametrize(("compression", "share"), [("fp16", 0.5), ("bf16", 0.5), ("int8", 0.25)])
def test_compression_cuts_the_bytes(ranks_on, plain, compression, share):
    ranks = ranks_on(plain, [0, 0, 1, 1], **UNCOMPRESSED)
    ranks.run(join)
    for name, times in {"all_reduce": 2, "reduce_scatter": 1}.items():
        before = plain.sent_bytes(0) + plain.sent_bytes(1)
        ranks.run(call_compressed, name, compression)
        sent = plain.sent_bytes(0) + plain.sent_bytes(1) - before
        assert 1 <= sent / (share * times * BYTES) <= 1.06, name


def exchange_floats(me):
    """Returns the bytes that compression saved in each call, over those that the rank sent."""
    comm = world(me)
    normal = np.random.default_rng(1).normal(0, 0.02, (2, 1 << 20)).astype("float32")
    gradients = (normal.view("uint32") & 0xFFFF0000).view("float32")
    odd = gradients.copy()
    odd.view("uint32")[:, ::999] = 0x7FA12345  # A signalling NaN with a payload.
    bits = np.random.default_rng(2).integers(0, 1 << 32, (2, 1 << 20), "uint32")

    def swap(out):
        sending = comm.send(odd[me.rank], 1 - me.rank, async_op=True)
        comm.recv(out, 1 - me.rank)
        sending.wait()

    calls = {
        # First, so that the connections are open and the wire's burst is spent.
        "random": (lambda out: comm.all_gather(bits[me.rank], out), bits),
        "sum": (lambda out: comm.all_reduce(gradients[me.rank], out=out), gradients.sum(0)),
        "gather": (lambda out: comm.all_gather(odd[me.rank], out), odd),
        "transfer": (swap, odd[1 - me.rank]),
    }
    shares = {}
    for name, (make, expected) in calls.items():
        before, out = count_bytes(), np.zeros_like(expected)
        make(out)
        assert out.tobytes() == expected.tobytes(), name
        saved, sent = count_bytes() - before
        shares[name] = saved / sent
    return shares


def count_bytes():
    peers = accl.stats()["peers"]
    return np.array([sum(peer[key] for peer in peers) for key in ("saved_bytes", "sent_bytes")])


# Reno, like Cubic, fills the wire's queue until the peer's window stops it. BBR keeps it short.
@pytest.mark.parametrize("congestion_control", [None, "reno"])
def test_a_slow_wire_gets_floats_compressed_with_no_setting(
    ranks_on, new_network, congestion_control
):
    network = new_network(2, "200mbit")
    for host in (0, 1) if congestion_control else ():
        route = f"route replace 198.18.0.0/24 dev eth0 congctl {congestion_control}"
        subprocess.run(["ip", "-n", network.namespace(host), *route.split()], check=True)
    ranks = ranks_on(network, [0, 1])
    ranks.run(join)
    for host, shares in enumerate(ranks.run(exchange_floats)):
        assert shares.pop("random") < 0.01
        assert min(shares.values()) > 0.2, shares
        assert network.sent_bytes(host) < 0.85 * (16 << 20)
    ranks = ranks_on(network, [0, 1], **UNCOMPRESSED)
    assert {*ranks.run(exchange_floats)[0].values()} == {0}


def send_small_messages(me):
    for _ in range(300):
        call(me, "all_reduce", 4096)


def test_connections_are_opened_as_they_are_needed(ranks_on, new_network):
    network = new_network(2)
    ranks = ranks_on(network, [0, 1])
    ranks.run(join)
    assert network.calls_made(0) == network.calls_made(1) == []
    ranks.run(send_small_messages)
    assert sorted(len(network.calls_made(host)) for host in (0, 1)) in ([0, 1], [1, 1])
    ranks.run(call, "all_reduce")
    assert all(len(network.calls_made(host)) >= 4 for host in (0, 1))


def send_to_rank_1(me):
    if me.rank < 2:
        (world(me).recv if me.rank else world(me).send)(np.zeros(1), 1 - me.rank)


def test_a_rank_that_takes_no_part_is_not_called(ranks_on, new_network):
    network = new_network(4)
    ranks = ranks_on(network, [0, 1, 2, 3])
    ranks.run(join)
    ranks.run(send_to_rank_1)
    assert [bool(network.sockets(host, "established")) for host in range(4)] == [1, 1, 0, 0]


def test_two_cards_both_carry_data(ranks_on, new_network):
    network = new_network(2)
    network.add_cable("eth1", 1)
    ranks_on(network, [0, 1]).run(call, "all_reduce", 4 * BYTES)
    for host in (0, 1):
        sent = [network.sent_bytes(host, card) for card in ("eth0", "eth1")]
        assert min(sent) > sum(sent) / 10


def sum_often(me):
    for seed in range(3):
        data = np.random.default_rng(seed).integers(0, 1000, (me.size, 500_000), "int32")
        array = data[me.rank].copy()
        world(me).all_reduce(array)
        np.testing.assert_array_equal(array, data.sum(0))
    assert_works(world(me), Place("cpu"))


@pytest.mark.slow
def test_lost_packets_spoil_nothing(ranks_on, new_network):
    network = new_network(2)
    for host in (0, 1):
        network.filter(host, "meta l4proto tcp numgen inc mod 50 == 49 drop")
    ranks_on(network, [0, 0, 1, 1]).run(sum_often)
