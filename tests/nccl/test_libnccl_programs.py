"""Torch's own nccl backend and CuPy, with the drop-in preloaded and all ranks on one GPU."""

import copy
from pathlib import Path

import pytest
from libnccl import PATH

from ranks import Ranks

pytestmark = pytest.mark.gpu

PRELOAD = {"LD_PRELOAD": str(PATH)}


def assert_accl_made_the_communicator():
    """Torch also opens NVIDIA's library by its path, so what is loaded proves nothing."""
    assert "memfd:accl" in Path("/proc/self/maps").read_text()


def start_torch(me):
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
    dist.barrier()
    assert_accl_made_the_communicator()


def stop_torch(me):
    import torch.distributed as dist

    dist.destroy_process_group()


@pytest.fixture(scope="module", params=["0", "1"], ids=["blocking", "nonblocking"])
def torch_ranks(request):
    env = {"TORCH_NCCL_USE_COMM_NONBLOCKING": request.param, "LOCAL_RANK": "0", **PRELOAD}
    with Ranks(2, env) as ranks:
        ranks.run(start_torch)
        yield ranks
        if ranks.sound:
            ranks.run(stop_torch)
            assert [outcome.exit_code for outcome in ranks.exit()] == [0, 0]


def collectives(me, torch, dist):
    def full(count, value, dtype=torch.float32):
        return torch.full((count,), value, dtype=dtype, device="cuda")

    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        for op, wanted in [("SUM", 6), ("AVG", 3), ("PRODUCT", 8), ("MAX", 4), ("MIN", 2)]:
            tensor = full(100_003, 2 + 2 * me.rank, dtype)
            dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
            assert (tensor == wanted).all(), (dtype, op)
    for factor in (0.5, full(1, 0.5)):
        tensor = full(9, 3)
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(factor))
        assert (tensor == 3).all()

    both, one, pair = full(2, 0), full(1, 0), [full(1, 0), full(1, 0)]
    dist.all_gather_into_tensor(both, full(1, me.rank + 1))
    dist.reduce_scatter_tensor(one, both, async_op=True).wait()
    assert one.item() == 2 * (me.rank + 1)
    dist.all_to_all_single(both, both + 10 * me.rank)
    assert both.tolist() == [me.rank + 1, me.rank + 11]
    uneven = full(3 * me.rank, 0)
    dist.all_to_all_single(
        uneven, full(1 + me.rank, me.rank), [me.rank, 2 * me.rank], [0, 1 + me.rank]
    )
    assert uneven.tolist() == [0, 1, 1] * me.rank
    dist.gather(one, pair if me.rank == 0 else None, 0)
    dist.scatter(one, pair[::-1] if me.rank == 0 else None, 0)
    assert one.item() == 4 - 2 * me.rank
    dist.reduce(one, 1)
    dist.broadcast(one, 1)
    assert one.item() == 6
    objects = [None, None]
    dist.all_gather_object(objects, {"rank": me.rank})
    assert objects == [{"rank": 0}, {"rank": 1}]
    dist.barrier()


def transfers(me, torch, dist):
    sent = torch.full((2_000_000,), me.rank + 1.0, device="cuda")
    got, peer = torch.zeros_like(sent), 1 - me.rank
    batch = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, got, peer)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert (got == peer + 1).all()
    (dist.recv if me.rank else dist.send)(sent, peer)
    assert (sent == 1).all()


def coalescing(me, torch, dist):
    tensors = [torch.full((10**digits,), 1.0 + me.rank, device="cuda") for digits in range(6)]
    with dist._coalescing_manager(device=torch.device("cuda", 0)):
        for tensor in tensors:
            dist.all_reduce(tensor)
    assert all((tensor == 3).all() for tensor in tensors)


def subgroups(me, torch, dist):
    groups = [dist.split_group(split_ranks=[[0], [1]]), dist.new_group([0, 1])]
    for group, wanted in zip(groups, (me.rank + 1, 3), strict=True):
        tensor = torch.full((5,), me.rank + 1, device="cuda")
        dist.all_reduce(tensor, group=group)
        assert (tensor == wanted).all()
        dist.destroy_process_group(group)


def graph(me, torch, dist):
    tensor, captured = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        dist.all_reduce(tensor)
    for _ in range(3):
        captured.replay()
    assert (tensor == 8).all()


def ddp(me, torch, dist):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 8)]
    alone = torch.nn.Sequential(*layers).cuda()
    shared = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=0.05)
    optimizer = torch.optim.SGD([*alone.parameters(), *shared.parameters()], 0.1)
    for batch in torch.randn(4, 2, 16, 64, device="cuda"):
        optimizer.zero_grad()
        alone(batch).square().mean().backward()
        shared(batch[me.rank]).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(list(shared.parameters()), list(alone.parameters()))


def with_torch(me, function):
    import torch
    import torch.distributed as dist

    function(me, torch, dist)


@pytest.mark.parametrize("function", [collectives, transfers, coalescing, subgroups, graph, ddp])
def test_torch(torch_ranks, function):
    assert torch_ranks.sound, "an earlier test has failed"
    torch_ranks.run(with_torch, function, timeout=30)


def cupy_id(me):
    from cupy.cuda import nccl

    return nccl.get_unique_id()


def cupy_calls(me, unique):
    import cupy
    from cupy.cuda import nccl

    comm, stream = nccl.NcclCommunicator(2, unique, me.rank), cupy.cuda.Stream.null.ptr
    assert_accl_made_the_communicator()
    assert (nccl.get_version(), comm.rank_id(), comm.size()) == (22809, me.rank, 2)
    given, got = cupy.arange(2, dtype="f4") + 10 * me.rank, cupy.zeros(2, "f4")
    buffers, real, peer = (given.data.ptr, got.data.ptr), nccl.NCCL_FLOAT32, 1 - me.rank
    comm.allReduce(*buffers, 2, real, nccl.NCCL_SUM, stream)
    assert got.tolist() == [10, 12]
    comm.allGather(*buffers, 1, real, stream)
    assert got.tolist() == [0, 10]
    comm.reduceScatter(*buffers, 1, real, nccl.NCCL_MAX, stream)
    assert got.tolist() == [10 + me.rank, 10]
    comm.reduce(*buffers, 2, real, nccl.NCCL_PROD, 1, stream)
    comm.bcast(got.data.ptr, 2, real, 1, stream)
    assert got.tolist() == [0, 11]
    comm.broadcast(*buffers, 2, real, 0, stream)
    assert got.tolist() == [0, 1]
    nccl.groupStart()
    comm.send(given.data.ptr, 2, real, peer, stream)
    comm.recv(got.data.ptr, 2, real, peer, stream)
    nccl.groupEnd()
    assert got.tolist() == [10 * peer, 10 * peer + 1]
    comm.check_async_error()
    comm.destroy()

    comms = nccl.NcclCommunicator.initAll([0, 0])
    nccl.groupStart()
    for each, array in zip(comms, (given, got), strict=True):
        each.allReduce(array.data.ptr, array.data.ptr, 2, real, nccl.NCCL_SUM, stream)
    nccl.groupEnd()
    assert given.tolist() == got.tolist() == [10, 12]


def test_cupy():
    with Ranks(2, PRELOAD) as ranks:
        ranks.run(cupy_calls, *ranks.run(cupy_id, on=[0]), timeout=30)
        assert [outcome.exit_code for outcome in ranks.exit()] == [0, 0]
