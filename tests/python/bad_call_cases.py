"""Calls that are invalid, or on which the ranks disagree, for tests on any transport."""

import numpy as np
import pytest

import accl
from places import Exported, Place, assert_works, failure_of, world


def read_only(count):
    array = np.ones(count, "float32")
    array.flags.writeable = False
    return array


def counted(counts, dtype="int64", rows=3):
    """Each rank has 3 rows to send, and room for `rows`."""
    return lambda c, ones: c.all_to_all_counted(
        ones(3), ones(rows), np.array(counts, dtype), np.zeros(3, dtype)
    )


# A pattern for the message, and a call of (communicator, array maker) that is bad on 3 ranks.
BAD_CALLS = [
    (r"\b5\b", lambda c, ones: c.all_reduce(ones(4), out=ones(5))),
    ("int32", lambda c, ones: c.all_reduce(ones(4), out=ones(4, "int32"))),
    ("band", lambda c, ones: c.all_reduce(ones(4), "band")),
    ("complex64", lambda c, ones: c.all_reduce(ones(4, "complex64"), "max")),
    ("op must be one of", lambda c, ones: c.all_reduce(ones(4), "total")),
    ("op must be one of", lambda c, ones: c.all_reduce(ones(4), sum)),
    ("factor", lambda c, ones: c.all_reduce(ones(4), factor=2)),
    ("factor", lambda c, ones: c.all_reduce(ones(4), "premul_sum")),
    (r"0\.5", lambda c, ones: c.all_reduce(ones(4, "int32"), "premul_sum", factor=0.5)),
    ("no argument 'opp'", lambda c, ones: c.all_reduce(ones(4), opp="sum")),
    ("op is given twice", lambda c, ones: c.all_reduce(ones(4), "sum", op="sum")),
    ("out is missing", lambda c, ones: c.all_gather(ones(4))),
    ("at most 0", lambda c, ones: c.barrier(True)),
    ("timeout", lambda c, ones: c.all_reduce(ones(4), timeout=-1)),
    ("overlap", lambda c, ones: c.all_reduce((a := ones(5))[1:], out=a[:4])),
    (r"\b11\b", lambda c, ones: c.all_gather(ones(4), ones(11))),
    ("1 blocks for 3 ranks", lambda c, ones: c.all_gather(ones(4), [ones(12)])),
    (r"\b13\b", lambda c, ones: c.reduce_scatter(ones(13), ones(4))),
    ("root 3", lambda c, ones: c.broadcast(ones(4), 3)),
    ("root -1", lambda c, ones: c.reduce(ones(4), -1)),
    ("root must be", lambda c, ones: c.gather(ones(4), ones(12), "0")),
    ("root must be", lambda c, ones: c.scatter(ones(12), ones(4), 2**32)),
    (r"\b4\b", lambda c, ones: c.all_to_all(ones(4), ones(4))),
    ("add up", lambda c, ones: c.all_to_all(ones(6), ones(6), [1, 2, 2], [2, 2, 2])),
    ("add up", lambda c, ones: c.all_to_all(ones(6), ones(6), [6, 2**62, 2**62], [2, 2, 2])),
    ("0 or more", lambda c, ones: c.all_to_all(ones(6), ones(6), [-1, 5, 2], [2, 2, 2])),
    ("int32 or int64", counted([1, 1, 1], "uint8")),
    ("2 counts for 3 ranks", counted([1, 1])),
    ("out has no elements", counted([0, 0, 0], rows=0)),
    ("negative|one device", counted([1, -1, 1])),
    ("or more rows are to be sent|one device", counted([2**62] * 3)),
    ("overlap", lambda c, ones: c.all_to_all_counted(ones(3), ones(3), a := ones(3, "int32"), a)),
    (r"\b3\b", lambda c, ones: c.send(ones(4), 3)),
    ("peer -1", lambda c, ones: c.recv(ones(4), -1)),
    (
        "overlap|sends itself",
        lambda c, ones: c.all_to_all([a := ones(4), ones(4), ones(4)], [a[:2], ones(4), ones(4)]),
    ),
    ("accl.Send", lambda c, ones: c.batch([(ones(4), 0)])),
    ("color", lambda c, ones: c.split("red")),
    ("array is read-only", lambda c, ones: c.all_reduce(read_only(4))),
    ("out is read-only", lambda c, ones: c.all_reduce(np.ones(4, "float32"), out=read_only(4))),
    ("read-only", lambda c, ones: c.all_reduce(Exported(read_only(4)))),
    ("read-only", lambda c, ones: c.recv(b"abcd", 0)),
    ("entry 0 .* is a scalar", lambda c, ones: c.all_reduce([1.0, 2.0])),
    ("is a scalar", lambda c, ones: c.all_gather(1.0, 2.0)),
    ("is a dict", lambda c, ones: c.broadcast({})),
    ("entry 1 .*band", lambda c, ones: c.all_reduce([ones(4, "int32"), ones(4)], "band")),
    (
        r"entry 1 .*0\.5",
        lambda c, ones: c.all_reduce([ones(4), ones(4, "int32")], "premul_sum", factor=0.5),
    ),
    ("entry 0 .*5", lambda c, ones: c.all_reduce([ones(4)], out=[ones(5)])),
    ("list of 1 arrays", lambda c, ones: c.all_reduce([ones(4)], out=ones(4))),
    ("0 and 2 overlap", lambda c, ones: c.all_reduce([a := ones(4), ones(4), a[3:]])),
    ("0 and 1 overlap", lambda c, ones: c.all_reduce(a := [ones(4), ones(4)], out=a[::-1])),
    ("add up", lambda c, ones: c.all_gather(ones(2), ones(7), splits=[2, 2, 2])),
    ("sends itself 9", lambda c, ones: c.all_gather(ones(9), ones(7), splits=[3, 2, 2])),
    ("out has 9", lambda c, ones: c.reduce_scatter(ones(7), ones(9), splits=[3, 2, 2])),
    (
        "one dtype",
        lambda c, ones: c.reduce_scatter([ones(2), ones(3), ones(2, "int32")], ones(2)),
    ),
    ("async_op", lambda c, ones: c.scan(np.ones(4), async_op=True)),
    ("async_op", lambda c, ones: c.all_reduce(1.0, async_op=True)),
    ("op band", lambda c, ones: c.scan(np.ones(4), "band")),
    ("out must have 4", lambda c, ones: c.exscan(np.ones(4), out=np.ones(5))),
    ("op must be", lambda c, ones: c.all_reduce_object(1, "premul_sum")),
    ("root 3", lambda c, ones: c.gather_object(1, 3)),
    ("2 values for 3", lambda c, ones: c.all_to_all_object([1, 2])),
    ("cannot be pickled", lambda c, ones: c.all_gather_object(lambda: 0)),
    ("cannot be pickled", lambda c, ones: c.send_object(lambda: 0, 0)),
    ("tag must be", lambda c, ones: c.send(ones(4), 0, None)),
    ("accl.Status", lambda c, ones: c.recv(np.ones(4), 0, status={})),
    ("exactly one Recv", lambda c, ones: c.batch([], status=accl.Status())),
    ("peer 3", lambda c, ones: c.iprobe(3)),
    ("Python objects", lambda c, ones: c.recv_array(dtype=object)),
    ("not an accl.Work", lambda c, ones: accl.wait_any([3])),
    ("0 or more", lambda c, ones: accl.wait_all([], -1)),
    ("another dtype", lambda c, ones: c.all_gather(np.zeros(1, "U1"), np.zeros(3, "S4"))),
    ("4 elements", lambda c, ones: c.all_to_all(np.zeros(4, "S3"))),
    ("objects", lambda c, ones: c.all_reduce(np.array([None] * 4)[::2])),
    ("dtype is object", lambda c, ones: c.all_reduce(np.array([None]))),
    ("dtype is datetime64", lambda c, ones: c.all_reduce(np.zeros(4, "datetime64[s]"))),
    ("byte order", lambda c, ones: c.all_reduce(np.ones(4, np.dtype("f4").newbyteorder()))),
]


