"""Every collective, in each of its forms, against results worked out on one rank."""

import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import accl.torch
from torch_ranks import both_modes, finish, on_ranks, same, sample


@both_modes
@on_ranks
def test_all_reduce(me, async_op):
    for shape in [(1,), (3, 5), (3_000_001,)]:
        tensor = me.put(sample(me.rank, *shape))
        finish(dist.all_reduce(tensor, async_op=async_op))
        same(tensor, sum(me.each(sample, *shape)))


@both_modes
@on_ranks
def test_broadcast_and_reduce(me, async_op):
    root = me.size - 1
    tensor = me.put(sample(me.rank))
    finish(dist.broadcast(tensor, root, async_op=async_op))
    same(tensor, sample(root))

    tensor = me.put(sample(me.rank))
    finish(dist.reduce(tensor, root, async_op=async_op))
    same(tensor, sum(me.each(sample)) if me.rank == root else sample(me.rank))


@both_modes
@on_ranks
def test_all_gather(me, async_op):
    outputs = [me.blank(37) for _ in range(me.size)]
    finish(dist.all_gather(outputs, me.put(sample(me.rank)), async_op=async_op))
    same(outputs, me.each(sample))

    whole = me.blank(me.size * 37)
    finish(dist.all_gather_into_tensor(whole, me.put(sample(me.rank)), async_op=async_op))
    same(whole, torch.cat(me.each(sample)))

    whole = me.blank(me.size, 37)
    whole[me.rank] = sample(me.rank)
    finish(dist.all_gather_into_tensor(whole.view(-1), whole[me.rank], async_op=async_op))
    same(whole, torch.stack(me.each(sample)))


@both_modes
@on_ranks
def test_all_to_all_counted(me, async_op):
    """Rank r sends r + to rows to each rank. The output is not contiguous, and has a spare row."""

    def counts(rank):
        return [rank + to for to in range(me.size)]

    def tokens(rank):
        return sample(rank, sum(counts(rank)) + 2, 3)

    arrived = [tokens(rank)[:-2].split(counts(rank))[me.rank] for rank in range(me.size)]
    expected = torch.cat([*arrived, torch.ones(1, 3)])
    output = me.put(torch.ones(3, len(expected))).t()
    sent = me.put(torch.tensor(counts(me.rank)))
    received = torch.zeros_like(sent)
    input = me.put(tokens(me.rank))
    finish(accl.torch.all_to_all_counted(output, input, received, sent, async_op=async_op))
    same(output, expected)
    assert received.tolist() == counts(me.rank)


@both_modes
@on_ranks
def test_uneven_all_gather(me, async_op):
    expected = [sample(rank, 3 * rank, 2) for rank in range(me.size)]
    for in_place in (False, True):
        outputs = [me.blank(*block.shape) for block in expected]
        mine = outputs[me.rank].copy_(expected[me.rank]) if in_place else me.put(expected[me.rank])
        finish(dist.all_gather(outputs, mine, async_op=async_op))
        same(outputs, expected)


@both_modes
@on_ranks
def test_reduce_scatter(me, async_op):
    mine = sample(me.rank, me.size, 11)
    expected = sum(me.each(sample, me.size, 11))[me.rank]
    output = me.blank(11)
    finish(dist.reduce_scatter(output, [me.put(row) for row in mine], async_op=async_op))
    same(output, expected)

    output = me.blank(11)
    finish(dist.reduce_scatter_tensor(output, me.put(mine).view(-1), async_op=async_op))
    same(output, expected)

    whole = me.put(mine)
    finish(dist.reduce_scatter_tensor(whole[me.rank], whole.view(-1), async_op=async_op))
    same(whole[me.rank], expected)


@both_modes
@on_ranks
def test_uneven_reduce_scatter(me, async_op):
    sizes = [5 * rank for rank in range(me.size)]
    expected = sum(me.each(sample, sum(sizes))).split(sizes)[me.rank]
    for in_place in (False, True):
        blocks = list(me.put(sample(me.rank, sum(sizes))).split(sizes))
        output = blocks[me.rank] if in_place else me.blank(sizes[me.rank])
        finish(dist.reduce_scatter(output, blocks, async_op=async_op))
        same(output, expected)


@both_modes
@on_ranks
def test_gather_and_scatter(me, async_op):
    root = 1
    outputs = [me.blank(37) for _ in range(me.size)] if me.rank == root else None
    finish(dist.gather(me.put(sample(me.rank)), outputs, root, async_op=async_op))
    if outputs:
        same(outputs, me.each(sample))

    output = me.blank(37)
    finish(dist.scatter(output, outputs, root, async_op=async_op))
    same(output, sample(me.rank))


