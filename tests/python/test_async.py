"""Async calls, sends and receives, and threads."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accl
from places import DEVICES, Place, assert_works, failure_of, world

HOST = Place("cpu")


def post_many(me, device):
    place = Place(device)
    counts = [int(count) for count in 2 ** np.random.default_rng(0).uniform(0, 18, 40)]
    arrays = [place.full(count, me.rank + index) for index, count in enumerate(counts)]
    works = [world(me).all_reduce(array, async_op=True) for array in arrays]
    for index in reversed(range(len(counts))):
        works[index].wait()
        place.check(arrays[index], np.full(counts[index], 2 * index + 1, "float32"))


@pytest.mark.parametrize("device", DEVICES)
def test_many_calls_may_be_pending(shared_ranks, device):
    shared_ranks(2).run(post_many, device)


def post_and_drop(me):
    array = np.full(1 << 20, 7.0)
    me.state["array"] = weakref.ref(array)
    work = world(me).all_reduce(array, async_op=True)
    assert not work.wait(timeout=0.05)
    assert not work.done()
    del array, work
    gc.collect()
    return me.state["array"]() is not None


def answer_late(me):
    array = np.full(1 << 20, 1.0)
    world(me).all_reduce(array)
    return set(array.tolist())


def is_kept_after_synchronize(me):
    world(me).synchronize()
    return me.state["array"]() is not None


def meet(me):
    world(me).barrier()


def test_a_dropped_work_keeps_its_arrays_for_just_as_long_as_needed(shared_ranks):
    ranks = shared_ranks(2)
    ranks.run(meet)
    assert ranks.run(post_and_drop, on=[0]) == [True]
    assert ranks.run(answer_late, on=[1]) == [{8.0}]
    assert ranks.run(is_kept_after_synchronize, on=[0]) == [False]


def time_a_barrier(me):
    time.sleep(0.2 * me.rank)
    entered = time.monotonic()
    world(me).barrier()
    return entered, time.monotonic()


def test_no_rank_leaves_a_barrier_before_the_last_has_entered(shared_ranks):
    entered, left = zip(*shared_ranks(2).run(time_a_barrier), strict=True)
    assert min(left) >= max(entered)


def use_groups_in_opposite_orders(me):
    groups = [world(me).split(0) for _ in range(4)]
    arrays = [np.full(3 << 20, index, "float32") for index in range(4)]
    order = range(4) if me.rank == 0 else reversed(range(4))
    for work in [groups[index].all_reduce(arrays[index], async_op=True) for index in order]:
        work.wait()
    for group in groups:
        group.close()
    return [(array.min(), array.max()) for array in arrays]


def test_ranks_may_run_their_groups_in_different_orders(shared_ranks):
    wanted = [(2 * index, 2 * index) for index in range(4)]
    assert shared_ranks(2).run(use_groups_in_opposite_orders) == [wanted] * 2


def exchange_in_a_batch(me, device):
    place, peer = Place(device), 1 - me.rank
    counts = [3 << 20, 5, 0, 70_001]
    outs = [place.full(count, -1) for count in counts]
    sends = [accl.Send(place.full(n, 10 * me.rank + i), peer) for i, n in enumerate(counts)]
    world(me).batch([*sends, *(accl.Recv(out, peer) for out in outs)])
    for index, count in enumerate(counts):
        place.check(outs[index], np.full(count, 10 * peer + index, "float32"))


@pytest.mark.parametrize("device", DEVICES)
def test_both_sides_of_a_batch_may_send_first(shared_ranks, device):
    shared_ranks(2).run(exchange_in_a_batch, device)


def match_tags(me, count):
    comm = world(me)
    if me.rank == 0:
        tags = [1, 2, 1, 2]
        for index, tag in enumerate(tags):
            comm.send(np.full(count, index), 1, tag, async_op=True)
        comm.synchronize()
        return None
    received = []
    for tag in (2, 2, 1, 1):
        out = np.empty((count, 2), int)[:, 0]
        assert comm.recv(out, 0, tag) == 0
        received += set(out.tolist())
    return received


@pytest.mark.parametrize("count", [3, 300_000])
def test_messages_match_in_posting_order_for_each_tag(shared_ranks, count):
    assert shared_ranks(2).run(match_tags, count) == [None, [1, 3, 0, 2]]


def receive_from_anyone(me):
    comm = world(me)
    if me.rank != 0:
        return comm.send(np.array([me.rank * 10]), 0)
    first, second = np.zeros(1, int), np.zeros(1, int)
    work = comm.recv(first, async_op=True)
    source = comm.recv(second)
    work.wait()
    return {work.source: first[0], source: second[0]}


def test_a_receive_from_any_rank_tells_which(shared_ranks):
    assert shared_ranks(3).run(receive_from_anyone)[0] == {1: 10, 2: 20}


def be_ranks_as_threads(me):
    id = accl.unique_id()

    def rank(number):
        with accl.Communicator(id, number, 4, timeout=30) as comm:
            for _ in range(50):
                assert_works(comm, HOST)
            return repr(comm)

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(rank, range(4)))


def test_threads_can_be_ranks_as_waits_release_the_gil(shared_ranks):
    (names,) = shared_ranks(2).run(be_ranks_as_threads, on=[0])
    assert names == [f"<accl.Communicator 'world': rank {rank} of 4>" for rank in range(4)]


def end_a_wait_from_a_thread(me, method):
    with accl.Communicator.from_env(timeout=30) as comm:
        timer = threading.Timer(0.1, getattr(comm, method))
        if me.rank == 0:
            timer.start()
        failure = failure_of(lambda: comm.recv(np.zeros(1), 1 - me.rank))
        if me.rank == 0:
            timer.join()
    return failure


@pytest.mark.parametrize("method", ["abort", "close"])
def test_another_thread_can_end_a_wait_on_all_ranks(shared_ranks, method):
    for failure in shared_ranks(2).run(end_a_wait_from_a_thread, method):
        assert failure.kind is accl.AbortedError, failure
        assert "rank 0" in failure.message


def use_after_close(me):
    comm = accl.Communicator.from_env()
    work = comm.recv(np.zeros(1), 1 - me.rank, async_op=True)
    assert_works(comm, HOST)
    comm.close()
    comm.close()
    assert comm.closed
    assert work.done()
    failure_of(work.wait)
    return failure_of(comm.barrier)


def test_close_cancels_receives_and_refuses_later_calls(shared_ranks):
    for failure in shared_ranks(2).run(use_after_close):
        assert failure.kind is accl.InvalidArgumentError
        assert "closed" in failure.message