def make_bad_calls(me, device):
    comm, place = world(me), Place(device)
    made = []

    def ones(count, dtype="float32"):
        made.append(place.full(count, 1, dtype))
        return made[-1]

    for pattern, call in BAD_CALLS:
        with pytest.raises(accl.InvalidArgumentError, match=pattern):
            call(comm, ones)
    assert_works(comm, place)
    assert all((place.get(array) == 1).all() for array in made)


# Words that every rank's error must hold, and a call of (communicator, array maker, odd) where
# `odd` is true on rank 2 alone.
DISAGREEMENTS = {
    "counts by two": (
        ["409598", "409600"],
        lambda c, ones, odd: c.all_reduce(ones(409600 if odd else 409598)),
    ),
    "counts a thousandfold": (
        ["777", "777000"],
        lambda c, ones, odd: c.all_reduce(ones(777000 if odd else 777)),
    ),
    "empty on one rank": (["0", "64"], lambda c, ones, odd: c.all_reduce(ones(0 if odd else 64))),
    "dtypes of one size": (
        ["int32", "float32"],
        lambda c, ones, odd: c.all_reduce(ones(64, "int32" if odd else "float32")),
    ),
    "ops": (["max", "sum"], lambda c, ones, odd: c.all_reduce(ones(64), "max" if odd else "sum")),
    "roots": (["root", "0", "1"], lambda c, ones, odd: c.broadcast(ones(64), int(odd))),
    "broadcast counts": (["64", "66"], lambda c, ones, odd: c.broadcast(ones(64 + 2 * odd))),
    "gather counts": (
        ["64", "66"],
        lambda c, ones, odd: c.gather(ones(64 + 2 * odd), ones(192)),
    ),
    "even gather counts": (
        ["64", "66"],
        lambda c, ones, odd: c.gather(ones(64 + 2 * odd), ones(192), even=True),
    ),
    "uneven on one rank": (
        ["uneven", "4 elements"],
        lambda c, ones, odd: c.all_gather(ones(4), [ones(4 + odd), ones(4), ones(4)]),
    ),
    "collectives": (
        ["broadcast", "all_reduce", r"#\d+"],
        lambda c, ones, odd: c.broadcast(ones(64)) if odd else c.all_reduce(ones(64)),
    ),
    "splits": (
        ["5", "7"],
        lambda c, ones, odd: c.all_to_all([ones(5 + 2 * odd), ones(5), ones(5)], ones(15)),
    ),
}


