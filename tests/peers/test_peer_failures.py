"""Kernels that wait for each other: disagreements, aborts, deaths, and graphs."""

import os
import re
import signal
import time

import numpy as np
import pytest

import accl
import layouts
from bad_call_cases import DISAGREEMENTS
from places import Place, assert_works, failure_of, world

pytestmark = pytest.mark.gpu

WAITING = ["one hardware queue", "threads on a mesh", "threads on bridged pairs", "processes"]


def disagree(comm, place, name):
    def call():
        DISAGREEMENTS[name][1](comm, lambda n, dtype="f4": place.full(n, 1, dtype), comm.rank == 2)
        comm.synchronize()

    assert_works(comm, place)
    failure = failure_of(call)
    place.cupy.cuda.get_current_stream().synchronize()  # Hangs unless the kernel has given up.
    return failure


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_ranks_that_disagree_get_an_error_and_their_streams_back(in_layout, name):
    run = in_layout("one hardware queue", CUDA_DEVICE_MAX_CONNECTIONS="32")
    for failure in run(disagree, name)[0]:
        assert failure.kind is accl.MismatchError, failure
        for word in DISAGREEMENTS[name][0]:
            assert re.search(rf"(?<!\w){word}(?!\w)", failure.message), failure


def reject_on_one_rank(comm, place):
    def call(op="sum"):
        comm.all_reduce(array, op)
        comm.synchronize()

    assert_works(comm, place)
    array = place.full(8, 1)
    if comm.rank == 1:
        with pytest.raises(accl.InvalidArgumentError):
            call("band")
    return failure_of(call), place.get(array).tolist()


def test_the_call_after_a_rejected_one_is_not_paired_with_it(in_layout):
    for failure, values in in_layout("2 threads")(reject_on_one_rank)[0]:
        assert failure.kind is accl.MismatchError, failure
        assert "band" in failure.message
        assert values == [1] * 8


def abort_while_kernels_wait(comm, place):
    assert_works(comm, place)
    array = place.full(1 << 20, 1)
    if comm.rank == 1:
        time.sleep(1.3)  # Longer than sibling threads hold back for each other.
        return comm.abort("enough")

    def call():
        for _ in range(3):
            comm.all_reduce(array)
        comm.synchronize()

    assert "enough" in failure_of(call).message
    return place.cupy.cuda.get_current_stream().synchronize()


@pytest.mark.parametrize("name", [*WAITING, "time-sliced processes"])
def test_an_abort_ends_the_kernels_and_a_new_group_works(in_layout, name):
    in_layout(name)(abort_while_kernels_wait)
    in_layout(name)(assert_works)


def replay_graphs(comm, place, turns):
    stream = place.cupy.cuda.get_current_stream()
    small, large = place.full(100, 1), place.full(1_000_003, 1)
    blocks = [place.full(100, 0) for _ in range(comm.size)]

    def step():
        comm.all_reduce(small, "max")
        comm.all_reduce(large)
        comm.all_gather(small, blocks)

    comm.barrier()
    stream.begin_capture()  # With no call before it, so the set-up happens inside the capture.
    step()
    graph = stream.end_capture()
    comm.barrier()
    for _ in range(turns):
        graph.launch(stream)
        stream.synchronize()
        step()
        assert_works(comm, place)
    place.check(large, np.full(1_000_003, comm.size ** (2 * turns), "float32"))
    place.check(blocks[-1], np.ones(100, "float32"))
    comm.synchronize()


@pytest.mark.parametrize("name", ["2 threads", *WAITING[1:], "time-sliced processes"])
def test_graph_replays_mix_with_eager_calls(in_layout, name):
    in_layout(name)(replay_graphs, 3)


def test_the_graphs_of_siblings_never_block_each_other(in_layout):
    """Each new graph may get other hardware queues."""
    for _ in range(12):
        in_layout("threads on bridged pairs")(replay_graphs, 1)


def outrun_the_log(comm, place):
    array = place.full(64, comm.rank)
    for _ in range(3000):
        comm.all_reduce(array, "max")
    comm.synchronize()
    place.check(array, np.full(64, comm.size - 1, "float32"))


def test_more_calls_than_the_log_holds(in_layout):
    in_layout("2 threads")(outrun_the_log)


def warm_up(me):
    assert_works(world(me), Place("cuda"))


def wait_for_the_dead(me):
    place = Place("cuda")
    work = world(me).all_reduce(place.full(1 << 20, 1), async_op=True)
    failure = failure_of(work.wait)
    world(me).abort()  # Until then, the failed call blocks its stream.
    place.cupy.cuda.Device().synchronize()
    return failure


def sum_and_vanish(me):
    place = Place("cuda")
    array = place.full(8, 1)
    if me.rank == 0:
        time.sleep(0.3)  # So that the other's progress thread is napping when its kernel ends.
    world(me).all_reduce(array)
    place.check(array, np.full(8, 2, "float32"))
    if me.rank == 1:
        os._exit(0)
    time.sleep(0.5)
    world(me).synchronize()


def test_a_rank_that_exits_after_its_stream_fails_no_one(tmp_path):
    with layouts.start(layouts.LAYOUTS["processes"], tmp_path) as ranks:
        ranks.run(warm_up)
        stayed, left = ranks.attempt(sum_and_vanish)
        assert stayed.ok, stayed
        assert left.exit_code == 0, left


def test_a_killed_rank_is_named_and_its_memory_stays_mapped(tmp_path):
    with layouts.start(layouts.LAYOUTS["processes"], tmp_path) as ranks:
        ranks.run(warm_up)
        ranks.signal(1, signal.SIGKILL)
        (failure,) = ranks.run(wait_for_the_dead, on=[0])
        assert failure.kind is accl.PeerLostError, failure
        assert "rank 1" in failure.message
