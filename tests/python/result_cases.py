"""Calls whose results each rank checks against NumPy's, for tests on any transport or memory."""

import ml_dtypes  # noqa: F401 (gives NumPy the narrow floats)
import numpy as np
import pytest

import accl
import reference
from places import Place, assert_works, world


class Trial:
    def __init__(self, comm, place, seed, count=None, dtype=None, op=None):
        self.comm, self.place, self.rank, self.size = comm, place, comm.rank, comm.size
        self.random = random = np.random.default_rng(seed)
        self.count = int(2 ** random.uniform(0, 15)) if count is None else count
        self.dtype = dtype or str(random.choice(place.dtypes))
        self.op = op or str(random.choice(reference.ops_for(self.dtype)))
        self.root = int(random.integers(self.size))
        self.in_place, self.as_lists, self.is_async = random.integers(0, 2, 3).astype(bool)
        self.factors = random.integers(1, 4, self.size).tolist()
        self.reduction = {"op": self.op}
        if self.op == "premul_sum":
            self.reduction["factor"] = self.factors[self.rank]

    def values(self, count=None):
        return reference.exact_values(
            self.random, self.count if count is None else count, self.dtype
        )

    def each_rank(self, count=None):
        return [self.values(count) for _ in range(self.size)]

    def blank(self, blocks=1):
        return self.place.put(np.zeros(blocks * self.count, self.dtype))

    def block(self, array, rank):
        return array[rank * self.count : (rank + 1) * self.count]

    def blocks(self, array):
        return [self.block(array, rank) for rank in range(self.size)] if self.as_lists else array

    def call(self, name, *args, **kwargs):
        work = getattr(self.comm, name)(*args, **kwargs, async_op=self.is_async)
        if self.is_async:
            assert work.wait()
            assert work.done()

    def check(self, array, wanted):
        self.place.check(array, wanted, vars(self))


def all_reduce(t):
    data = t.each_rank()
    array = t.place.put(data[t.rank])
    out = array if t.in_place else t.blank()
    t.call("all_reduce", array, out=None if t.in_place else out, **t.reduction)
    t.check(out, reference.reduce(data, t.op, t.factors))
    if not t.in_place:
        t.check(array, data[t.rank])


def reduce(t):
    data = t.each_rank()
    array = t.place.put(data[t.rank])
    out = array if t.in_place else t.blank()
    t.call("reduce", array, t.root, out=out, **t.reduction)
    if t.rank == t.root:
        t.check(out, reference.reduce(data, t.op, t.factors))
    else:
        t.check(array, data[t.rank])


def reduce_scatter(t):
    data = t.each_rank(t.count * t.size)
    array = t.place.put(data[t.rank])
    out = t.block(array, t.rank) if t.in_place else t.blank()
    t.call("reduce_scatter", t.blocks(array), out, **t.reduction)
    t.check(out, reference.reduce([t.block(whole, t.rank) for whole in data], t.op, t.factors))


def broadcast(t):
    data = t.each_rank()
    array = t.place.put(data[t.rank])
    t.call("broadcast", array, t.root)
    t.check(array, data[t.root])


def all_gather(t):
    data = t.each_rank()
    out = t.place.put(np.tile(data[t.rank], t.size))
    array = t.block(out, t.rank) if t.in_place else t.place.put(data[t.rank])
    t.call("all_gather", array, t.blocks(out))
    t.check(out, np.concatenate(data))


def gather(t):
    data = t.each_rank()
    out = t.place.put(np.tile(data[t.rank], t.size))
    array = t.block(out, t.rank) if t.in_place else t.place.put(data[t.rank])
    even = t.count % 2 == 1
    t.call("gather", array, t.blocks(out) if t.rank == t.root else None, t.root, even=even)
    t.check(out, np.concatenate(data if t.rank == t.root else [data[t.rank]] * t.size))


def scatter(t):
    data = t.values(t.count * t.size)
    array = t.place.put(data)
    out = t.block(array, t.rank) if t.in_place and t.rank == t.root else t.blank()
    even = t.count % 2 == 1
    t.call("scatter", t.blocks(array) if t.rank == t.root else None, out, t.root, even=even)
    t.check(out, t.block(data, t.rank))