def disagree(me, device, name):
    place = Place(device)

    def call():
        DISAGREEMENTS[name][1](comm, lambda n, dtype="f4": place.full(n, 1, dtype), me.rank == 2)
        if place.on_gpu:
            comm.synchronize()

    with accl.Communicator.from_env(timeout=30) as comm:
        failure = failure_of(call)
        assert failure_of(comm.barrier).kind is failure.kind
    with accl.Communicator.from_env() as comm:
        assert_works(comm, place)
    return failure


def reject_on_one_rank(me, device, fault):
    place = Place(device)

    def call(**arguments):
        comm.all_reduce(place.full(8, 1), **arguments)
        if place.on_gpu:
            comm.synchronize()

    with accl.Communicator.from_env(timeout=30) as comm:
        if me.rank == 1:
            with pytest.raises(accl.InvalidArgumentError):
                call(op=fault)
        return failure_of(call)  # On rank 1, this must not be paired with the others' first.


def skip_a_call(me, device):
    place = Place(device)

    def call():
        comm.broadcast(place.full(8, 1), timeout=0.5)
        comm.synchronize()

    with accl.Communicator.from_env() as comm, accl.Communicator.from_env() as other:
        assert_works(comm, place)
        failure = None if me.rank == 1 else failure_of(call)
        other.barrier()
    return failure


def mismatch_a_transfer(me, device, count, tag):
    place = Place(device)

    def call():  # The bystander may hear of the failure while it is still joining.
        with accl.Communicator.from_env(timeout=30) as comm:
            if me.rank == 0:
                comm.send(place.full(100, 1), 1)
            elif me.rank == 1:
                comm.recv(place.full(count, 0), 0, tag)
            comm.synchronize()
            comm.barrier()

    return failure_of(call)
