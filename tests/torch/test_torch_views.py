"""Tensors that are lazy views of their memory, and arguments that share memory."""

import pytest
import torch
import torch.distributed as dist

from torch_ranks import TIMEOUT, both_modes, cpu_only, finish, on_ranks, same, sample


def negated(me, values):
    """Lazy on the even ranks alone, so that two mistakes cannot cancel."""
    if me.rank % 2:
        return me.put(values)
    return torch.complex(me.put(values), me.put(-values)).conj().imag


def conjugated(me, values):
    return me.put(values) if me.rank % 2 else me.put(values.conj().resolve_conj()).conj()


@both_modes
@on_ranks
def test_negated_tensors(me, async_op):
    everyone = me.each(sample, me.size)
    mine, total = everyone[me.rank], sum(everyone)
    column = torch.stack(everyone)[:, me.rank]

    def lazy(values):
        return negated(me, values)

    def check(call, expected, *arguments, **keywords):
        is_list = isinstance(expected, list)
        out = [lazy(part * 0) for part in expected] if is_list else lazy(expected * 0)
        finish(call(out, *arguments, async_op=async_op, **keywords))
        same(out, expected)

    for call, arguments, expected in [
        (dist.all_reduce, (), total),
        (dist.broadcast, (0,), everyone[0]),
        (dist.broadcast, (1,), everyone[1]),
        (dist.reduce, (0,), total if me.rank == 0 else mine),
    ]:
        for count in (1, me.size):  # One element is contiguous too.
            tensor = lazy(mine[:count])
            finish(call(tensor, *arguments, async_op=async_op))
            same(tensor, expected[:count])
    check(dist.all_gather, everyone, lazy(mine))
    check(dist.all_gather_into_tensor, torch.cat(everyone), lazy(mine))
    check(dist.reduce_scatter, total, [lazy(mine) for _ in everyone])
    check(dist.reduce_scatter_tensor, total[me.rank, None], lazy(mine))
    check(dist.all_to_all_single, column, lazy(mine))
    check(dist.all_to_all, everyone, [lazy(mine) for _ in everyone])
    check(dist.scatter, mine, [*map(lazy, everyone)] if me.rank == 0 else None, 0)

    outputs = [lazy(mine * 0) for _ in everyone] if me.rank == 0 else None
    finish(dist.gather(lazy(mine), outputs, 0, async_op=async_op))
    same(outputs, everyone if me.rank == 0 else None)

    tensor = lazy(mine * 0)
    send = dist.P2POp(dist.isend, lazy(mine), me.next)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, tensor, me.previous)]):
        work.wait()
    same(tensor, everyone[me.previous])

    tensor, functional = lazy(mine), torch.ops._c10d_functional
    functional.wait_tensor(functional.all_reduce_(tensor, "sum", dist.group.WORLD.group_name))
    same(tensor, total)


@on_ranks
def test_conjugated_tensors(me):
    # Torch's own functions refuse these for every backend, but the group's methods take them.
    values = [torch.complex(sample(rank), sample(rank + 10)) for rank in range(me.size)]
    tensor = conjugated(me, values[me.rank])
    outputs = [conjugated(me, value * 0) for value in values]
    dist.group.WORLD.allgather([outputs], [tensor]).wait()
    dist.group.WORLD.allreduce([tensor]).wait()
    same([tensor, *outputs], [sum(values), *values])


@cpu_only
@on_ranks
def test_torchs_gloo_still_gets_resolved_inputs(me):
    gloo = dist.new_group(backend="gloo", timeout=TIMEOUT)
    outputs = [me.blank(1) for _ in range(me.size)]
    dist.all_gather(outputs, negated(me, sample(me.rank, 1)), group=gloo)
    same(outputs, me.each(sample, 1))
    dist.barrier()
    dist.destroy_process_group(gloo)


def at_root(me, tensors):
    return tensors if me.rank == 0 else None


# Each takes `part`, which gives blocks of one tensor, and returns the function, its outputs and its
# inputs.
OVERLAPS = {
    "all_gather": lambda me, part: (dist.all_gather, [part(0)] * me.size, part(0)),
    "all_gather, reversed": lambda me, part: (
        dist.all_gather,
        [part(rank) for rank in reversed(range(me.size))],
        part(me.rank),
    ),
    "all_gather_into_tensor": lambda me, part: (
        dist.all_gather_into_tensor,
        part(0, me.size),
        part(0),
    ),
    "reduce_scatter": lambda me, part: (dist.reduce_scatter, part(0), [part(0)] * me.size),
    "reduce_scatter_tensor": lambda me, part: (
        dist.reduce_scatter_tensor,
        part(0),
        part(0, me.size),
    ),
    "scatter": lambda me, part: (dist.scatter, part(0), at_root(me, [part(0)] * me.size)),
    "gather": lambda me, part: (
        lambda outputs, tensor, **keywords: dist.gather(tensor, outputs, **keywords),
        at_root(me, [part(0)] * me.size),
        part(0),
    ),
    "all_to_all": lambda me, part: (
        dist.all_to_all,
        [part(rank + 1) for rank in range(me.size)],
        [part(rank) for rank in range(me.size)],
    ),
    "all_to_all_single": lambda me, part: (
        dist.all_to_all_single,
        part(1, me.size),
        part(0, me.size),
    ),
}


def listed(tensors):
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors or []


def cloned(tensors):
    if isinstance(tensors, list):
        return [tensor.clone() for tensor in tensors]
    return None if tensors is None else tensors.clone()


@both_modes
@pytest.mark.parametrize("case", OVERLAPS)
@on_ranks
def test_overlapping_arguments_act_as_copies_would(me, case, async_op):
    def arguments(memory):
        return OVERLAPS[case](me, lambda first, count=1: memory[first : first + count].view(-1))

    actual, expected = (me.put(sample(me.rank, me.size + 1, 5)) for _ in range(2))
    call, outputs, inputs = arguments(expected)
    results = cloned(outputs)
    call(results, cloned(inputs))
    for output, result in zip(listed(outputs), listed(results), strict=True):
        output.copy_(result)

    call, outputs, inputs = arguments(actual)
    finish(call(outputs, inputs, async_op=async_op))
    same(actual, expected)


@on_ranks
def test_a_tensor_that_is_listed_twice_is_reduced_once(me):
    tensor = me.put(sample(me.rank))
    dist.group.WORLD.allreduce_coalesced([tensor, tensor]).wait()
    same(tensor, sum(me.each(sample)))
