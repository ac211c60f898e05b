"""Bad arguments, and ranks that disagree."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from torch_ranks import cpu_only, cuda_only, fails, on_ranks, same, sample, spare_group


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


# The message, and a call that every rank makes.
BAD_CALLS = {
    "output has 3 elements": lambda me, g: dist.all_gather_into_tensor(me.blank(3), me.blank(2), g),
    "input has 3 elements": lambda me, g: dist.reduce_scatter_tensor(
        me.blank(2), me.blank(3), group=g
    ),
    "list has 1 entries": lambda me, g: dist.all_gather([me.blank(me.size)], me.blank(1), g),
    "root 9 is out of range": lambda me, g: g.broadcast(me.blank(2), 9),
    "band has no meaning for float32": lambda me, g: dist.all_reduce(me.blank(2), ReduceOp.BAND, g),
    "type Float, but the output of type Int": lambda me, g: dist.all_gather_into_tensor(
        me.blank(me.size, dtype=torch.int32), me.blank(1), g
    ),
    "do not divide": lambda me, g: dist.all_to_all_single(me.blank(5), me.blank(5), group=g),
    "add up to its 5 rows": lambda me, g: dist.all_to_all_single(
        me.blank(5), me.blank(5), [1] * me.size, [1] * me.size, g
    ),
    "share memory": lambda me, g: dist.all_reduce(me.blank(1).expand(4), group=g),
    "storage was freed": lambda me, g: dist.all_reduce(freed(me.blank(4)), group=g),
    "one tensor": lambda me, g: g.allreduce([me.blank(2), me.blank(2)]),
    "only be summed": lambda me, g: dist.all_reduce(me.blank(2).to_sparse(), ReduceOp.MAX, g),
}


def check_group_works(me, group=None):
    tensor = me.put(sample(me.rank))
    dist.all_reduce(tensor, group=group)
    same(tensor, sum(me.each(sample)))


@on_ranks
def test_calls_that_every_rank_rejects_leave_the_group_working(me):
    with spare_group() as group:
        for message, call in BAD_CALLS.items():
            with fails(message):
                call(me, group)
        check_group_works(me, group)


# What the message must hold, and a call that differs on the `odd` rank.
DISAGREEMENTS = {
    "count": (
        ["1002", "1000"],
        lambda me, g, odd: dist.all_reduce(me.blank(1002 if odd else 1000), group=g),
    ),
    "thousandfold": (
        ["3000000", r"3000\b"],
        lambda me, g, odd: dist.all_reduce(me.blank(3_000_000 if odd else 3000), group=g),
    ),
    "empty": (
        [r"\b0\b", "77"],
        lambda me, g, odd: dist.all_reduce(me.blank(0 if odd else 77), group=g),
    ),
    "dtype": (
        ["int32", "float32"],
        lambda me, g, odd: dist.all_reduce(
            me.blank(8, dtype=torch.int32 if odd else torch.float32), group=g
        ),
    ),
    "op": (
        ["max", "sum"],
        lambda me, g, odd: dist.all_reduce(me.blank(8), ReduceOp.MAX if odd else ReduceOp.SUM, g),
    ),
    "root": (["root"], lambda me, g, odd: dist.broadcast(me.blank(8), int(odd), g)),
    "collective": (
        ["broadcast", "all_reduce", r"#\d"],
        lambda me, g, odd: (
            dist.broadcast(me.blank(8), 0, g) if odd else dist.all_reduce(me.blank(8), group=g)
        ),
    ),
}


@pytest.mark.parametrize("what", DISAGREEMENTS)
@on_ranks
def test_ranks_that_disagree(me, what):
    patterns, call = DISAGREEMENTS[what]
    with spare_group() as group, fails(r"ranks? .*1", *patterns):
        call(me, group, me.rank == 1)
    check_group_works(me)


@on_ranks
def test_call_that_one_rank_rejects_is_never_paired_with_its_next(me):
    with spare_group() as group:
        if me.rank == 1:
            with fails("output has 1 elements"):
                dist.all_gather_into_tensor(me.blank(1), me.blank(2), group)
        with fails("rank 1"):
            dist.all_gather_into_tensor(me.blank(2 * me.size), me.blank(2), group)


@cpu_only
@on_ranks
def test_error_reaches_the_work_and_its_future(me):
    with spare_group() as group:
        check_group_works(me, group)
        dist.barrier()
        with fails("elements"):
            work = dist.all_reduce(me.blank(5 + me.rank), group=group, async_op=True)
            future = work.get_future()
            with fails("elements"):
                future.wait()
            work.wait()


@cpu_only
@on_ranks
def test_sparse_shapes_that_differ(me):
    with fails("passed shape"):
        dist.all_reduce(torch.ones(3 + (me.rank == 1)).to_sparse())


@cuda_only
@on_ranks
def test_tags_that_differ_on_cuda(me):
    with spare_group() as group, fails("tag"):
        if me.rank == 0:
            dist.send(me.blank(4), 1, group, tag=1)
        else:
            dist.recv(me.blank(4), 0, group, tag=2)
        dist.barrier(group)  # A small send can be over before the receiver objects.


@pytest.mark.parametrize("source", ["call", "set_timeout"])
@on_ranks
def test_timeout_names_the_rank_that_never_called(me, source):
    with spare_group(timedelta(minutes=10)) as group:
        check_group_works(me, group)
        options = dist.AllreduceOptions()
        if source == "call":
            options.timeout = timedelta(seconds=0.5)
        else:
            group.set_timeout(timedelta(seconds=0.5))
        if me.rank != 1:
            with fails("rank 1"):
                group.allreduce([me.blank(4)], options).wait()


@on_ranks
def test_abort_from_another_thread_ends_a_wait(me):
    with spare_group(timedelta(minutes=10)) as group:
        check_group_works(me, group)
        dist.barrier()
        if me.rank == 0:
            threading.Timer(0.1, group.abort).start()
            with fails("abort"):
                dist.all_reduce(me.blank(4), group=group)
        else:
            time.sleep(0.2)
        dist.barrier()
        with fails("abort"):
            dist.all_reduce(me.blank(4), group=group)
