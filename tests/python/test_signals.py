"""Signal handlers run between calls."""

import signal
from unittest import mock

import numpy as np
import pytest
from signals import HandlerError, seen_by_handler, signalled

import accl
from accl import _staging
from places import world


def look_from_a_handler(me, number, async_op, step):
    comm, array = world(me), np.ones(4)[::step]

    def call():
        comm.all_reduce(array, async_op=True).wait() if async_op else comm.all_reduce(array)

    comm.barrier()
    assert seen_by_handler(me.rank, number, call, lambda: set(array)) == [{2}]
    call()
    assert set(array) == {4}


@pytest.mark.parametrize(
    ("number", "async_op", "step"),
    [(signal.SIGTERM, False, 1), (signal.SIGTERM, True, 2), (signal.SIGINT, False, 2)],
)
def test_a_handler_sees_the_result_and_the_group_goes_on(shared_ranks, number, async_op, step):
    shared_ranks(2).run(look_from_a_handler, number, async_op, step)


def raise_while_arrays_are_read(me):
    array = np.ones(4)[::2]
    layout = _staging.layout_of(array, 0)
    if me.rank == 0:
        once = mock.patch.object(_staging, "layout_of", side_effect=[HandlerError, layout])
        with once, pytest.raises(HandlerError):
            world(me).all_reduce(array)
    else:
        world(me).all_reduce(array)
    world(me).all_reduce(array)
    return array.tolist()


def test_a_handlers_exception_is_not_taken_for_a_bad_argument(shared_ranks):
    assert shared_ranks(2).run(raise_while_arrays_are_read) == [[4, 4]] * 2


def insist(me):
    with world(me).split(0) as comm:
        if me.rank == 1:
            with pytest.raises(accl.AbortedError, match="rank 0"):
                comm.recv(np.ones(1), 0)
            return
        handler = mock.Mock()
        with signalled(signal.SIGINT, handler, 0.1, 0.4), pytest.raises(KeyboardInterrupt):
            comm.barrier()
        handler.assert_not_called()


def test_a_second_ctrl_c_ends_a_wait_despite_a_handler(shared_ranks):
    shared_ranks(2).run(insist)


def give_up_joining(me):
    handler = mock.Mock(side_effect=HandlerError)
    with signalled(signal.SIGTERM, handler, 0.1), pytest.raises(HandlerError):
        accl.Communicator(accl.unique_id(), 0, 2)


def test_a_handler_can_end_start_up(shared_ranks):
    shared_ranks(2).run(give_up_joining, timeout=20)
