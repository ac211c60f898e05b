"""What ranks run in tests of forming groups and of losing a peer."""

import numpy as np

import accl
from places import Place, assert_works, world


def join(me, device="cpu"):
    assert_works(world(me), Place(device))


def reduce_for_ever(me, device="cpu"):
    array = Place(device).full(1 << 20, 0)
    while True:
        world(me).all_reduce(array, async_op=True).wait()


def meet(me):
    world(me).barrier()


def make_id(me):
    return accl.unique_id()


def assert_lost(outcomes, rank, killed_at):
    for outcome in outcomes:
        assert outcome.error_type == "PeerLostError", outcome
        assert f"rank {rank}" in outcome.error
        assert outcome.ended_at - killed_at < 2


def join_by_id(me, id):
    accl.Communicator(id, me.rank, me.size)


def owe_data(me, device):
    place = Place(device)
    me.state["other"] = world(me).split(0)
    array = place.full(3 << 20, me.rank + 1)
    work = world(me).all_reduce(array, async_op=True)
    if me.rank == 1:
        work.wait()
        place.check(array, np.full(3 << 20, 3, "float32"))
