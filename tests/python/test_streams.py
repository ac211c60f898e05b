"""CUDA calls are ordered by a stream, and replay from graphs."""

import signal
import time

import numpy as np
import pytest

import accl
from places import Place, assert_works, failure_of, world
from ranks import Ranks

pytestmark = pytest.mark.gpu

SMALL, LARGE = 100, 3_000_017  # The one-kernel path, and several turns of the ring of slots.


@pytest.fixture(params=["8", "1"], ids=["default queues", "one hardware queue"])
def ranks(request, shared_ranks):
    return shared_ranks(2, CUDA_DEVICE_MAX_CONNECTIONS=request.param)


def filled(count, value):
    return np.full(count, value, "float32")


def call_on_a_side_stream(me):
    comm, place = world(me), Place("cuda")
    cupy = place.cupy
    stream = cupy.cuda.Stream(non_blocking=True)
    for count in (SMALL, LARGE):
        for step in (1, 2):
            for named in (None, stream, stream.ptr):
                with stream:
                    array = cupy.zeros(count * step, "float32")
                    for _ in range(30):  # Still running when the call is made.
                        array += me.rank + 1
                with stream if named is None else cupy.cuda.Stream.null:
                    comm.all_reduce(array[::step], stream=named)
                with stream:
                    array += 1
                    result = array.get()
                wanted = filled(count * step, 30 * (me.rank + 1) + 1)
                wanted[::step] = 91
                np.testing.assert_array_equal(result, wanted)


def test_a_call_is_ordered_by_the_current_or_the_named_stream(ranks):
    ranks.run(call_on_a_side_stream)


def warm_up(me):
    place = Place("cuda")
    assert_works(world(me), place)
    world(me).all_reduce(place.full(LARGE, 1))
    world(me).synchronize()


def post_and_free(me):
    place = Place("cuda")
    cupy = place.cupy
    stream, other = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    out = place.full(LARGE, 0)
    with other:
        array = place.full(LARGE, me.rank + 1)
        other.synchronize()
        address = array.data.ptr
        cupy.cuda.Device().synchronize()
        work = world(me).all_reduce(array, out=out, stream=stream, async_op=True)
        pending = not work.done()
        del array, work
        # The pool would hand this stream the freed block at once.
        reused = cupy.empty(LARGE, "float32").data.ptr == address
    me.state.update(out=out, stream=stream)
    return pending, reused


def check_after_free(me):
    world(me).synchronize()
    Place("cuda").check(me.state.pop("out"), filled(LARGE, 3))


def test_a_call_returns_before_its_peer_calls_and_keeps_a_freed_array(ranks):
    ranks.run(warm_up)
    assert ranks.run(post_and_free, on=[0]) == [(True, False)]
    ranks.run(post_and_free, on=[1])
    ranks.run(check_after_free)


def replay_graphs(me):
    place = Place("cuda")
    stream = place.cupy.cuda.Stream(non_blocking=True)
    with accl.Communicator.from_env(timeout=30) as comm, stream:
        small, large, wide = (place.full(count, 1) for count in (SMALL, LARGE, 2 * SMALL))
        gathered = place.full(2 * SMALL, 0)

        def step():
            comm.all_reduce(small)
            comm.all_reduce(large)
            comm.all_reduce(wide[::2])
            comm.all_gather(small, gathered)

        step()  # Compiles CuPy's copy kernels and fills its pool, which a capture cannot do.
        comm.synchronize()
        stream.begin_capture()
        step()
        graph = stream.end_capture()

        for turn in range(2, 6):
            graph.launch(stream)
            if turn % 2:
                step()
                graph.launch(stream)
            assert_works(comm, place)
        doublings = 1 + 4 + 2 * 2
        place.check(small, filled(SMALL, 2**doublings))
        place.check(large, filled(LARGE, 2**doublings))
        place.check(wide, np.tile(np.float32([2**doublings, 1]), SMALL))
        place.check(gathered, filled(2 * SMALL, 2**doublings))
        comm.synchronize()
        del graph


def test_graph_replays_mix_with_eager_calls(ranks):
    ranks.run(replay_graphs)


def abort_while_the_stream_waits(me):
    place = Place("cuda")
    with accl.Communicator.from_env(timeout=30) as comm:
        assert_works(comm, place)
        world(me).barrier()
        if me.rank == 0:
            work = comm.all_reduce(place.full(LARGE, 1), async_op=True)
            time.sleep(0.1)
            comm.abort("enough")
            assert "enough" in failure_of(work.wait).message
            place.cupy.cuda.Device().synchronize()  # Hangs unless the stream was released.
        world(me).barrier()
    assert_works(world(me), place)


def test_abort_releases_the_stream(ranks):
    ranks.run(abort_while_the_stream_waits, timeout=20)


def warm_up_two_groups(me):
    pair = world(me).split(color=int(me.rank == 2), key=me.rank)
    me.state["groups"] = accl.Communicator.from_env(timeout=2, hold_streams=False), pair
    for group in me.state["groups"]:
        assert_works(group, Place("cuda"))


def fail_in_one_group_and_call_the_other(me):
    whole, pair = me.state["groups"]
    with pytest.raises(accl.Error) as caught:
        whole.all_reduce(Place("cuda").full(LARGE, 1), async_op=True).wait()
    assert_works(pair, Place("cuda"))
    return caught.value.ranks


def test_a_frozen_rank_spares_the_groups_that_it_is_not_in():
    with Ranks(3) as ranks:
        ranks.run(warm_up_two_groups)
        ranks.signal(2, signal.SIGSTOP)
        blamed = ranks.run(fail_in_one_group_and_call_the_other, on=[0, 1])
        assert list(blamed) == [(2,), (2,)]


def pass_a_bad_stream(me):
    return failure_of(lambda: world(me).all_reduce(Place("cuda").full(4, 1), stream="default"))


def test_a_stream_of_the_wrong_type_is_an_error(ranks):
    for failure in ranks.run(pass_a_bad_stream):
        assert "stream must be" in failure.message
