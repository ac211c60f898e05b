"""Machines that make it hard. tests/hosts has many more, through accl.Communicator alone."""

import ctypes
import os
import resource
import time
from pathlib import Path

import pytest

import interfaces
import strangers
from matrix import PATTERN, scenario
from network import Network
from resources import NOBODY, held, resident_bytes

LISTENING = "0A"
CLONE_NEWNS = 0x20000
MS_PRIVATE_BELOW = 0x44000

with_root = pytest.mark.usefixtures("with_root")
across_hosts = scenario(transports=["mixed"])


def two_hosts(cell):
    return cell.clean_up.enter_context(Network(2))


def exercise(cell):
    cell.join().run("check_sum", "world", 1 << 20)


@with_root
@across_hosts
def test_docker_a_vpn_and_an_interface_that_is_down(cell):
    network = two_hosts(cell)
    for change in (interfaces.add_docker, interfaces.add_vpn, interfaces.add_down_interface):
        change(network)
    exercise(cell.place(network=network))


@with_root
@across_hosts
def test_ipv6_only(cell):
    network = two_hosts(cell)
    for host in (0, 1):
        network.ip(host, "address flush dev eth0", "address del 127.0.0.1/8 dev lo")
    interfaces.add_ipv6(network)
    exercise(cell.place(network=network))


@with_root
@across_hosts
def test_no_route_lists_what_was_tried_and_the_setting(cell):
    network = two_hosts(cell)
    network.set_cut(1, True)
    ticket = cell.place([0, 1], network).ticket()
    for rank in (0, 1):
        cell.start("join", ticket, rank, 2, 2, on=[rank])
    first, second = cell.collect()
    cell.expect([first], "timeout", "rank 1 did not join")
    assert "198.18.0.1 port" in second.error and "NCCL_SOCKET_IFNAME" in second.error, str(second)
    assert "still waiting for rank 1" in first.stderr


@pytest.mark.usefixtures("with_firewall")
@across_hosts
def test_a_firewall_that_opens_only_the_port_range(cell):
    network = two_hosts(cell)
    for host in (0, 1):
        network.filter(host, "tcp dport 50000-50002 accept", "tcp flags == syn drop")
    exercise(cell.place(network=network, ACCL_PORT_RANGE="50000-50002"))


def open_ports(pid):
    tables = (table.read_text() for table in Path(f"/proc/{pid}/net").glob("tcp*"))
    rows = [line.split() for table in tables for line in table.splitlines()]
    return [int(row[1].split(":")[1], 16) for row in rows if row[3] == LISTENING]


@with_root
@across_hosts
def test_strangers_are_dropped_and_keep_no_rank_out(cell):
    ticket = cell.place([0, 1, 1], two_hosts(cell)).ticket()
    # Under torch, the rendezvous opens its port when a rank on another host asks for the id.
    for rank in (0, 1):
        cell.start("join", ticket, rank, 3, on=[rank])
    cell.wait_until(lambda: open_ports(cell.pid(0)))
    cell.run(strangers.pester, open_ports(cell.pid(0)), on=[2])
    cell.run("join", ticket, 2, 3, on=[2], timeout=15)  # Less than a silent caller is given.
    cell.succeed([0, 1])
    cell.run(strangers.hang_up, on=[2])
    cell.run(strangers.pester, open_ports(cell.pid(0)), on=[2])  # Now the rank's own.
    cell.run("check_sum", "world", 1 << 20)
    cell.run(strangers.hang_up, on=[2])


def enter_a_container(me):
    libc = ctypes.CDLL(None)
    assert libc.unshare(CLONE_NEWNS) == 0
    assert libc.mount(None, b"/", None, MS_PRIVATE_BELOW, None) == 0
    assert libc.mount(b"none", b"/dev/shm", b"tmpfs", 0, b"size=64m") == 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
    os.setgid(NOBODY)
    os.setuid(NOBODY)  # This also makes the process one that others may not trace.


def shm_blocks_used(me):
    return os.statvfs("/dev/shm").f_blocks - os.statvfs("/dev/shm").f_bfree


@with_root
@scenario(transports=("shm", "mixed"))
def test_an_unprivileged_container(cell):
    cell.reusable = False
    cell.begin().run("leave")  # That has imported all, while Python's files can still be read.
    cell.run(enter_a_container)
    exercise(cell)
    assert cell.run(shm_blocks_used) == [0] * 3


@scenario(transports=["mixed"])
def test_uneven_hosts_of_one_name_with_ranks_dealt_in_turn(cell):
    exercise(cell.place([0, 1, 2, 0, 1] if not cell.on_gpu else [0, 1, 0]))


def share_one_core(me):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])
    buffer, start = me.full(16, 0), time.thread_time()
    for _ in range(200):
        me.world.all_reduce(buffer)
    os.sched_setaffinity(0, before)
    return (time.thread_time() - start) / 200


@scenario(memories=["host"])
def test_ranks_that_share_a_core_give_it_up(cell):
    # A rank that spun would use up a time slice, of 3 ms or more, in most calls.
    assert max(cell.begin().run(share_one_core)) < 0.002


def cpu_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)  # What clock_getcpuclockid gives.


@scenario()
def test_idle_and_waiting_ranks_use_under_2_percent_of_a_core(cell):
    cell.begin().start("check_sum", on=[1, 2])
    time.sleep(1.2)
    start, before = time.monotonic(), [cpu_seconds(cell.pid(rank)) for rank in range(3)]
    time.sleep(1.5)
    used = [cpu_seconds(cell.pid(rank)) - before[rank] for rank in range(3)]
    shares = [seconds / (time.monotonic() - start) for seconds in used]
    print(f"{cell.front}-{cell.transport}: shares of a core:", *(f"{one:.2%}" for one in shares))
    cell.start("check_sum", on=[0])
    cell.succeed()
    assert max(shares) < 0.02, shares


def churn(me, rounds, at_once):
    def use_groups(count):
        for index in range(count):
            me.split(str(index), [0, 1, 2])
        during = held()
        for index in range(count)[:: 1 if me.rank else -1]:
            me.close(str(index))
        me.check_sum()
        return during

    use_groups(2)
    before, memory = held(), resident_bytes()
    during = use_groups(at_once)
    for _ in range(rounds):
        use_groups(1)
    assert during["fd"] <= before["fd"] + 2 and during["task"] <= before["task"], (before, during)
    after = held()
    assert after["fd"] <= before["fd"] + 2 and after["memfd"] <= before["memfd"], (before, after)
    # Groups past the 192nd have no peer access, so the first of them pins its neighbours' rings.
    rings = 2 * (32 << 20) if os.environ.get("ACCL_ALGO") == "direct" else 0
    assert (grown := resident_bytes() - memory) < rings + (32 << 20), grown


@scenario()
def test_many_groups_are_cheap_and_leave_nothing(cell):
    cell.begin().run(churn, 1000 if PATTERN else 20, 200, timeout=300)
