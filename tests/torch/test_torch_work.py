"""Work handles and futures, and the order of CUDA calls on their streams."""

import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from torch_ranks import both_modes, cpu_only, cuda_only, fails, finish, on_ranks, same, sample

STALL = 100_000_000  # GPU clock cycles: long enough for the CPU to get well ahead.


@on_ranks
def test_work_reports_its_result(me):
    tensor = me.put(sample(me.rank))
    work = dist.all_reduce(tensor, async_op=True)
    future = work.get_future()
    assert work.wait(timedelta(seconds=20))
    assert future.done()
    same(future.value(), [sum(me.each(sample))])
    same(work.result(), [tensor])
    assert work.is_completed()
    assert work.get_future_result().wait() == 0


@on_ranks
def test_callbacks_may_block_on_collectives(me):
    def reduce_twice_more(future):
        (tensor,) = future.value()
        for _ in range(2):
            (tensor,) = dist.all_reduce(tensor + 1, async_op=True).get_future().wait()
        return tensor

    time.sleep(0.02 * me.rank)  # So that most ranks' callbacks do not run at once, inline.
    future = dist.all_reduce(me.put(sample(me.rank)), async_op=True).get_future()
    result = future.then(reduce_twice_more).wait()
    same(result, ((sum(me.each(sample)) + 1) * me.size + 1) * me.size)


@cpu_only
@on_ranks
def test_callback_may_block_on_an_earlier_future(me):
    time.sleep(0.02 * me.rank)
    first = dist.all_reduce(sample(me.rank), async_op=True).get_future()
    second = dist.all_reduce(sample(me.rank), async_op=True).get_future()
    total = first.then(lambda done: done.value()[0] + second.wait()[0]).wait()
    same(total, 2 * sum(me.each(sample)))


@on_ranks
def test_wait_that_times_out_leaves_the_call_running(me):
    tensor = me.put(sample(me.rank))
    dist.all_reduce(tensor.clone())  # Whatever the first call sets up needs every rank.
    signal = torch.zeros(1)
    if me.rank == 1:
        dist.recv(signal, 0)
    work = dist.all_reduce(tensor, async_op=True)
    if me.rank == 0:
        with fails("timed out"):
            work.wait(timedelta(milliseconds=50))
        assert not work.is_completed()
        dist.send(signal, 1)
    work.wait()
    same(tensor, sum(me.each(sample)))


@on_ranks
def test_calls_outlive_their_handles_and_inputs(me):
    count = 200_000
    time.sleep(0.02 * me.rank)
    whole, strided = me.blank(me.size * count), me.put(sample(me.rank, 4, 3)).t()
    dist.all_gather_into_tensor(whole, me.put(sample(me.rank, count)), async_op=True)
    dist.all_reduce(strided, async_op=True)
    litter = [torch.full((count,), 77.0, device=me.device) for _ in range(4)]
    dist.barrier()
    same(whole, torch.cat(me.each(sample, count)))
    same(strided, sum(me.each(sample, 4, 3)).t())
    same(litter, [torch.full((count,), 77.0)] * 4)


@cpu_only
@on_ranks
def test_calls_keep_memory_that_their_tensors_give_up(me):
    count = 200_000
    block, whole = sample(me.rank, count), me.blank(me.size, count, 2)
    output = whole[:, :, 0]
    if me.rank == 1:
        dist.recv(torch.zeros(1), 0)
    work = dist.all_gather_into_tensor(output, block, async_op=True)
    block.data = output.data = torch.empty(0)
    litter = [torch.full((count,), 77.0) for _ in range(4)]
    if me.rank == 0:
        dist.send(torch.zeros(1), 1)
    work.wait()
    same(whole[:, :, 0], torch.stack(me.each(sample, count)))
    same(litter, [torch.full((count,), 77.0)] * 4)


@cpu_only
@on_ranks
def test_groups_run_in_different_orders(me):
    groups = [dist.new_group() for _ in range(3)]
    tensors = [sample(me.rank + 10 * index, 500_000) for index in range(3)]
    order = [(index + me.rank) % 3 for index in range(3)]
    for work in [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]:
        work.wait()
    for index, group in enumerate(groups):
        same(tensors[index], sum(sample(rank + 10 * index, 500_000) for rank in range(me.size)))
        dist.destroy_process_group(group)


@on_ranks
def test_call_from_another_thread(me):
    tensor = me.put(sample(me.rank))
    thread = threading.Thread(target=dist.all_reduce, args=(tensor,))
    thread.start()
    thread.join()
    same(tensor, sum(me.each(sample)))


@both_modes
@cuda_only
@on_ranks
def test_calls_are_ordered_on_a_side_stream(me, async_op):
    source, tensor = me.put(sample(me.rank, 500_000)), me.blank(500_000)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(STALL)
        tensor.copy_(source)
        finish(dist.all_reduce(tensor, async_op=async_op))
        same(tensor * 2, 2 * sum(me.each(sample, 500_000)))


@cuda_only
@on_ranks
def test_freed_input_is_not_reused_early(me):
    count = 500_000
    whole, block = me.blank(me.size * count), me.put(sample(me.rank, count))
    if me.rank == 1:
        time.sleep(0.1)
    # On rank 0 the gather queues behind a call that waits for rank 1, so it reads its input late.
    dist.all_reduce(me.blank(1), async_op=True)
    work = dist.all_gather_into_tensor(whole, block, async_op=True)
    del block
    torch.full((count,), 77.0, device=me.device)
    work.wait()
    same(whole, torch.cat(me.each(sample, count)))


@cuda_only
@on_ranks
def test_barrier_waits_for_the_stream(me):
    torch.cuda._sleep(STALL)
    dist.barrier()
    assert torch.cuda.current_stream().query()


@cuda_only
@on_ranks
def test_cpu_and_cuda_tensors_in_one_group(me):
    on_gpu, on_cpu = me.put(sample(me.rank)), sample(me.rank + 10)
    work = dist.all_reduce(on_gpu, async_op=True)
    dist.all_reduce(on_cpu)
    work.wait()
    same(on_gpu, sum(me.each(sample)))
    same(on_cpu, sum(sample(rank + 10) for rank in range(me.size)))
    with fails("one device"):
        dist.all_gather_into_tensor(me.blank(me.size * 37), on_cpu)


@both_modes
@cuda_only
@on_ranks
def test_graph_replays_between_eager_calls(me, async_op):
    small, large = me.blank(3, 4).t(), me.blank(2_000_000)

    def step():
        for tensor in (small, large):
            tensor.add_(1)
            finish(dist.all_reduce(tensor, async_op=async_op))
            tensor.mul_(2)

    step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for turn in range(3):
        small.fill_(me.rank + turn)
        large.fill_(me.rank + turn)
        graph.replay()
        eager = me.put(sample(me.rank))
        dist.all_reduce(eager)
        value = 2.0 * sum(rank + turn + 1 for rank in range(me.size))
        same([small, large], [torch.full((4, 3), value), torch.full((2_000_000,), value)])
        same(eager, sum(me.each(sample)))
