"""What torch's groups listen on and talk over, and how they hear of a rank that cannot start."""

import os

import pytest

import accl
from placing import PROMPTLY, UNCOMPRESSED, place
from ranks import Ranks

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")


@pytest.fixture(scope="module")
def ranks(namespaces):
    from accl.torch import build

    build.build()
    with Ranks(3) as started:
        yield started


def start(me, path, backend):
    accl.enable()
    store = dist.FileStore(str(path))
    dist.init_process_group(backend, store=store, rank=me.rank, world_size=me.size)


def add(me, group=None):
    tensor = torch.ones(1 << 20)
    dist.all_reduce(tensor, group=group)
    assert (tensor == me.size).all()


def add_in_an_accl_group(me):
    add(me, dist.new_group(backend="accl"))


def stop(me):
    dist.destroy_process_group()


def fail_to_start(me, path, culprit, name):
    with pytest.MonkeyPatch.context() as patch:
        if me.rank == culprit:
            patch.setenv(name, "nonsense")
        with pytest.raises((dist.DistBackendError, accl.Error)) as raised:
            start(me, path, "accl")
    return str(raised.value)


def test_a_gloo_group_keeps_to_gloos_interface(ranks, new_network, tmp_path):
    network = new_network(2)
    network.add_cable("eth1", 1)
    interfaces = {"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "eth0"}
    place(ranks, network, [0, 0, 1], **interfaces, **UNCOMPRESSED)
    ranks.run(start, tmp_path / "store", "gloo", timeout=2 * PROMPTLY)
    ranks.run(add)
    assert {own for own, _, _ in network.sockets(0, "listening")} == {"198.18.1.1"}
    assert network.sent_bytes(0, "eth0") < 5000 < 1 << 20 < network.sent_bytes(0, "eth1")
    ranks.run(add_in_an_accl_group)
    assert network.sent_bytes(0, "eth0") > 1 << 20
    ranks.run(stop)


def add_in_pairs(me):
    for pair in ([0, 1], [1, 2]):
        group, tensor = dist.new_group(pair), torch.ones(1 << 18)
        if me.rank in pair:
            dist.all_reduce(tensor, group=group)
            assert (tensor == 2).all()


def test_a_group_whose_first_rank_is_behind_nat_meets_at_another(ranks, new_network, tmp_path):
    network = new_network(2)
    network.add_nat(0)
    place(ranks, network, [0, 0, 1], ACCL_ADVERTISE=["none", "none", ""], ACCL_SECRET="s" * 32)
    ranks.run(start, tmp_path / "store", "accl", timeout=2 * PROMPTLY)
    ranks.run(add, timeout=PROMPTLY)
    ranks.run(add_in_pairs, timeout=PROMPTLY)
    ranks.run(stop)


def test_a_hidden_rank_0_asks_for_no_port_on_one_host(ranks, new_network, tmp_path):
    place(ranks, new_network(1), [0, 0, 0], ACCL_ADVERTISE=["none", "", ""])
    ranks.run(start_with_no_port_to_be_had, tmp_path / "store", timeout=2 * PROMPTLY)
    ranks.run(add)
    ranks.run(stop)


def start_with_no_port_to_be_had(me, path):
    os.environ["NCCL_SOCKET_IFNAME"] = "eth9"
    start(me, path, "accl")
    add(me)


def test_a_job_on_one_host_asks_for_no_port(ranks, new_network, tmp_path):
    network = new_network(1)
    place(ranks, network, [0, 0, 0])
    ranks.run(start_with_no_port_to_be_had, tmp_path / "store", timeout=2 * PROMPTLY)
    assert network.ports(0) == []
    ranks.run(stop)


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("name", ["ACCL_ALGO", "ACCL_TOPO_FILE", "NCCL_SOCKET_IFNAME"])
def test_one_ranks_error_reaches_all(ranks, plain, tmp_path, culprit, name):
    place(ranks, plain, [0, 0, 1])
    messages = ranks.run(fail_to_start, tmp_path / "store", culprit, name, timeout=2 * PROMPTLY)
    for rank, message in enumerate(messages):
        assert f"{name}=nonsense" in message
        assert rank == culprit or f"rank {culprit} " in message
