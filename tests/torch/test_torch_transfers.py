"""Sends and receives, alone and in batches."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from torch_ranks import cpu_only, cuda_only, fails, on_ranks, same, sample

LARGE = 3_000_000  # Too many elements to be sent before the receiver asks.


def run_batch(*operations):
    for work in dist.batch_isend_irecv([dist.P2POp(*operation) for operation in operations]):
        work.wait()


@on_ranks
def test_send_and_receive(me):
    for count in (0, 5, LARGE):
        if me.rank == 0:
            dist.send(me.put(sample(0, count)), 1)
        elif me.rank == 1:
            tensor = me.blank(count)
            assert dist.recv(tensor, 0) == 0
            same(tensor, sample(0, count))


@on_ranks
def test_batch_in_which_every_rank_sends_first(me):
    first, second, own = me.blank(LARGE), me.blank(3), me.blank(37)
    run_batch(
        (dist.isend, me.put(sample(me.rank, LARGE)), me.next),
        (dist.isend, me.put(sample(me.rank + 10, 3)), me.next),
        (dist.isend, me.put(sample(me.rank)), me.rank),
        (dist.irecv, first, me.previous),
        (dist.irecv, second, me.previous),
        (dist.irecv, own, me.rank),
    )
    same(first, sample(me.previous, LARGE))
    same(second, sample(me.previous + 10, 3))
    same(own, sample(me.rank))


@on_ranks
def test_batch_covers_collectives_too(me):
    received, shared = me.blank(37), me.put(sample(me.rank))
    with dist._coalescing_manager(device=me.device, async_ops=True) as manager:
        dist.isend(me.put(sample(me.rank)), me.next)
        dist.broadcast(shared, 1, async_op=True)
        dist.irecv(received, me.previous)
    (work,) = manager.works
    work.get_future().wait()
    same([received, shared], [sample(me.previous), sample(1)])


@on_ranks
def test_batch_while_torch_registers_a_work_for_each_tensor(me):
    registered = torch._C._distributed_c10d._get_work_registry_size
    for waits_on_tensor in (True, False):
        sent, received = me.put(sample(me.rank, LARGE)), me.blank(LARGE)
        with functional.allow_inflight_collective_as_graph_input_ctx():
            (work,) = dist.batch_isend_irecv(
                [
                    dist.P2POp(dist.isend, sent, me.next),
                    dist.P2POp(dist.irecv, received, me.previous),
                ]
            )
            assert registered() == 2
            if waits_on_tensor:
                functional.wait_tensor(received)
            else:
                work.wait()
        same(received, sample(me.previous, LARGE))
        assert registered() == 0


@cuda_only
@on_ranks
def test_batch_of_cpu_and_cuda_tensors(me):
    on_gpu, on_cpu = me.blank(37), torch.zeros(37)
    run_batch(
        (dist.isend, me.put(sample(me.rank)), me.next),
        (dist.isend, sample(me.rank + 10), me.next),
        (dist.irecv, on_cpu, me.previous),
        (dist.irecv, on_gpu, me.previous),
    )
    same([on_gpu, on_cpu], [sample(me.previous), sample(me.previous + 10)])


@cpu_only
@on_ranks
def test_tags_match_out_of_order(me):
    sends = [dist.isend(sample(10 * me.rank + tag), me.next, tag=tag) for tag in (1, 2, 3)]
    for tag in (3, 1, 2):
        tensor = me.blank(37)
        dist.recv(tensor, me.previous, tag=tag)
        same(tensor, sample(10 * me.previous + tag))
    for send in sends:
        send.wait()


@cpu_only
@on_ranks
def test_receive_from_any_source(me):
    if me.rank != 0:
        dist.send(sample(me.rank), 0)
        return
    sources = []
    for _ in range(1, me.size):
        tensor = me.blank(37)
        sources.append(dist.recv(tensor))
        same(tensor, sample(sources[-1]))
    assert sorted(sources) == list(range(1, me.size)), sources


@cpu_only
@on_ranks
def test_barrier_does_not_wait_for_a_posted_receive(me):
    tensor = me.blank(37)
    work = dist.irecv(tensor, me.previous)
    assert not work.is_completed()
    dist.barrier()
    dist.send(sample(me.rank), me.next)
    work.wait()
    same(tensor, sample(me.previous))


@on_ranks
def test_bad_transfers_leave_the_group_working(me):
    for peer in (-1, me.size):
        with fails(f"peer {peer} is out of range"):
            dist.group.WORLD.recv([me.blank(3)], peer, 0)
    with fails("share memory"):
        run_batch((dist.irecv, me.blank(1).expand(4), me.previous))
    tensor = me.put(sample(me.rank))
    dist.all_reduce(tensor)
    same(tensor, sum(me.each(sample)))


@on_ranks
def test_an_exception_inside_a_batch_ends_it(me):
    with pytest.raises(TypeError):
        run_batch(
            (dist.isend, me.put(sample(me.rank)), me.next),
            (dist.irecv, me.blank(37), me.previous),
            (dist.irecv, me.blank(37), me.previous, None, "not a tag"),
        )
    tensor = me.put(sample(me.rank))
    dist.all_reduce(tensor)
    same(tensor, sum(me.each(sample)))
    run_batch((dist.isend, tensor, me.next), (dist.irecv, received := me.blank(37), me.previous))
    same(received, tensor)


@cuda_only
@on_ranks
def test_any_source_is_refused_on_cuda(me):
    with fails():
        dist.group.WORLD.recv_anysource([me.blank(3)], 0)
