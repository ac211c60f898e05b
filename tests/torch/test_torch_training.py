"""DDP, FSDP2, meshes and sub-groups, against one process that sees every rank's batch."""

import copy
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from torch_ranks import TIMEOUT, cpu_only, cuda_only, on_ranks, same, sample


def make_model(me):
    torch.manual_seed(0)
    layers = [nn.Linear(9, 33), nn.Tanh(), nn.Linear(33, 33), nn.Tanh(), nn.Linear(33, 3)]
    return nn.Sequential(*layers).to(me.device)


def train(me, model, ranks, steps=3, rate=0.1):
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for step in range(steps):
        batch = torch.cat([sample(10 * step + rank, 4, 9) / 20 for rank in ranks])
        (model(me.put(batch)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = [weight.detach() for weight in model.parameters()]
    return [weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in weights]


def check_training(me, model, tolerance=1e-5, rate=0.1):
    expected = train(me, make_model(me), range(me.size))
    actual = train(me, model, [me.rank], rate=rate)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("hook", [None, "allreduce_hook", "fp16_compress_hook"])
@on_ranks
def test_ddp(me, hook):
    model = make_model(me)
    if me.rank != 0:
        nn.init.zeros_(model[0].weight)  # DDP must replace it with rank 0's.
    model = DistributedDataParallel(model, bucket_cap_mb=0.001, find_unused_parameters=not hook)
    if hook:
        model.register_comm_hook(None, getattr(default_hooks, hook))
    check_training(me, model, 1e-3 if hook == "fp16_compress_hook" else 1e-5)


def train_with_powersgd(me, group, bucket_cap_mb=25):
    model = DistributedDataParallel(
        make_model(me), process_group=group, bucket_cap_mb=bucket_cap_mb
    )
    state = powerSGD_hook.PowerSGDState(group, 2, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    # Wherever there is a GPU, the hook synchronizes its tensors' device, even if that is the CPU.
    with mock.patch("torch.cuda.is_available", lambda: me.device.type == "cuda"):
        weights = train(me, model, [me.rank], steps=4)
    assert state.total_numel_after_compression < state.total_numel_before_compression
    return weights


@cpu_only
@on_ranks
def test_powersgd_with_several_buckets_keeps_ranks_alike(me):
    for weight in train_with_powersgd(me, None, bucket_cap_mb=0.0001):
        first = weight.clone()
        dist.broadcast(first, 0)
        same(weight, first)


@on_ranks
def test_ddp_with_powersgd_matches_gloo(me):
    ours = train_with_powersgd(me, None)
    gloo = dist.new_group(backend="gloo", timeout=TIMEOUT)
    theirs = train_with_powersgd(replace(me, device=torch.device("cpu")), gloo)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4, check_device=False)


@cpu_only
@on_ranks
def test_ddp_with_sparse_gradients(me):
    embedding = nn.Embedding(me.size + 2, 3, sparse=True)
    model = DistributedDataParallel(embedding)
    model(torch.tensor([me.rank, me.size])).sum().backward()
    expected = torch.tensor([1 / me.size] * me.size + [1, 0]).unsqueeze(1).expand(-1, 3)
    same(embedding.weight.grad.to_dense(), expected)


@pytest.mark.parametrize("kind", ["sharded", "premultiplied", "hybrid"])
@on_ranks
def test_fsdp2(me, kind):
    if kind == "hybrid":
        mesh = init_device_mesh(me.device.type, (2, me.size // 2), mesh_dim_names=("copy", "shard"))
    else:
        mesh = init_device_mesh(me.device.type, (me.size,))
    model = make_model(me)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
        if kind == "premultiplied":
            module.set_gradient_divide_factor(2.0 * me.size)
    check_training(me, model, rate=0.2 if kind == "premultiplied" else 0.1)


@on_ranks
def test_device_mesh(me):
    # The CUDA job has a `device_id`, so there the mesh's groups come from split_group.
    mesh = init_device_mesh(me.device.type, (2, me.size // 2), mesh_dim_names=("rows", "columns"))
    whole = sample(0, 6, 8)
    tensor = distribute_tensor(me.put(whole), mesh, [Shard(0), Shard(1)])
    same(tensor.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
    partial = DTensor.from_local(me.put(sample(me.rank)), mesh, [Partial(), Partial()])
    same(partial.full_tensor(), sum(me.each(sample)))


def check_subgroup(me, group, members):
    assert (group.rank(), group.size()) == (members.index(me.rank), len(members))
    tensor = me.put(sample(me.rank))
    group.allreduce([tensor]).wait()
    same(tensor, sum(map(sample, members)))


@on_ranks
def test_new_group(me):
    for members in ([1], list(range(1, me.size)), [0, me.size - 1]):
        group = dist.new_group(members)
        if me.rank in members:
            check_subgroup(me, group, members)
            dist.destroy_process_group(group)


@cuda_only
@on_ranks
def test_split_group(me):
    for members in ([1], [0, 1]):
        group = dist.split_group(split_ranks=[members])
        if me.rank in members:
            check_subgroup(me, group, members)
            dist.destroy_process_group(group)
        else:
            assert group in (None, dist.GroupMember.NON_GROUP_MEMBER), group


@cpu_only
@on_ranks
def test_split_without_an_accelerator(me):
    # dist.split_group insists on a GPU. This is what it does, with names that differ as its can.
    world = dist.group.WORLD
    options = copy.deepcopy(world._get_backend(me.device).options)
    members = [1, 3] if me.rank != 2 else [2]
    group = world.split_group(members, timedelta(seconds=9), options, f"name {me.rank}", "halves")
    if me.rank == 0:
        assert group is None
        return
    backend = group._get_backend(me.device)
    backend._set_sequence_number_for_group()
    check_subgroup(me, group, members)
    assert backend._get_sequence_number_for_group() == 1
    assert backend.options._timeout == timedelta(seconds=9)
    assert world._get_backend(me.device).options._timeout != timedelta(seconds=9)
