"""Casts and int8 on the gradient reductions of FSDP2 and HSDP."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import accl
import accl.torch
from ddp_probe import gradients_of, mean_of, printing
from torch_ranks import TIMEOUT, cpu_only, on_ranks, same

SHAPES = [(40, 30), (31,), (50, 20)]
FINE = 1 + 2**-13
ERRORS = {"fp16": 2**-10, "bf16": 2**-7, "int8": 2**-6}


class Layer(torch.nn.Module):
    """Its gradient is its input."""

    def __init__(self, shape):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(shape))

    def forward(self, gradient):
        return (self.weight * gradient.to(self.weight)).sum()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(map(Layer, SHAPES))

    def forward(self, gradients):
        return sum(layer(gradient) for layer, gradient in zip(self.layers, gradients, strict=True))


@contextlib.contextmanager
def mesh_of(me, kind, hosts=2, **settings):
    """HSDP shards within a host, or with 4 hosts across two."""
    known = set(dist.distributed_c10d._world.pg_map)
    with mock.patch.dict(os.environ, NCCL_HOSTID=f"host{me.rank * hosts // me.size}", **settings):
        ranks = torch.arange(me.size).view((2, -1) if kind == "hsdp" else -1)
        lines = [ranks.T.tolist(), ranks.tolist()] if kind == "hsdp" else [[ranks.tolist()]]
        groups = [dist.new_subgroups_by_enumeration(line, TIMEOUT)[0] for line in lines]
        names = tuple(group.group_name for group in groups)  # DTensor's caches go by the names.
        yield dist.DeviceMesh.from_group(groups, me.device.type, ranks, mesh_dim_names=names)
    dist.barrier()
    for group in [group for group in dist.distributed_c10d._world.pg_map if group not in known]:
        dist.destroy_process_group(group)


def shard(me, mesh, **options):
    model = Model().to(me.device)
    for module in (model.layers[0], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def fine(rank, step=0):
    return [gradient * FINE for gradient in gradients_of(rank, step, SHAPES)]


def reduce(model, gradients):
    model(gradients).backward()
    found = [weight.grad.full_tensor().cpu() for weight in model.parameters()]
    model.zero_grad()
    return found


def check_rounded(found, expected, method):
    torch.testing.assert_close(found, expected, rtol=0, atol=240 * ERRORS[method])
    assert not any(ours.equal(mean) for ours, mean in zip(found, expected, strict=True))


@pytest.mark.parametrize(("kind", "hosts"), [("fsdp", 2), ("hsdp", 2), ("hsdp", 4)])
@on_ranks
def test_gradients_are_rounded_and_nothing_else(me, kind, hosts):
    def own_call(*_):
        tensor = me.put(torch.full((1000,), FINE))
        dist.all_reduce(tensor, group=mesh.get_group(0))
        assert (tensor == FINE * mesh.size(0)).all()

    with mesh_of(me, kind, hosts, ACCL_COMPRESSION="bf16") as mesh:
        model = shard(me, mesh)
        model.set_all_reduce_hook(own_call)
        check_rounded(reduce(model, fine(me.rank)), mean_of(me.each(fine)), "bf16")
        for step, method in enumerate(("fp16", "int8", "none")):
            assert accl.torch.compress(model, method) == (method != "none")
            found, expected = reduce(model, fine(me.rank, step)), mean_of(me.each(fine, step))
            same(found, expected) if method == "none" else check_rounded(found, expected, method)
            copies = [None] * me.size
            dist.all_gather_object(copies, found)
            same(copies, [found] * me.size)


@pytest.mark.parametrize("kind", ["fsdp", "hsdp"])
@on_ranks
def test_int8_feeds_its_error_back_and_resumes(me, kind):
    gradients = [torch.full(shape, 2.0**-11) for shape in SHAPES]
    for gradient in gradients:
        gradient.view(-1)[::4] = 1
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)  # So it reduces in bfloat16.
    with mesh_of(me, kind, ACCL_COMPRESSION="int8") as mesh:
        model = shard(me, mesh, mp_policy=policy)
        found = [reduce(model, gradients) for _ in range(28)]
        state = accl.torch.compression_state_dict(model)
        found += [reduce(model, gradients) for _ in range(8)]
        assert found[0][0][0, 1:4].count_nonzero() == 0
        torch.testing.assert_close(mean_of(found), gradients, rtol=0.4, atol=0)

        model = shard(me, mesh, mp_policy=policy)
        accl.torch.load_compression_state_dict(model, state)
        same([reduce(model, gradients) for _ in range(8)], found[28:])
        with pytest.raises(accl.InvalidArgumentError, match="Each rank must save its own"):
            accl.torch.load_compression_state_dict(model, state | {"rank": me.next})


@on_ranks
def test_accumulation_a_divide_factor_and_an_overflow(me):
    with mesh_of(me, "hsdp", 4, ACCL_COMPRESSION="int8") as mesh:
        model = shard(me, mesh)
        spoilt = [1e20 * gradient for gradient in fine(me.rank)]
        spoilt[0][me.rank, 0], spoilt[2][-1, -1] = torch.inf, torch.nan
        found = reduce(model, spoilt)
        assert found[0][: me.size, 0].isposinf().all() and found[2][-1, -1].isnan()
        for module in (model.layers[0], model):
            module.set_gradient_divide_factor(2.0 * me.size)
        model.set_requires_all_reduce(False)
        model(fine(me.rank, 1)).backward()
        model.set_requires_all_reduce(True)
        expected = mean_of(me.each(fine, 1) + me.each(fine, 2))
        check_rounded(reduce(model, fine(me.rank, 2)), expected, "int8")


@cpu_only
@on_ranks
def test_a_method_that_cannot_apply_says_so_once(me):
    class Own:
        def allocate(self, size, **options):
            return torch.empty(*size, **options)

        def __call__(self, output_tensor, input_tensor, group, op):
            dist.reduce_scatter(output_tensor, list(input_tensor.chunk(me.size)), op, group)

    def check_exact(model):
        same(reduce(model, fine(me.rank)), mean_of(me.each(fine)))

    with mesh_of(me, "fsdp", ACCL_COMPRESSION="powersgd") as mesh:
        with printing(me, "only fp16, bf16, int8 apply"):
            check_exact(model := shard(me, mesh))
        with printing(me, "a collective of its own"):
            for module in (model.layers[0], model):
                module.set_custom_reduce_scatter(Own())
            assert not accl.torch.compress(model, "int8")
            check_exact(model)
        with printing(me, "in torch.bfloat16"):
            policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
            assert not accl.torch.compress(shard(me, mesh, mp_policy=policy), "fp16")
    with printing(me, "on one host"):
        model = shard(me, init_device_mesh("cpu", (me.size,)))
        assert not accl.torch.compress(model, "int8")
        check_exact(model)
