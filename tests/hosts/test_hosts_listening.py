"""Where ranks listen, and who counts as one host."""

import subprocess
import time

import pytest

import accl
from accl.doctor import control
from places import Place, assert_works, failure_of, world
from placing import PROMPTLY, place
from ranks import Ranks


def use_world(me, id=None):
    if id:
        me.state["world"] = accl.Communicator(id, me.rank, me.size)
    assert_works(world(me), Place("cpu"))


def make_id(me):
    return accl.unique_id()


def listening(network, host):
    return {address for address, _, _ in network.sockets(host, "listening")}


def await_meeting(network, host):
    deadline = time.monotonic() + PROMPTLY
    while "@accl-" not in subprocess.check_output([*network.prefix(host), "ss", "-xH"], text=True):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def finish(ranks, waiting):
    for outcome in ranks.collect(waiting, PROMPTLY):
        assert outcome.ok, outcome


@pytest.mark.parametrize(
    ("setting", "addresses"),
    [({}, set()), ({"ACCL_TRANSPORT": "tcp"}, {"127.0.0.1"})],
    ids=["shared memory", "tcp"],
)
def test_a_job_on_one_host_opens_nothing_to_the_network(ranks_on, new_network, setting, addresses):
    network = new_network(1)
    ranks = ranks_on(network, [0, 0], **setting)
    ranks.start(use_world, on=[0])
    await_meeting(network, 0)
    assert listening(network, 0) == set()
    ranks.run(use_world, on=[1], timeout=PROMPTLY)
    finish(ranks, [0])
    assert listening(network, 0) == addresses


@pytest.mark.parametrize("by_id", [False, True], ids=["from_env", "by id"])
def test_ranks_listen_only_where_they_are_told(ranks_on, new_network, by_id):
    network = new_network(2)
    network.add_cable("eth1", 1)
    network.add_cable("eth2", 2)
    network.add_cable("eth3", 3)
    ranks = ranks_on(network, [0, 1], NCCL_SOCKET_IFNAME="eth1,eth2")
    id = ranks.run(make_id, on=[0]) if by_id else []
    ranks.start(use_world, *id, on=[0])
    await_meeting(network, 0)
    master_address = set() if by_id else {"198.18.0.1"}
    assert listening(network, 0) == {"198.18.1.1", "198.18.2.1"} | master_address
    ranks.run(use_world, *id, on=[1], timeout=PROMPTLY)
    finish(ranks, [0])
    for host in (0, 1):
        assert listening(network, host) == {f"198.18.{net}.{host + 1}" for net in (1, 2)}


@pytest.mark.parametrize("setting", [{}, {"NCCL_SOCKET_IFNAME": "eth0"}], ids=str)
def test_a_link_that_is_down_while_the_id_is_made(ranks_on, new_network, setting):
    network = new_network(2)
    ranks = ranks_on(network, [0, 1], **setting)
    network.ip(0, "link set eth0 down")
    id = ranks.run(make_id, on=[0])
    network.ip(0, "link set eth0 up")
    ranks.run(use_world, *id, timeout=PROMPTLY)


def fail_to_join(me):
    return failure_of(accl.Communicator.from_env)


def fail_to_make_id(me):
    return failure_of(accl.unique_id)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_setting_that_names_no_interface_gets_a_list_of_them(ranks_on, plain, culprit):
    ranks = ranks_on(plain, [0, 1], NCCL_SOCKET_IFNAME=["eth9", ""][:: -1 if culprit else 1])
    failures = ranks.run(fail_to_join, timeout=PROMPTLY)
    assert all(f"rank {culprit} (" in failure.message for failure in failures), failures
    for failure in failures + ranks.run(fail_to_make_id, on=[culprit]):
        assert "NCCL_SOCKET_IFNAME=eth9" in failure.message
        assert f"eth0 (198.18.0.{culprit + 1})" in failure.message


def shrink_and_use(me):
    use_world(me)
    with world(me).shrink([]) as same:
        assert_works(same, Place("cpu"))
    return accl._core.host_info()["host"]


def test_clones_of_one_machine_are_two_hosts(new_network):
    """Both have this kernel's boot id, and with /proc/self/ns hidden, one namespace number."""
    network = new_network(2)
    layout = [0, 1, 0, 1]
    script = 'mount -t tmpfs none "/proc/$$/task/$$/ns" && exec "$@"'
    hidden = ["unshare", "--mount", "sh", "-c", script, "sh"]
    with Ranks(4, prefix=lambda rank: hidden) as ranks:
        place(ranks, network, layout, NCCL_DEBUG="INFO")
        outcomes = ranks.attempt(shrink_and_use, timeout=PROMPTLY)
    assert all(outcome.ok for outcome in outcomes), "\n".join(map(str, outcomes))
    assert len({outcome.value for outcome in outcomes}) == 1
    assert outcomes[0].stderr.count("4 ranks on 2 hosts") == 2


def where_the_doctor_listens(me):
    with control.listen_on_port(control.Rendezvous("job", ["198.18.0.1"], [0]), 0) as listener:
        return listener.getsockname()[0]


def test_the_doctor_listens_only_at_rank_0_s_address(ranks_on, plain):
    ranks = ranks_on(plain, [0], NCCL_SOCKET_IFNAME="eth0")
    assert ranks.run(where_the_doctor_listens) == ["198.18.0.1"]