def all_to_all(t):
    data = t.each_rank(t.count * t.size)
    array = t.place.put(data[t.rank])
    out = array if t.in_place else t.blank(t.size)
    t.call("all_to_all", t.blocks(array), None if t.in_place else t.blocks(out))
    t.check(out, np.concatenate([t.block(whole, t.rank) for whole in data]))


def uneven_all_to_all(t):
    shape = (t.size, t.size)
    rows = t.random.integers(0, t.count // 2 + 2, shape) * t.random.integers(0, 2, shape)
    blocks = [[t.values(2 * n).reshape(n, 2) for n in sent] for sent in rows]
    wanted = np.concatenate([sent[t.rank] for sent in blocks])
    array, out = t.place.put(np.concatenate(blocks[t.rank])), t.place.put(np.zeros_like(wanted))
    t.call("all_to_all", array, out, rows[t.rank], rows[:, t.rank])
    t.check(out, wanted)


class Uneven:
    """Rows of two elements, cut as np.array_split would, or at random with some blocks empty."""

    def __init__(self, t):
        self.t = t
        self.rows = [len(part) for part in np.array_split(range(t.count // 2), t.size)]
        if t.random.integers(2):
            self.rows = t.random.integers(0, 2 * self.rows[0] + 2, t.size)
            self.rows = (self.rows * t.random.integers(0, 2, t.size)).tolist()
        self.total = sum(self.rows)

    def values(self):
        return self.t.values(2 * self.total).reshape(-1, 2)

    def block(self, array, rank):
        return array[sum(self.rows[:rank]) : sum(self.rows[: rank + 1])]

    def blank(self, rows):
        return self.t.place.put(np.zeros((rows, 2), self.t.dtype))

    def blocks(self, array):
        """The argument, and the keywords that go with it."""
        if self.t.as_lists:
            return [self.block(array, rank) for rank in range(self.t.size)], {}
        return array, {"splits": self.rows}


def uneven_gathers(t):
    u = Uneven(t)
    data = u.values()
    for name, root in (("all_gather", ()), ("gather", (t.root,))):
        before = np.zeros_like(data)
        u.block(before, t.rank)[...] = u.block(data, t.rank) if t.in_place else 0
        out = t.place.put(before)
        array = u.block(out, t.rank) if t.in_place else t.place.put(u.block(data, t.rank))
        receives = not root or t.rank == t.root
        blocks, splits = u.blocks(out) if receives else (None, {})
        t.call(name, array, blocks, *root, **splits)
        t.check(out, data if receives else before)


def uneven_scatter(t):
    u = Uneven(t)
    array = t.place.put(data := u.values())
    out = u.block(array, t.rank) if t.in_place and t.rank == t.root else u.blank(u.rows[t.rank])
    blocks, splits = u.blocks(array) if t.rank == t.root else (None, {})
    t.call("scatter", blocks, out, t.root, **splits)
    t.check(out, u.block(data, t.rank))


def uneven_reduce_scatter(t):
    u = Uneven(t)
    data = [u.values() for _ in range(t.size)]
    array = t.place.put(data[t.rank])
    out = u.block(array, t.rank) if t.in_place else u.blank(u.rows[t.rank])
    blocks, splits = u.blocks(array)
    t.call("reduce_scatter", blocks, out, **t.reduction, **splits)
    wanted = reference.reduce([u.block(whole, t.rank).ravel() for whole in data], t.op, t.factors)
    t.check(out, wanted.reshape(-1, 2))


def counted_all_to_all(t):
    """Rows of two elements, in buffers that have some to spare."""
    counts = t.random.integers(0, t.count // t.size + 2, (t.size, t.size))
    counts = counts.astype("int32" if t.as_lists else "int64")
    data = [t.values(2 * (sum(row) + 1)).reshape(-1, 2) for row in counts]
    arrived = [
        np.split(rows, np.cumsum(row))[t.rank] for rows, row in zip(data, counts, strict=True)
    ]
    wanted = np.concatenate([*arrived, np.ones((2, 2), t.dtype)])
    out, out_counts = t.place.put(np.ones_like(wanted)), t.place.put(np.zeros_like(counts[0]))
    array, own_counts = t.place.put(data[t.rank]), t.place.put(counts[t.rank])
    t.call("all_to_all_counted", array, out, own_counts, out_counts)
    t.check(out, wanted)
    t.check(out_counts, counts[:, t.rank])


def lists(t):
    """Short arrays of two types, which share calls, around one that may be too long to."""
    other = "int64" if t.op.startswith("b") else "float64"
    shapes = [(3, t.dtype), (0, other), (t.count, t.dtype), (5, other), (7, t.dtype), (1, other)]
    data = [
        [reference.exact_values(t.random, count, dtype) for _ in range(t.size)]
        for count, dtype in shapes
    ]
    for name, root in (("all_reduce", ()), ("reduce", (t.root,)), ("broadcast", (t.root,))):
        arrays = [t.place.put(each[t.rank]) for each in data]
        if name == "broadcast":
            t.call(name, arrays, t.root)
            outs, wanted = arrays, [each[t.root] for each in data]
        else:
            outs = arrays if t.in_place else [t.place.put(each[t.rank]) for each in data]
            t.call(name, arrays, *root, out=None if t.in_place else outs, **t.reduction)
            wanted = [reference.reduce(each, t.op, t.factors) for each in data]
            if root and t.rank != t.root:
                wanted = [each[t.rank] for each in data]
        for out, values in zip(outs, wanted, strict=True):
            t.check(out, values)


def scans(t):
    if t.place.on_gpu:
        with pytest.raises(accl.InvalidArgumentError, match="host arrays only"):
            t.comm.scan(t.place.put(t.values(3)))
        return
    op, data = "sum" if t.op == "premul_sum" else t.op, t.each_rank()
    for scan, ranks in ((t.comm.scan, t.rank + 1), (t.comm.exscan, t.rank)):
        array = data[t.rank].copy()
        out = array if t.in_place else data[-1].copy()
        wanted = reference.reduce(data[:ranks], op) if ranks else out.copy()
        scan(array, op, None if t.in_place else out)
        t.check(out, wanted)


def shift(t):
    """A ring of sends, all posted before their receives. With root 0, ranks send to themselves."""
    data = t.each_rank()
    target, source, out = (t.rank + t.root) % t.size, (t.rank - t.root) % t.size, t.blank()
    t.call("batch", [accl.Send(t.place.put(data[t.rank]), target, 7), accl.Recv(out, source, 7)])
    t.check(out, data[source])


CALLS = [
    *(all_reduce, reduce, reduce_scatter, broadcast, all_gather, gather, scatter),
    *(all_to_all, uneven_all_to_all, shift),
    *(uneven_gathers, uneven_scatter, uneven_reduce_scatter, counted_all_to_all, lists, scans),
]


def use_sub_groups(me, device):
    comm, place = world(me), Place(device)
    with comm.split(me.rank % 2, key=-me.rank) as half:
        members = [rank for rank in reversed(range(me.size)) if rank % 2 == me.rank % 2]
        assert (half.rank, half.size) == (members.index(me.rank), len(members))
        for seed, call in enumerate(CALLS):
            call(Trial(half, place, [seed, me.rank % 2]))
        assert_works(comm, place)
    rest = comm.split(None if me.rank == 0 else 0, name="rest")
    if rest is None:
        return None
    with rest:
        assert_works(rest, place)
        return rest.name, rest.rank


def compare_with_nan(me, device):
    place = Place(device)
    for dtype in ("float16", "float32", "float64"):
        for op, other in (("min", 0), ("max", me.size - 1)):
            data = np.full(me.size + 1, me.rank, dtype)
            data[me.rank] = np.nan
            array = place.put(data)
            world(me).all_reduce(array, op)
            place.check(array, np.array([np.nan] * me.size + [other], dtype))


def sum_inexact(me, device):
    place = Place(device)
    array = place.put(np.random.default_rng(me.rank).standard_normal(100_003, np.float32))
    world(me).all_reduce(array)
    return place.get(array).tobytes()
