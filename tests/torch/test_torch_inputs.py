"""Types, reductions, layouts and sizes that are awkward but right."""

import functools
import operator

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from ranks import Ranks
from torch_ranks import LOOPBACK, both_modes, cpu_only, fails, finish, join, on_ranks, same, sample

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TINY_FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
FOLDS = {
    "SUM": operator.add,
    "PRODUCT": operator.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": operator.and_,
    "BOR": operator.or_,
    "BXOR": operator.xor,
}


def check_reduction(me, inputs, op, expected):
    tensor = me.put(inputs[me.rank])
    dist.all_reduce(tensor, op)
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    actual, wanted = tensor.cpu().to(wide), expected.to(tensor.dtype).to(wide)
    assert torch.equal(actual, wanted), f"{tensor.dtype}: got {actual}, expected {wanted}"


@pytest.mark.parametrize("op", FOLDS)
@on_ranks
def test_every_type(me, op):
    values = [sample(rank).long() % 3 + (op != "PRODUCT") * rank for rank in range(me.size)]
    expected = functools.reduce(FOLDS[op], values)
    for dtype in INTEGERS + UNSIGNED + ([] if op.startswith("B") else FLOATS + TINY_FLOATS):
        check_reduction(me, [value.to(dtype) for value in values], getattr(ReduceOp, op), expected)
    flags = [sample(rank) > 0 for rank in range(me.size)]
    check_reduction(me, flags, getattr(ReduceOp, op), functools.reduce(FOLDS[op], flags))


@on_ranks
def test_average(me):
    total = sum(me.each(sample))
    for dtype in FLOATS:
        check_reduction(me, me.each(sample, dtype=dtype), ReduceOp.AVG, total / me.size)
    check_reduction(me, me.each(sample, dtype=torch.int32), ReduceOp.AVG, (total / me.size).trunc())


@on_ranks
def test_complex(me):
    values = [torch.complex(sample(rank), sample(rank + 10)) for rank in range(me.size)]
    check_reduction(me, values, ReduceOp.SUM, sum(values))
    check_reduction(me, [value.cdouble() for value in values], ReduceOp.AVG, sum(values) / me.size)
    # dist.all_reduce passes a real view, but the group itself takes complex tensors.
    tensor = me.put(values[me.rank])
    dist.group.WORLD.allreduce([tensor], ReduceOp.PRODUCT).wait()
    same(tensor, functools.reduce(operator.mul, values))


@both_modes
@on_ranks
def test_premultiplied_sum(me, async_op):
    expected = sum(sample(rank, me.size, 5) * (rank + 0.5) for rank in range(me.size))
    own = me.rank + 0.5
    for factor in (own, torch.tensor([own]), me.put(torch.tensor([own]))):
        op = dist._make_nccl_premul_sum(factor)
        tensor, block = me.put(sample(me.rank, me.size, 5)), me.blank(5)
        finish(dist.reduce_scatter_tensor(block, tensor.view(-1), op, async_op=async_op))
        finish(dist.all_reduce(tensor, op, async_op=async_op))
        same(block, expected[me.rank])
        same(tensor, expected)


@on_ranks
def test_a_large_factor_is_exact_or_refused(me):
    for factor, dtype in [(2**53 + 1, torch.int64), (2**63 + 1, torch.uint64)]:
        tensor = me.put(torch.tensor([me.rank == 0]).to(dtype))
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(torch.tensor([factor], dtype=dtype)))
        assert tensor.tolist() == [factor]
    with fails("pass it as an int64 tensor"):
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(float(2**53 + 1)))


@on_ranks
def test_nan_reaches_every_rank(me):
    for op in (ReduceOp.MIN, ReduceOp.MAX):
        tensor = me.put(torch.ones(me.size + 1))
        tensor[me.rank] = torch.nan
        dist.all_reduce(tensor, op)
        same(tensor, torch.tensor([torch.nan] * me.size + [1.0]))