@both_modes
@on_ranks
def test_all_to_all(me, async_op):
    output = me.blank(me.size, 4)
    finish(dist.all_to_all_single(output, me.put(sample(me.rank, me.size, 4)), async_op=async_op))
    same(output, torch.stack([rows[me.rank] for rows in me.each(sample, me.size, 4)]))

    def block(source, target):  # Some are empty.
        return sample(10 * source + target, (source + 2 * target) % 4, 3)

    sent = [block(me.rank, target) for target in range(me.size)]
    expected = me.each(block, me.rank)
    outputs = [me.blank(*rows.shape) for rows in expected]
    finish(dist.all_to_all(outputs, [me.put(rows) for rows in sent], async_op=async_op))
    same(outputs, expected)

    output = me.blank(*torch.cat(expected).shape)
    splits = [len(rows) for rows in expected], [len(rows) for rows in sent]
    finish(dist.all_to_all_single(output, me.put(torch.cat(sent)), *splits, async_op=async_op))
    same(output, torch.cat(expected))


@both_modes
@on_ranks
def test_coalesced_collectives(me, async_op):
    counts = [3, 1000]
    sums = [sum(me.each(sample, me.size * count)) for count in counts]
    for device in (None, me.device):
        tensors = [me.put(sample(me.rank, me.size * count)) for count in counts]
        blocks = [me.blank(count) for count in counts]
        wholes = [me.blank(me.size * count) for count in counts]
        for collective, arguments in [
            (dist.reduce_scatter_tensor, zip(blocks, tensors, strict=True)),
            (dist.all_gather_into_tensor, zip(wholes, blocks, strict=True)),
            (dist.all_reduce, zip(tensors)),
        ]:
            with dist._coalescing_manager(device=device, async_ops=async_op) as manager:
                for some in arguments:
                    collective(*some)
            manager.wait()
        same(wholes, sums)
        same(tensors, sums)


@on_ranks
def test_deprecated_coalesced_forms(me):
    inputs = [me.put(sample(me.rank, 2)), me.put(sample(me.rank, 3, 3))]
    outputs = [[me.blank(2), me.blank(3, 3)] for _ in range(me.size)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        dist.all_gather_coalesced(outputs, inputs)
        dist.all_reduce_coalesced(inputs, async_op=True).wait()
    same(outputs, [[sample(rank, 2), sample(rank, 3, 3)] for rank in range(me.size)])
    same(inputs, [sum(me.each(sample, 2)), sum(me.each(sample, 3, 3))])


@on_ranks
def test_functional_collectives(me):
    world = dist.group.WORLD
    everyone = me.each(sample, 2 * me.size)
    mine = me.put(everyone[me.rank])
    share = slice(2 * me.rank, 2 * me.rank + 2)
    for result, expected in [
        (functional.all_reduce(mine, "sum", world), sum(everyone)),
        (functional.all_gather_tensor(mine, 0, world), torch.cat(everyone)),
        (functional.reduce_scatter_tensor(mine, "avg", 0, world), sum(everyone)[share] / me.size),
        (functional.broadcast(mine, 1, world), everyone[1]),
        (
            functional.all_to_all_single(mine, None, None, world),
            torch.cat([tensor[share] for tensor in everyone]),
        ),
    ]:
        same(result + 0, expected)  # The first use waits.


@on_ranks
def test_object_collectives(me):
    def note(rank):
        return {"rank": rank, "text": "x" * 100 * rank}

    gathered = [None] * me.size
    dist.all_gather_object(gathered, note(me.rank))
    assert gathered == me.each(note), gathered

    objects = [note(me.rank)]
    dist.broadcast_object_list(objects, src=1, device=me.device)
    assert objects == [note(1)], objects

    dist.scatter_object_list(objects, gathered, src=0)
    assert objects == [note(me.rank)], objects

    at_root = [None] * me.size if me.rank == 0 else None
    dist.gather_object(note(me.rank), at_root, dst=0)
    if me.rank == 0:
        assert at_root == me.each(note), at_root
        dist.send_object_list([note(7)], dst=1)
    elif me.rank == 1:
        assert dist.recv_object_list(objects, src=0) == 0
        assert objects == [note(7)], objects


@both_modes
@on_ranks
def test_sparse_all_reduce(me, async_op):
    def dense(rank):  # Rank 0 has no entries.
        return sample(rank, 9, 2) * (torch.arange(9) % 4 < rank).unsqueeze(1)

    tensor = me.put(dense(me.rank).to_sparse(1))
    finish(dist.all_reduce(tensor, async_op=async_op))
    same(tensor.to_dense(), sum(me.each(dense)))
