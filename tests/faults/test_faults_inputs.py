"""Inputs that other libraries get wrong."""

import time

import numpy as np
import pytest

import reference
from matrix import scenario


def sum_views(me, has_strides):
    for rows, columns in ((5, 7), (300, 701)):
        values = np.arange(rows * columns, dtype="float32").reshape(rows, columns) % 50
        # Each is a base's shape, and a view of it that has the shape of `values`.
        views = [
            (values.size + 4, lambda base: base[1 + me.rank : me.rank - 3]),
            ((rows, 2 * columns), lambda base: base[:, ::2]),
            ((columns, rows), lambda base: base.T),
        ]
        shape, view = views[me.rank if has_strides else 0]
        given, wanted = np.full(shape, -1, "float32"), np.full(shape, -1, "float32")
        view(given)[...] = (values + me.rank).reshape(view(given).shape)
        view(wanted)[...] = (3 * values + 3).reshape(view(given).shape)
        base = me.put(given)
        me.world.all_reduce(view(base))
        me.check(base, wanted)


@scenario()
def test_layouts_may_differ_and_gaps_are_untouched(cell):
    cell.begin().run(sum_views, cell.front != "dropin")  # NCCL's API has only addresses.


def use_few_elements(me):
    for count in (0, 1, 2):
        me.check_sum(count=count)
        gathered = me.full(3 * count, -1)
        me.world.all_gather(me.full(count, me.rank), gathered)
        me.check(gathered, np.repeat(np.float32([0, 1, 2]), count))

    def block(source, target):
        return np.full(source * (target % 2), 10 * source + target, "float32")

    received = [me.put(np.zeros_like(block(peer, me.rank))) for peer in range(me.size)]
    me.world.all_to_all([me.put(block(me.rank, peer)) for peer in range(me.size)], received)
    for peer, buffer in enumerate(received):
        me.check(buffer, block(peer, me.rank))


@scenario()
def test_empty_and_tiny_buffers_and_splits(cell):
    cell.begin().run(use_few_elements)


def reduce_every_type(me):
    for seed, dtype in enumerate(me.dtypes):
        random = np.random.default_rng(seed)
        inputs = [reference.exact_values(random, 50, dtype) for _ in range(me.size)]
        for op in ("sum", "max"):
            # Between hosts, a narrow float's sum is rounded at each hop.
            rounds = op == "sum" and "float" in dtype and inputs[0].itemsize < 4
            if rounds:
                inputs = [np.full(50, rank + 1).astype(dtype) for rank in (0, 0, 1)]
            if op == "sum" or "complex" not in dtype:
                buffer = me.put(inputs[me.rank])
                me.world.all_reduce(buffer, op)
                me.check(buffer, reference.reduce(inputs, op), (dtype, op))


def reduce_bits_of_floats(me):
    me.world.all_reduce(me.full(4, 1), "band")


@scenario()
def test_every_type_and_an_op_with_no_meaning(cell):
    cell.begin().run(reduce_every_type)
    cell.expect(cell.attempt(reduce_bits_of_floats), "invalid", "band|99")
    cell.run("check_sum")


def spread_nans(me):
    for dtype in ("float16", "float32", "float64"):
        for op in ("min", "max"):
            for count in (6, 100_000):
                given = np.ones(count, dtype)
                given[me.rank :: 4] = np.nan
                buffer = me.put(given)
                me.world.all_reduce(buffer, op)
                assert (np.isnan(me.get(buffer)) == (np.arange(count) % 4 != 3)).all(), (dtype, op)


@scenario()
def test_a_nan_on_any_rank_wins_min_and_max(cell):
    cell.begin().run(spread_nans)


def add_narrow_floats(me, on_one_host):
    for dtype, large in (("float16", 2048), ("bfloat16", 256)):
        if dtype not in me.dtypes:
            continue
        # Added one by one in their own type, each 1 would be lost.
        given = np.where(np.arange(90_000) % 3 == me.rank, large, 1).astype(dtype)
        buffer = me.put(given)
        me.world.all_reduce(buffer)
        sums = set(np.unique(me.get(buffer).astype("float32")))
        assert sums == {large + 2} if on_one_host else sums <= {large, large + 2}, sums
    buffer = me.full(90_000, 61440, "float16")  # Their sum is past the largest float16.
    me.world.all_reduce(buffer, "avg")
    me.check(buffer, np.full(90_000, 61440, "float16"))


@scenario()
def test_narrow_floats_are_added_in_float32(cell):
    cell.begin().run(add_narrow_floats, len(set(cell.layout)) == 1)


def make_bad_call(me, fault):
    buffer, out = me.full(4, 1), me.full(11, 7)
    try:
        if fault == "root":
            me.world.broadcast(out, 3)
        elif fault == "size":
            me.world.all_gather(buffer, out)
        else:
            me.world.all_reduce(np.frombuffer(bytes(16), "float32"))
    finally:
        me.check(out, np.full(11, 7, "float32"))


@scenario()
def test_a_bad_argument_moves_no_data(cell):
    cell.begin()
    cell.expect(cell.attempt(make_bad_call, "root"), "invalid", "root 3")
    if cell.front != "dropin":  # Which is not told an output's size.
        cell.expect(cell.attempt(make_bad_call, "size"), "invalid", r"\b11\b")
    if cell.front == "communicator":  # The others have no read-only buffers.
        cell.expect(cell.attempt(make_bad_call, "read-only"), "invalid", "read-only")
    cell.run("check_sum")


def free_the_input(me, on_side_stream):
    if me.on_gpu and on_side_stream:
        me.new_stream()
    count = 300_000
    buffer, out = me.full(count, me.rank), me.full(3 * count, -1)
    time.sleep(0.2 * (me.rank == 2))
    with me.started():
        me.world.all_gather(buffer, out)
    del buffer
    junk = [me.full(count, -5) for _ in range(3)]
    me.world.finish()
    me.check(out, np.repeat(np.float32([0, 1, 2]), count))
    me.check(junk[0], np.full(count, -5, "float32"))


@pytest.mark.parametrize("on_side_stream", [False, True])
@scenario()
def test_an_input_may_be_freed_straight_after_an_async_call(cell, on_side_stream):
    cell.begin().run(free_the_input, on_side_stream)