@on_ranks
def test_half_precision_is_rounded_once(me):
    def values(rank):
        return (sample(rank, 999) * 2.0 ** (sample(rank + 50, 999) // 7)).bfloat16()

    check_reduction(me, me.each(values), ReduceOp.SUM, sum(v.float() for v in me.each(values)))


@on_ranks
def test_types_without_arithmetic_can_be_moved(me):
    tensor = me.put(sample(me.rank, dtype=torch.int8))
    dist.broadcast(tensor.view(torch.float4_e2m1fn_x2), 1)
    same(tensor, sample(1, dtype=torch.int8))


@both_modes
@on_ranks
def test_empty_tensors_and_scalars(me, async_op):
    empty = me.blank(0)
    finish(dist.all_reduce(empty, async_op=async_op))
    finish(dist.broadcast(empty, 0, async_op=async_op))
    finish(dist.all_gather_into_tensor(me.blank(0), empty, async_op=async_op))
    finish(dist.reduce_scatter_tensor(me.blank(0), empty, async_op=async_op))
    finish(dist.all_to_all_single(me.blank(0), empty, async_op=async_op))
    scalar = me.put(torch.tensor(2.0))
    finish(dist.all_reduce(scalar, async_op=async_op))
    same(scalar, torch.tensor(2.0 * me.size))


class Canvas:
    """Tensors with gaps or in another order, each inside memory whose rest must stay as it is."""

    def __init__(self, me):
        self.me = me
        self.made = []

    def place(self, values):
        rows, columns = values.shape
        view = [
            lambda memory: memory[: 2 * rows : 2, 1 : 3 * columns : 3],
            lambda memory: memory[:columns, :rows].t(),
            lambda memory: memory.view(-1)[1 : 1 + rows * columns].view(rows, columns),
            lambda memory: memory.view(-1)[: rows * columns].view(columns, rows).t(),
        ][(self.me.rank + len(self.made)) % 4]
        memory = self.me.blank(40, 40)
        self.made.append((memory, view))
        return view(memory).copy_(values)

    def check_gaps(self):
        for memory, view in self.made:
            view(memory).fill_(99)
            same(memory, self.me.blank(40, 40))


@both_modes
@on_ranks
def test_layouts_that_differ_between_ranks(me, async_op):
    canvas = Canvas(me)
    everyone = me.each(sample, me.size, 5)
    mine, nothing = everyone[me.rank], torch.zeros(me.size, 5)

    tensor = canvas.place(mine)
    finish(dist.all_reduce(tensor, async_op=async_op))
    same(tensor, sum(everyone))

    tensor = canvas.place(mine)
    finish(dist.broadcast(tensor, 1, async_op=async_op))
    same(tensor, everyone[1])

    tensor = canvas.place(mine)
    finish(dist.reduce(tensor, 0, async_op=async_op))
    same(tensor, sum(everyone) if me.rank == 0 else mine)

    outputs = [canvas.place(nothing) for _ in everyone]
    finish(dist.all_gather(outputs, canvas.place(mine), async_op=async_op))
    same(outputs, everyone)

    tensor = canvas.place(nothing[:1])
    finish(dist.reduce_scatter_tensor(tensor, canvas.place(mine), async_op=async_op))
    same(tensor[0], sum(everyone)[me.rank])

    tensor = canvas.place(nothing)
    finish(dist.all_to_all_single(tensor, canvas.place(mine), async_op=async_op))
    same(tensor, torch.stack([rows[me.rank] for rows in everyone]))

    tensor = canvas.place(nothing)
    send = dist.P2POp(dist.isend, canvas.place(mine), me.next)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, tensor, me.previous)]):
        work.wait()
    same(tensor, everyone[me.previous])
    canvas.check_gaps()


@on_ranks
def test_strided_parameters_and_inference_tensors(me):
    parameter = torch.nn.Parameter(me.put(sample(me.rank, 3, 4)).t())
    with torch.no_grad():
        dist.broadcast(parameter, 0, async_op=True).get_future().wait()
    same(parameter.detach(), sample(0, 3, 4).t())
    with torch.inference_mode():
        tensor = me.put(sample(me.rank, 3, 4)).t()
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        same(tensor, sum(me.each(sample, 3, 4)).t())


@cpu_only
@on_ranks
def test_memory_that_is_not_aligned(me):
    memory = bytearray(4 * 37 + me.rank)
    tensor = torch.frombuffer(memory, dtype=torch.float32, offset=me.rank)
    memory[me.rank :] = sample(me.rank).numpy().tobytes()
    dist.all_reduce(tensor)
    assert memory[me.rank :] == sum(me.each(sample)).numpy().tobytes()


def reduce_huge_tensor(me):
    join(me)
    tensor = torch.full((2**31 + 3,), me.rank + 1, dtype=torch.int16)
    tensor[-1] = 100
    dist.all_reduce(tensor)
    return [*map(int, tensor[:-1].aminmax()), int(tensor[-1])]


@pytest.mark.slow
def test_more_than_two_billion_elements():
    with Ranks(2, LOOPBACK) as ranks:
        assert ranks.run(reduce_huge_tensor) == [[3, 3, 200]] * 2
