"""Objects, probes and wildcards on three ranks, for tests on any transport."""

import math
import operator
import time

import ml_dtypes
import numpy as np
import pytest

import accl
from places import world

LONG = 100_003  # Elements: too many to go eagerly.


def move_objects(comm):
    rank, ranks = comm.rank, range(comm.size)
    for length in (0, 1, LONG):

        def value(*place, length=length):
            return {"place": place, "text": "é" * length * place[0] ** 2}

        for root in ranks:
            assert comm.broadcast_object(value(rank), root) == value(root)
            gathered = [value(r) for r in ranks] if rank == root else None
            assert comm.gather_object(value(rank), root) == gathered
            values = (value(r, root) for r in ranks) if rank == root else None
            assert comm.scatter_object(values, root) == value(rank, root)
        assert comm.all_gather_object(value(rank)) == [value(r) for r in ranks]
        sent = [value(rank, r) for r in ranks]
        assert comm.all_to_all_object(sent) == [value(r, rank) for r in ranks]
        after, before = (rank + 1) % comm.size, (rank - 1) % comm.size
        assert comm.sendrecv_object(value(rank), after, source=before) == value(before)
    assert comm.all_gather_object(None) == [None] * comm.size
    parts = np.array_split(np.arange(20).reshape(10, 2), comm.size)
    np.testing.assert_array_equal(comm.scatter_object(parts), parts[rank])


def reduce_objects_and_scalars(comm):
    rank = comm.rank
    assert comm.all_reduce(rank + 0.5) == 4.5
    assert comm.all_reduce(0 if rank == 0 else 0.25) == 0.5
    assert comm.all_reduce(2**70 + rank, "max") == 2**70 + 2
    assert comm.all_reduce(rank, "avg") == 1.0
    assert comm.all_reduce(rank > 0) == 2
    assert comm.all_reduce(1 << rank, "bor") == 7
    assert type(comm.all_reduce(np.float32(rank))) is np.float32
    for odd in range(3):
        assert math.isnan(comm.all_reduce(math.nan if rank == odd else 1.0, "min"))
    assert comm.reduce(rank + 2, 1, "prod") == (24 if rank == 1 else None)
    only = np.zeros(1) if rank == 2 else None
    assert comm.reduce(rank + 0.5, 2, out=only) is None
    assert only is None or only.tolist() == [4.5]
    assert comm.all_reduce(np.uint8(200), "avg") == 200
    assert comm.all_reduce(np.float16(60000), "avg") == np.float16(60000)
    assert comm.global_ranks == (0, 1, 2)
    assert comm.scan(rank + 1) == [1, 3, 6][rank]
    assert comm.exscan(rank + 1) == [None, 1, 3][rank]
    assert comm.all_reduce_object([rank]) == [0, 1, 2]
    assert comm.all_reduce_object((-(rank % 2), rank), "min") == (-1, 1)
    assert comm.all_reduce_object(np.array([rank, -rank]), "max").tolist() == [2, 0]
    assert comm.scan_object(10 * rank + 1, operator.sub) == [1, -10, -31][rank]
    counts, total = np.zeros(3, int), np.zeros(1)
    comm.all_gather(rank * 2, counts)
    comm.all_reduce(1.5, out=total)
    assert (counts.tolist(), total.tolist()) == ([0, 2, 4], [4.5])


def take_any_tag_in_the_order_sent(comm):
    tags = [9, -1, 2**31 - 1, 0, 9, 3]
    for count, is_posted_first in [(1, False), (LONG, False), (1, True), (LONG, True)]:
        outs = np.zeros((len(tags), count), int)
        works = []
        if comm.rank == 0 and is_posted_first:
            works = [
                comm.recv(out, [1, None][i % 2], None, async_op=True) for i, out in enumerate(outs)
            ]
        comm.barrier()
        if comm.rank == 1:
            works = [comm.send(np.full(count, i), 0, t, async_op=True) for i, t in enumerate(tags)]
        if comm.rank == 0 and not is_posted_first:
            comm.probe(1, tags[-1])
            works = [
                comm.recv(out, [1, None][i % 2], None, async_op=True) for i, out in enumerate(outs)
            ]
        assert accl.wait_all(works)
        if comm.rank == 0:
            assert [work.status.tag for work in works] == tags
            assert (range(len(tags)) == outs.T).all()
        comm.barrier()


def give_a_message_to_the_receive_posted_first(comm):
    forms = [(1, None), (1, 5), (None, None), (None, 5)]
    for shift in range(4):
        order = forms[shift:] + forms[:shift]
        works = [comm.recv_object(*form, async_op=True) for form in order if comm.rank == 0]
        comm.barrier()
        for index in range(4 * (comm.rank == 1)):
            comm.send_object(index, 0, 5)
        assert [work.result() for work in works] == list(range(len(works)))


def probe_and_receive_any_length(comm):
    assert comm.iprobe() is None
    probes = [comm.probe(2, async_op=True) for _ in range(2 * (comm.rank == 0))]
    comm.barrier()
    arrays = [np.arange(n, dtype=t) for n, t in [(LONG, "f4"), (0, "i2"), (5, ml_dtypes.bfloat16)]]
    if comm.rank == 2:
        for tag, array in enumerate(arrays):
            comm.send(array, 0, tag)
        comm.send_object("last", 0, 7)
    if comm.rank == 0:
        first = accl.Status(2, 0, LONG, 4 * LONG, "float32")
        assert [work.result() for work in probes] == [first] * 2
        assert comm.probe() == comm.iprobe(2, 0) == first
        assert comm.iprobe(1) is None and comm.iprobe(tag=8) is None
        for tag, array in enumerate(arrays):
            got = comm.recv_array(status=(status := accl.Status()))
            assert status == accl.Status(2, tag, len(array), array.nbytes, array.dtype.name)
            assert got.dtype == array.dtype and got.flags.writeable and (got == array).all()
        while not (status := comm.iprobe()):
            pass
        assert (status.tag, status.dtype) == (7, "object")
        assert comm.recv_object(status.source, status.tag) == "last"


