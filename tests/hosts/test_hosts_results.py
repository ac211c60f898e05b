"""Results across hosts, against NumPy. The cases are those that run within one host."""

import os

import numpy as np
import pytest

import message_cases
import reference
import result_cases as cases
from places import Place, world

HOST = Place("cpu")
# Between hosts these round once a hop, and NumPy's sum rounds once in all.
HOST.dtypes = [dtype for dtype in HOST.dtypes if dtype not in reference.FLOAT8]
LAYOUTS = {
    "one each": [0, 1],
    "two of two": [0, 0, 1, 1],
    "round-robin": [0, 1, 0, 1],
    "uneven": [0, 1, 1, 1],
    "three, shuffled": [2, 0, 1, 0, 2],
    "five": [0, 1, 2, 3, 4],
}
PLANNED = [cases.all_reduce, cases.reduce, cases.reduce_scatter, cases.broadcast, cases.all_gather]


def each_layout(*names):
    names = names or list(LAYOUTS)
    return pytest.mark.parametrize("layout", [LAYOUTS[name] for name in names], ids=names)


def run_all_trials(me):
    for number, call in enumerate(cases.CALLS):
        for seed, count in enumerate([0, 1, me.size - 1, *[None] * 5]):
            call(cases.Trial(world(me), HOST, [number, me.size, seed], count))
        call(cases.Trial(world(me), HOST, number, 400_009 // me.size, "float32", "sum"))


@each_layout()
def test_every_call_matches_numpy(ranks_on, plain, layout):
    ranks_on(plain, layout).run(run_all_trials)


def test_objects_probes_and_wildcards(ranks_on, plain):
    ranks = ranks_on(plain, [0, 1, 1])
    ranks.run(message_cases.run_cases, *message_cases.CASES)
    local = [((0, 1, 1), members) for members in ([0], [2, 1], [2, 1])]
    assert ranks.run(message_cases.split_by_host) == local


def reduce_every_type(me):
    for dtype in reference.ALL_TYPES:
        for seed, op in enumerate(reference.ops_for(dtype)):
            if dtype not in HOST.dtypes and me.size > 2 and op not in ("min", "max"):
                continue
            for call in (cases.all_reduce, cases.reduce_scatter, cases.reduce):
                call(cases.Trial(world(me), HOST, seed, None, dtype, op))


@each_layout("one each", "uneven")
def test_every_type_and_op(ranks_on, plain, layout):
    ranks = ranks_on(plain, layout)
    ranks.run(reduce_every_type)
    ranks.run(cases.compare_with_nan, "cpu")


def run_planned_calls(me):
    for seed, call in enumerate(PLANNED):
        for count, dtype, op in [(0, "int32", "sum"), (3, "int64", "max"), (999, "int8", "avg")]:
            call(cases.Trial(world(me), HOST, seed, count, dtype, op))
        call(cases.Trial(world(me), HOST, seed, 150_001, "float32", "premul_sum"))
    return cases.sum_inexact(me, "cpu")


@each_layout("two of two", "three, shuffled")
@pytest.mark.parametrize("algorithm", ["direct", "cpu_reduce", "ring", "halving", "tree", "hybrid"])
def test_every_algorithm(ranks_on, plain, layout, algorithm):
    assert len(set(ranks_on(plain, layout, ACCL_ALGO=algorithm).run(run_planned_calls))) == 1


def test_sub_groups(ranks_on, plain):
    results = ranks_on(plain, LAYOUTS["three, shuffled"]).run(cases.use_sub_groups, "cpu")
    assert results == [None, *(("rest", rank) for rank in range(4))]


def average_extremes(me):
    for count in (3, 40_001):
        for dtype in reference.INTEGERS:
            limits = np.iinfo(dtype)
            ends = np.resize(np.array([limits.max - me.size, limits.min], dtype), count)
            data = [ends + np.array(rank, dtype) for rank in range(me.size)]
            array = data[me.rank].copy()
            world(me).all_reduce(array, "avg")
            HOST.check(array, reference.reduce(data, "avg"), dtype)
        array = np.full(count, 49152, "float16")
        world(me).all_reduce(array, "avg")
        np.testing.assert_allclose(array.astype("float32"), 49152, rtol=2e-3)


@each_layout("uneven", "three, shuffled")
@pytest.mark.parametrize("algorithm", ["auto", "ring", "halving", "tree"])
def test_averages_do_not_overflow(ranks_on, plain, layout, algorithm):
    ranks_on(plain, layout, ACCL_ALGO=algorithm).run(average_extremes)


def sum_windows(me, layout):
    for dtype in ("float32", "float16", "float8_e5m2"):
        data = np.random.default_rng(0).standard_normal((me.size, 300_000), "f4").astype(dtype)
        hosts = dict.fromkeys(layout)  # In the order of their first ranks.
        parts = [reference.reduce(list(data[np.equal(layout, host)]), "sum") for host in hosts]
        wanted = reference.reduce(parts, "sum")
        for start, count in [(0, 300_000), (1, 1), (7, 100), (12_345, 9_000), (99_999, 200_001)]:
            window = slice(start, start + count)
            array = data[me.rank, window].copy()
            world(me).all_reduce(array)
            HOST.check(array, wanted[window], ("all_reduce", dtype, window))
            array = data[me.rank, window].copy()
            world(me).reduce(array, me.size - 1)
            if me.rank == me.size - 1:
                HOST.check(array, wanted[window], ("reduce", dtype, window))
            share = count // me.size
            out = np.empty(share, dtype)
            world(me).reduce_scatter(data[me.rank, start : start + share * me.size], out)
            HOST.check(out, wanted[start + me.rank * share :][:share], ("scatter", dtype, window))


@each_layout("uneven", "three, shuffled", "five")
def test_deterministic_sums_go_by_rank_then_by_host(ranks_on, plain, layout):
    ranks_on(plain, layout, ACCL_DETERMINISTIC="1", ACCL_ALGO="ring").run(sum_windows, layout)


def run_large_calls(me):
    for seed, call in enumerate(cases.CALLS):
        call(cases.Trial(world(me), HOST, seed, 5_000_011, "int32", "sum"))


@pytest.mark.slow
@each_layout("uneven")
def test_calls_larger_than_staging(ranks_on, plain, layout):
    ranks_on(plain, layout).run(run_large_calls)


def send_past_4_gib(me):
    count = (1 << 32) + 4099
    marks = [0, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, count - 1]
    array = np.zeros(count, "uint8")  # The sender never touches most of it, so that is free.
    if me.rank == 0:
        array[marks] = range(1, 7)
        world(me).send(array, 1)
    else:
        world(me).recv(array, 0)
        assert array[marks].tolist() == list(range(1, 7))
        assert np.count_nonzero(array) == 6


@pytest.mark.slow
def test_a_message_of_more_than_4_gib(ranks_on, plain):
    if os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 6 << 30:
        pytest.skip("needs 6 GiB of free memory")
    ranks_on(plain, [0, 1]).run(send_past_4_gib)
