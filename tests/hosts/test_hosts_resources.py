"""Small limits, many groups, and ranks with nothing to do."""

import os
import resource
import time

import numpy as np
import pytest

import accl
import result_cases as cases
from accl import topo
from places import Place, assert_works, world
from placing import place
from ranks import Ranks
from resources import NOBODY, held, resident_bytes

HOST = Place("cpu")


def run_unprivileged(me):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
    # These import what they need, while Python's files can still be read.
    cases.Trial(me, HOST, 0)
    topo.core_setting()
    os.setgid(NOBODY)
    os.setuid(NOBODY)  # This also makes the process one that others may not trace.
    for seed, call in enumerate(cases.CALLS):
        call(cases.Trial(world(me), HOST, seed, 300_000, "float32", "sum"))
    return os.statvfs("/dev/shm").f_blocks - os.statvfs("/dev/shm").f_bfree


def test_an_unprivileged_container(plain):
    script = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    with Ranks(3, prefix=lambda _: ["unshare", "--mount", "sh", "-c", script, "sh"]) as ranks:
        assert place(ranks, plain, [0, 0, 1]).run(run_unprivileged) == [0, 0, 0]


def gather_with_few_descriptors(me):
    comm = world(me)
    if me.rank == 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (56, 56))  # Data alone would take as many.
    blocks = np.repeat(np.arange(me.size, dtype="float32"), 1 << 19)
    for _ in range(4):
        comm.scatter(blocks, block := HOST.full(1 << 19, -1))
        HOST.check(block, HOST.full(1 << 19, me.rank))
        comm.gather(block, blocks)


def test_data_connections_leave_a_root_its_last_descriptors():
    with Ranks(8, {"ACCL_TRANSPORT": "tcp", "NCCL_SOCKET_IFNAME": "lo"}) as ranks:
        ranks.run(gather_with_few_descriptors)


def churn(me, rounds, at_once):
    def use_groups(count):
        groups = [world(me).split(0) for _ in range(count)]
        for group in groups:
            assert_works(group, HOST)
        during = held()
        for group in groups[:: 1 if me.rank else -1]:
            group.close()
        return during

    use_groups(2)
    world(me).barrier()
    before, memory = held(), resident_bytes()
    for _ in range(rounds):
        during = use_groups(at_once)
    world(me).barrier()
    return before, during, held(), resident_bytes() - memory


@pytest.mark.parametrize(
    ("rounds", "at_once"), [(1, 200), pytest.param(1000, 1, marks=pytest.mark.slow)]
)
def test_groups_share_connections_and_leave_nothing(ranks_on, plain, rounds, at_once):
    for before, during, after, grown in ranks_on(plain, [0, 0, 1, 1]).run(churn, rounds, at_once):
        assert during["fd"] <= before["fd"] + 2
        assert during["task"] <= before["task"]
        assert after["fd"] <= before["fd"] + 2
        assert after["memfd"] == before["memfd"]
        assert grown < 16 << 20


def start_afresh(me, rounds):
    before = held()
    for _ in range(rounds):
        with accl.Communicator.from_env() as comm:
            assert_works(comm, HOST)
    del comm
    assert all(count <= before[name] for name, count in held().items()), (before, held())


@pytest.mark.parametrize("rounds", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_the_last_group_takes_everything_with_it(ranks_on, plain, rounds):
    ranks_on(plain, [0, 1]).run(start_afresh, rounds)


def share_of_a_core(action):
    wall, cpu = time.monotonic(), time.process_time()
    action()
    return (time.process_time() - cpu) / (time.monotonic() - wall)


def idle_then_wait(me):
    def meet_late():
        if me.rank == 3:
            time.sleep(2)
        world(me).barrier()

    world(me).all_reduce(HOST.full(1 << 20, 1))
    return share_of_a_core(lambda: time.sleep(1)), share_of_a_core(meet_late)


def test_idle_and_waiting_ranks_sleep(ranks_on, plain):
    shares = ranks_on(plain, [0, 0, 1, 1]).run(idle_then_wait)
    for rank, (idle, waiting) in enumerate(shares):
        print(f"rank {rank}: {idle:.2%} of a core idle, {waiting:.2%} waiting")
        assert max(idle, waiting) < 0.1