def receive_less_than_fits(comm):
    for count in (0, 3, LONG):
        after, before = (comm.rank + 1) % 3, (comm.rank - 1) % 3
        out, status = np.full((count + 2, 2), -1), accl.Status()
        receive = accl.Recv(out[:, 0], None, None, partial=True)
        comm.batch([accl.Send(np.arange(count), after, comm.rank), receive], status=status)
        assert (status.source, status.tag, status.count) == (before, before, count)
        assert out[:, 0].tolist() == [*range(count), -1, -1] and (out[:, 1] == -1).all()
        comm.barrier()


def cancel(comm):
    outs = np.full((4, 2), 7)
    for work in (
        comm.recv(outs[:, 0], async_op=True),
        comm.probe(async_op=True),
        comm.recv_object(async_op=True),
        comm.batch([accl.Recv(outs[0], 0), accl.Recv(outs[1], 1)], async_op=True),
    ):
        assert work.wait(0) is False
        assert work.cancel() and work.cancel()
        assert work.cancelled and work.done() and work.wait() and work.status is None
        with pytest.raises(accl.InvalidArgumentError, match="cancelled"):
            work.result()
    assert (outs == 7).all()
    barrier = comm.barrier(async_op=True)
    sending = comm.send(np.arange(LONG), comm.rank, async_op=True)
    assert not barrier.cancel() and not sending.cancel()
    receiving = comm.recv_array(async_op=True)
    assert receiving.result()[-1] == LONG - 1
    assert not receiving.cancel() and not receiving.cancelled
    comm.synchronize()  # It would wait for ever for a receive that was still posted.


def lose_no_message_to_a_cancel(comm):
    if comm.rank == 1:
        for number in range(200):
            comm.send(np.full(1 if number % 2 else 10_000, number), 0)
    numbers = []
    while comm.rank == 0 and len(numbers) < 200:
        work = comm.recv_array(async_op=True)
        work.wait(0)
        if not work.cancel():
            numbers.append(work.result()[-1])
    assert numbers == list(range(len(numbers)))


def wait_for_any(comm):
    if comm.rank != 0:
        comm.send_object(comm.recv_object(0) * 2, 0)
        return
    works = [None, *(comm.recv_object(peer, async_op=True) for peer in (1, 2))]
    start = time.monotonic()
    assert accl.wait_any(works, 0) is None and accl.wait_any(works, 0.2) is None
    assert not accl.wait_all(works, 0.01) and time.monotonic() - start >= 0.21
    for peer in (2, 1):
        comm.send_object(peer, peer)
        assert accl.wait_any(works) == peer
        assert works[peer].result() == 2 * peer
    assert accl.wait_any(works) is None and accl.wait_all(works, 0)


RECORD = np.dtype([("id", "i2"), ("name", "U3"), ("at", "M8[s]"), ("xy", "f4", 2)], align=True)
OTHER_TYPES = ["S3", "U5", "datetime64[ms]", "timedelta64[D]", ">f4", "longdouble", RECORD]


def labelled(numbers, dtype):
    if dtype is not RECORD:
        return np.array(numbers).astype(dtype)
    return np.array([(n, str(n), n, (n, -n)) for n in numbers], RECORD)


def move_other_dtypes(comm):
    rank = comm.rank
    for dtype in OTHER_TYPES:
        whole = labelled(range(100, 114), dtype)
        mine = np.array_split(whole, 3)[rank]
        out = np.zeros(2 * len(mine), dtype)[::2]
        comm.scatter(np.array_split(whole, 3) if rank == 0 else None, out)
        np.testing.assert_array_equal(out, mine)
        comm.all_gather(mine, out := np.zeros_like(whole), splits=[5, 5, 4])
        np.testing.assert_array_equal(out, whole)
        comm.all_to_all(out := labelled(range(10 * rank, 10 * rank + 3), dtype))
        np.testing.assert_array_equal(out, labelled(range(rank, 30, 10), dtype))
        comm.broadcast(
            outs := [labelled([rank], dtype), np.array([rank]), labelled([rank], "S1")], 2
        )
        for out, kind in zip(outs, [dtype, int, "S1"], strict=True):
            np.testing.assert_array_equal(out, labelled([2], kind))
        comm.send(whole, rank)
        status = accl.Status()
        np.testing.assert_array_equal(comm.recv_array(dtype=dtype, status=status), whole)
        assert (status.count, status.dtype) == (14, "void")


def spare_the_other_fields_of_a_view(comm):
    table = labelled([comm.rank] * 4, RECORD).view(np.recarray)
    comm.broadcast(table[["id", "at"]], 1)
    assert table.id.tolist() == table.at.astype(int).tolist() == [1] * 4
    assert table["name"].tolist() == [str(comm.rank)] * 4 and (table.xy[:, 0] == comm.rank).all()


CASES = [
    *(move_objects, reduce_objects_and_scalars, take_any_tag_in_the_order_sent),
    *(give_a_message_to_the_receive_posted_first, probe_and_receive_any_length),
    *(receive_less_than_fits, cancel, lose_no_message_to_a_cancel, wait_for_any),
    *(move_other_dtypes, spare_the_other_fields_of_a_view),
]


def run_cases(me, *cases):
    for case in cases:
        case(world(me))
        world(me).barrier()


def split_by_host(me):
    with world(me).split_by_host(-me.rank) as local:
        assert set(local.hosts) == {0}
        return world(me).hosts, local.all_gather_object(me.rank)
