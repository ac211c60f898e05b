"""Ranks that have handled one group's failure go on in their others."""

import signal
import time

import numpy as np
import pytest

import accl
from places import Place, assert_works, failure_of, world
from ranks import Ranks


def get_over_a_mismatch(me):
    spare, doomed = world(me).split(0), world(me).split(0)
    failure = failure_of(lambda: doomed.all_reduce(np.zeros(9 if me.rank == 2 else 8)))
    assert failure.kind is accl.MismatchError
    for _ in range(22):
        time.sleep(0.5)
        assert_works(spare, Place("cpu"))
    time.sleep(0.5)


def blamed(me):
    with pytest.raises(accl.PeerLostError) as lost:
        world(me).barrier()
    return lost.value.ranks


@pytest.mark.slow
def test_an_error_that_was_got_over_is_not_blamed_for_a_later_death():
    with Ranks(3) as ranks:
        ranks.run(get_over_a_mismatch)
        ranks.signal(1, signal.SIGKILL)
        assert ranks.run(blamed, on=[0, 2]) == [(1,), (1,)]
