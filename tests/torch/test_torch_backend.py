"""The calls of torch's Backend that are no collectives."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import accl
from torch_ranks import TIMEOUT, cpu_only, cuda_only, fails, on_ranks, same, sample, spare_group


def backend_of(me, group=None):
    return (group or dist.group.WORLD)._get_backend(me.device)


@on_ranks
def test_waiting_for_pending_works_finishes_them_all(me):
    dist.barrier()
    if me.rank == 0:
        time.sleep(0.1)
    whole = me.put(sample(me.rank))
    strided = me.put(sample(me.rank, 40))[::2]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in (whole, strided)]
    received = me.blank(37)
    works += dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, me.put(sample(me.rank)), me.next),
            dist.P2POp(dist.irecv, received, me.previous),
        ]
    )
    dist.group.WORLD._wait_for_pending_works()
    same(whole, sum(me.each(sample)))
    same(strided, sum(me.each(sample, 40))[::2])
    same(received, sample(me.previous))
    assert all(work.is_completed() for work in works)


@cpu_only
@on_ranks
def test_an_ephemeral_timeout_lasts_until_its_first_call_is_over(me):
    with spare_group(timedelta(minutes=10)) as group:
        group.set_timeout(timedelta(seconds=0.2))
        backend = backend_of(me, group)
        with fails("less than 0"):
            backend._add_ephemeral_timeout(timedelta(seconds=-1))
        backend._add_ephemeral_timeout(timedelta(days=10_000))
        backend._add_ephemeral_timeout(TIMEOUT)
        if me.rank == 1:
            time.sleep(0.8)
        dist.all_reduce(tensor := me.put(sample(me.rank)), group=group)
        same(tensor, sum(me.each(sample)))
        dist.barrier()
        if me.rank != 1:
            with fails("rank 1", "longer timeout"):
                dist.all_reduce(tensor, group=group)


@cpu_only
@on_ranks
def test_groups_merge_through_a_store(me):
    half, _ = dist.new_subgroups(2)
    store = dist.PrefixStore("merging/", dist.distributed_c10d._get_default_store())
    merged = half.merge_remote_group(store, me.size, TIMEOUT, "merged")
    assert (merged.size(), backend_of(me, merged).name()) == (me.size, "accl")
    ranks = torch.zeros(me.size)
    ranks[merged.rank()] = me.rank + 1
    merged.allreduce([ranks]).wait()
    assert sorted(ranks.tolist()) == list(range(1, me.size + 1))
    dist.barrier()
    merged.shutdown()
    dist.destroy_process_group(half)


@on_ranks
def test_allocated_tensors_carry_collectives(me):
    backend = backend_of(me)
    assert backend.supports_tensor_alloc(me.device) == (me.device.type == "cuda")
    for count in (0, 5, 1 << 18, 1 << 20, 1 << 18):
        whole = backend.allocate_tensor(me.size * count, dtype=torch.int32, device=me.device)
        assert (whole.shape, whole.dtype, whole.device) == (
            (me.size * count,),
            torch.int32,
            me.device,
        )
        own = whole.view(me.size, count)[me.rank].fill_(me.rank)
        dist.group.WORLD._allgather_base(whole, own).wait()
        same(whole, torch.arange(me.size, dtype=torch.int32).repeat_interleave(count))


@cuda_only
@on_ranks
def test_a_freed_tensors_memory_is_allocated_again(me):
    def address():
        return (
            backend_of(me)
            .allocate_tensor(1 << 23, dtype=torch.float32, device=me.device)
            .data_ptr()
        )

    first = address()
    torch.cuda.empty_cache()  # Peers may have it mapped, so it must stay.
    assert address() == first


@cuda_only
@on_ranks
def test_a_memory_pool_is_registered_until_it_is_deregistered(me):
    backend = backend_of(me)
    pool = torch.cuda.MemPool(backend.mem_allocator)
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.empty(1 << 20, device=me.device)
    backend.register_mem_pool(pool)
    for _ in range(3):  # Peers map it during the first.
        dist.all_reduce(tensor.fill_(me.rank + 1))
        same(tensor, torch.full((1 << 20,), me.size * (me.size + 1) / 2))
    backend.deregister_mem_pool(pool)
    with pytest.raises(accl.InvalidArgumentError, match="not registered"):
        backend.deregister_mem_pool(pool)
    with fails("symmetric"):
        backend.register_mem_pool(pool, symm=True)
