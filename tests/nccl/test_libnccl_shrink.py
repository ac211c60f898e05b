import os
import signal
import time
from ctypes import byref, c_int, c_void_p
from pathlib import Path

import numpy as np
import pytest
from libnccl import (
    INT32,
    REMOTE_ERROR,
    SHRINK_ABORT,
    SUM,
    WITHOUT_GPUS,
    ask,
    assert_fails,
    attempt,
    call,
    join,
    library,
    sum_of_ranks,
    total,
)

from places import DEVICES, Place
from ranks import Ranks

SHRINK_LOST = 0x10000


def shrink(me, excluded, flags):
    parent, child = me.state["comm"], c_void_p()
    call("CommShrink", parent, np.int32(excluded), len(excluded), byref(child), None, flags)
    result = ask("UserRank", child), total(child, me.rank)
    call("CommDestroy", child)
    return result


def test_a_sound_communicator_shrinks_again_and_again(trio):
    assert trio.run(shrink, [1], 0, on=[0, 2]) == [(0, 2), (1, 2)]
    assert trio.run(shrink, [0], 0, on=[1, 2]) == [(0, 3), (1, 3)]
    assert trio.run(shrink, [1], 0, on=[0, 2]) == [(0, 2), (1, 2)]
    assert trio.run(shrink, [2, 0], 0, on=[1]) == [(0, 1)]
    assert trio.run(sum_of_ranks) == [3] * 3


def notice_the_loss(me):
    comm, array = me.state["comm"], np.zeros(1, np.int32)
    assert_fails(REMOTE_ERROR, "rank 0", "AllReduce", array, array, 1, INT32, SUM, comm, None)
    assert ask("GetAsyncError", comm) == REMOTE_ERROR


def lose_rank_0_and_shrink(ranks):
    join(ranks).signal(0, signal.SIGKILL)
    ranks.run(notice_the_loss, on=[1, 2], timeout=30)
    assert ranks.run(shrink, [0], SHRINK_ABORT, on=[1, 2], timeout=30) == [(0, 3), (1, 3)]


def test_survivors_shrink_after_a_rank_is_killed():
    with Ranks(3, WITHOUT_GPUS) as ranks:
        lose_rank_0_and_shrink(ranks)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to make network namespaces")
def test_survivors_find_each_other_across_hosts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "hosts")
    from network import Network

    env = {"NCCL_SOCKET_IFNAME": "eth0", **WITHOUT_GPUS}
    with Network(3) as network, Ranks(3, env, network.prefix) as ranks:
        lose_rank_0_and_shrink(ranks)


def test_survivors_shrink_past_a_frozen_rank():
    with Ranks(3, WITHOUT_GPUS) as ranks:
        join(ranks).signal(0, signal.SIGSTOP)
        assert ranks.run(shrink, [0], SHRINK_ABORT, on=[1, 2], timeout=30) == [(0, 3), (1, 3)]


def listed(name, comm):
    ranks, count = np.full(ask("Count", comm), -1, np.int32), c_int()
    assert (
        getattr(library(), f"acclComm{name}")(comm, c_void_p(ranks.ctypes.data), byref(count)) == 0
    )
    return ranks[: count.value].tolist()


def shrink_to_survivors(me, on_gpu):
    parent, child, place = me.state["comm"], c_void_p(), Place("cuda" if on_gpu else "cpu")
    array = place.full(1000, me.rank, "int32")
    attempt("AllReduce", array, array, 1000, INT32, SUM, parent, None)
    while ask("GetAsyncError", parent) == 0:
        time.sleep(0.01)
    culprits = listed("RanksAtFault", parent)
    call("CommShrink", parent, None, 0, byref(child), None, SHRINK_LOST)
    call("CommAbort", parent)
    array = place.full(1000, me.rank, "int32")
    call("AllReduce", array, array, 1000, INT32, SUM, child, None)
    result = culprits, listed("ParentRanks", child), set(place.get(array).tolist())
    call("CommDestroy", child)
    return result


@pytest.mark.parametrize("device", DEVICES)
def test_survivors_learn_who_is_lost_and_shrink_without_a_list(device):
    with Ranks(3, WITHOUT_GPUS if device == "cpu" else {}) as ranks:
        join(ranks).signal(0, signal.SIGKILL)
        results = ranks.run(shrink_to_survivors, device == "cuda", on=[1, 2], timeout=60)
        assert results == [([0], [1, 2], {3})] * 2
