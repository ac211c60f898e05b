"""Orders of calls across groups that complete on torch's NCCL backend."""

import torch
import torch.distributed as dist

from torch_ranks import cuda_only, on_ranks, same, sample

LARGE = 16 * 2**20


def warm_group(me, ranks):
    group = dist.new_group(ranks)
    if me.rank in ranks:
        dist.all_reduce(me.blank(5), group=group)
    return group


def settle(me):
    """A rank that frees or loads something on the GPU may wait for its own pending calls."""
    if me.device.type == "cuda":
        torch.cuda.synchronize()
    dist.barrier()


@on_ranks
def test_a_call_does_not_wait_for_a_late_peer_of_another_group(me):
    late, prompt = warm_group(me, [0, 1]), warm_group(me, [0, 1])
    waiting, small = me.put(sample(me.rank)), me.put(sample(me.rank))
    settle(me)
    if me.rank == 0:
        work = dist.all_reduce(waiting, group=late, async_op=True)
    if me.rank < 2:
        dist.all_reduce(small, group=prompt)
        same(small.cpu(), sample(0) + sample(1))
    if me.rank == 0:
        dist.send(torch.zeros(1), 1)
        work.wait()
    elif me.rank == 1:
        dist.recv(torch.zeros(1), 0)
        dist.all_reduce(waiting, group=late)
    if me.rank < 2:
        same(waiting, sample(0) + sample(1))


@on_ranks
def test_a_receive_may_be_posted_before_a_collective_that_its_send_follows(me):
    for first, second in ((warm_group(me, [0, 1]), warm_group(me, [0, 1])), (None, None)):
        message, summed = me.put(sample(me.rank, 300_000)), me.put(torch.ones(5))
        settle(me)
        if me.rank == 0:
            work = dist.irecv(message, 1, first)
        if me.rank < 2 or second is None:
            dist.all_reduce(summed, group=second)
            same(summed.cpu(), torch.full((5,), 2.0 if second else float(me.size)))
        if me.rank == 0:
            work.wait()
            same(message, sample(1, 300_000))
        elif me.rank == 1:
            dist.send(message, 0, first)


@on_ranks
def test_ranks_may_each_receive_in_one_group_and_then_send_in_another(me):
    groups = warm_group(me, [0, 1]), warm_group(me, [0, 1])
    sent, received = me.put(sample(me.rank, LARGE)), me.blank(LARGE)
    settle(me)
    if me.rank < 2:
        peer = 1 - me.rank
        receive = dist.irecv(received, peer, groups[me.rank])
        dist.isend(sent, peer, groups[peer]).wait()
        receive.wait()
        same(received, sample(peer, LARGE))


@on_ranks
def test_large_calls_in_a_row_keep_their_order_though_they_may_overlap(me):
    count = 2**20 + me.size - 2**20 % me.size
    first, second = me.put(sample(me.rank, count)), me.put(sample(me.rank + 9, count))
    strided, block = me.put(sample(me.rank, count, 2)), me.blank(count // me.size)
    dist.all_reduce(first, async_op=True)
    early = dist.all_reduce(second, async_op=True)
    dist.all_reduce(second, async_op=True)
    dist.all_reduce(strided[:, 0], async_op=True).wait()
    dist.reduce_scatter_tensor(block, first, async_op=True)
    dist.all_gather_into_tensor(first, block, async_op=True).wait()
    same(first, me.size * sum(me.each(sample, count)))
    same(strided[:, 0], sum(me.each(sample, count, 2))[:, 0])
    total = me.size * sum(sample(rank + 9, count) for rank in range(me.size))
    same(early.get_future().wait()[0], total)


@cuda_only
@on_ranks
def test_memory_of_an_awaited_call_is_reused_at_once_and_of_any_other_only_after_it(me):
    settle(me)
    torch.cuda._sleep(200_000_000)  # Keeps the calls pending.
    reused = []
    for waits in (True, False):
        tensor = torch.ones(LARGE + 12345, device=me.device)
        address, work = tensor.data_ptr(), dist.all_reduce(tensor, async_op=True)
        if waits:
            work.wait()
        del tensor, work
        reused.append(torch.empty(LARGE + 12345, device=me.device).data_ptr() == address)
    assert reused == [True, False]
    settle(me)
