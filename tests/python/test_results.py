"""Every call against NumPy. All ranks draw all ranks' data from one seed, and check their own."""

import ml_dtypes  # noqa: F401 (gives NumPy the narrow floats)
import numpy as np
import pytest

import reference
from places import DEVICES, Place, world
from result_cases import (
    CALLS,
    Trial,
    all_reduce,
    all_to_all,
    compare_with_nan,
    lists,
    reduce_scatter,
    scans,
    scatter,
    sum_inexact,
    uneven_all_to_all,
    use_sub_groups,
)

GROUPS = [
    *(("cpu", size) for size in (1, 2, 3, 4, 5, 8)),
    *(pytest.param("cuda", size, marks=pytest.mark.gpu) for size in (1, 3)),
]


def run_trials(me, device, call):
    comm, place = world(me), Place(device)
    counts = [0, 1, max(me.size - 1, 2), *[None] * (4 if place.on_gpu else 12)]
    for index, count in enumerate(counts):
        call(Trial(comm, place, [CALLS.index(call), me.size, index], count))
    # Several MiB in all, and no multiple of anything.
    scattered = call in (reduce_scatter, all_to_all, uneven_all_to_all, scatter, lists, scans)
    count = (1_300_021 if me.size < 4 else 600_011) // (me.size if scattered else 1)
    call(Trial(comm, place, me.size, count, "float32", "sum"))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("device", "size"), GROUPS)
def test_call_matches_numpy(shared_ranks, device, size, call):
    shared_ranks(size).run(run_trials, device, call)


def reduce_every_type(me, device):
    place = Place(device)
    for dtype in place.dtypes:
        for seed, op in enumerate(reference.ops_for(dtype)):
            all_reduce(Trial(world(me), place, seed, None, dtype, op))


@pytest.mark.parametrize("device", DEVICES)
def test_every_type_and_op(shared_ranks, device):
    shared_ranks(3).run(reduce_every_type, device)


@pytest.mark.parametrize(("device", "size"), [("cpu", 5), GROUPS[-1]])
def test_sub_groups(shared_ranks, device, size):
    results = shared_ranks(size).run(use_sub_groups, device)
    assert results == [None, *(("rest", rank) for rank in range(size - 1))]


def sum_narrow_floats(me, device):
    place = Place(device)
    for dtype, large in [("float16", 2048), ("bfloat16", 256)][: 1 if place.on_gpu else 2]:
        for count in (5, 300_000):
            # Each 1 would be rounded away if it were added to the total in its own type.
            array = place.full(count, large if me.rank == 0 else 1, dtype)
            world(me).all_reduce(array)
            place.check(array, np.full(count, large + me.size - 1, dtype))


@pytest.mark.parametrize(("device", "size"), [("cpu", 5), GROUPS[-1]])
def test_narrow_floats_are_rounded_once(shared_ranks, device, size):
    shared_ranks(size).run(sum_narrow_floats, device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_on_any_rank_wins_min_and_max(shared_ranks, device):
    shared_ranks(3).run(compare_with_nan, device)


@pytest.mark.parametrize("device", DEVICES)
def test_every_rank_gets_the_same_bits(shared_ranks, device):
    assert len(set(shared_ranks(3).run(sum_inexact, device))) == 1
