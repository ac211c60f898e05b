"""accl.stats() counts exactly, and its waits single out a slow rank."""

import collections
import json
import os
import time
from unittest import mock

import numpy as np
import pytest

import accl
from accl import monitor
from places import DEVICES, Place, failure_of
from ranks import Ranks

DELAY, ROUNDS = 0.1, 3


def rows_of(group):
    return {row["operation"]: row for row in accl.stats()["calls"] if row["group"] == group}


def count_calls(me, device):
    place, name = Place(device), f"counted on {device}"
    with accl.Communicator.from_env(name=name) as comm:
        for _ in range(3):
            comm.all_reduce(place.full(10, 1))
        comm.all_gather(place.full(10, 1), place.full(20, 0))
        if me.rank == 0:
            comm.send(place.full(100_000, 1), 1)
        else:
            comm.recv(place.full(100_000, 0), 0)
        comm.synchronize()
        before = rows_of(name)
        comm.barrier()
        time.sleep(0.2 * me.rank)
        start = time.monotonic()
        comm.broadcast(np.ones(1), root=1)
        took = time.monotonic() - start
        failure_of(lambda: comm.all_reduce(np.ones(1 + me.rank)))
    stats = accl.stats()
    assert json.loads(json.dumps(stats)) == stats
    return before, stats, took


@pytest.mark.parametrize("device", DEVICES)
def test_calls_bytes_and_times_are_counted_and_outlast_the_group(device):
    with Ranks(2) as ranks:
        (before, stats, took), (received, other, _) = ranks.run(count_calls, device)
    memory = "cuda" if device == "cuda" else "host"
    counts = {name: (row["memory"], row["calls"], row["bytes"]) for name, row in before.items()}
    assert counts == {
        "all_reduce": (memory, 3, 120),
        "all_gather": (memory, 1, 80),
        "send": (memory, 1, 400_000),
    }
    assert received["receive"]["bytes"] == 400_000
    assert (stats["rank"], other["rank"], stats["open_groups"]) == (0, 1, 0)

    rows = {(row["operation"], row["memory"]): row for row in stats["calls"]}
    assert rows["all_reduce", memory]["calls"] == 3 and rows["all_reduce", "host"]["failures"] == 1
    assert all(sum(row["latency"]) == row["calls"] for row in rows.values())
    broadcast = rows["broadcast", "host"]
    bucket = broadcast["latency"].index(1)
    assert (
        monitor.LATENCY_BOUNDS[bucket - 1] < broadcast["seconds"] <= monitor.LATENCY_BOUNDS[bucket]
    )
    assert took / 2 < broadcast["seconds"] < took * 1.01
    if device == "cpu":
        assert [(peer["rank"], peer["sent_bytes"]) for peer in stats["peers"]] == [(1, 400_000)]
        assert other["peers"][0]["received_bytes"] == 400_000


def waits():
    found = collections.Counter()
    for peer in accl.stats()["peers"]:
        found[peer["rank"]] += peer["collective_wait_seconds"]
    return found


def wait_for_a_slow_rank(me, hosts, algorithm, slow, count, device="cpu"):
    place = Place(device)
    # The peers are named by their ranks in the first group, and not in this one.
    with (
        mock.patch.dict(os.environ, NCCL_HOSTID=hosts[me.rank], ACCL_ALGO=algorithm),
        accl.Communicator.from_env() as world,
        world.split(0, key=-me.rank) as comm,
    ):
        array = place.full(count, 0)
        comm.all_reduce(array)
        comm.synchronize()
        before = waits()
        for _ in range(ROUNDS):
            time.sleep(DELAY if me.rank == slow else 0)
            comm.all_reduce(array)
            comm.synchronize()
        return waits() - before


def assert_singled_out(by_rank, slow):
    for rank, waited in enumerate(by_rank):
        if rank != slow:
            assert waited.most_common(1)[0][0] == slow, (rank, by_rank)
            assert waited[slow] > DELAY * ROUNDS / 2, (rank, by_rank)


@pytest.mark.parametrize(
    ("hosts", "algorithm", "slow", "count"),
    [
        ("aaaaaa", "auto", 3, 10),
        ("aabbcc", "auto", 5, 10),
        ("abcdef", "ring", 2, 1000),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("aaaaaa", "auto", 0, 300_000),
                ("aaabbb", "auto", 4, 300_000),
                ("aabbcc", "halving", 0, 30_000),
                ("abcdef", "direct", 1, 1000),
                ("abcdef", "halving", 5, 1000),
                ("abcdef", "tree", 4, 300_000),
            ]
        ),
    ],
)
def test_every_rank_blames_the_slow_one_even_through_others(
    shared_ranks, hosts, algorithm, slow, count
):
    ranks = shared_ranks(6, NCCL_SOCKET_IFNAME="lo")
    assert_singled_out(ranks.run(wait_for_a_slow_rank, hosts, algorithm, slow, count), slow)


@pytest.mark.gpu
@pytest.mark.parametrize(("hosts", "count"), [("aaa", 10), ("aaa", 3_000_000), ("aab", 100_000)])
def test_a_slow_rank_is_blamed_in_cuda_calls(shared_ranks, hosts, count):
    ranks = shared_ranks(3, NCCL_SOCKET_IFNAME="lo")
    assert_singled_out(ranks.run(wait_for_a_slow_rank, hosts, "auto", 1, count, "cuda"), 1)


def wait_for_a_sender(me):
    with accl.Communicator.from_env() as comm:
        before = {peer["rank"]: peer["transfer_wait_seconds"] for peer in accl.stats()["peers"]}
        if me.rank == 0:
            comm.recv(np.zeros(1))
        elif me.rank == 4:
            time.sleep(3 * DELAY)
            comm.send(np.zeros(1), 0)
        comm.barrier()
    peers = accl.stats()["peers"]
    return {
        p["rank"] for p in peers if p["transfer_wait_seconds"] > before.get(p["rank"], 0) + DELAY
    }


def test_a_wait_for_a_message_is_charged_to_its_sender(shared_ranks):
    assert shared_ranks(6, NCCL_SOCKET_IFNAME="lo").run(wait_for_a_sender)[0] == {4}
