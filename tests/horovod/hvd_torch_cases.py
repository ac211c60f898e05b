"""Each rank runs each case. References are computed from all ranks' seeded inputs."""

import copy
import functools
import gc
import threading
import time
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import accl
import accl.horovod.torch as hvd
from accl.horovod._engine import executor, negotiation
from accl.horovod.torch._memory import HOST


def values(rank, shape, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 5, shape, generator=generator).to(device, dtype)


def everyones(me, shape, device, dtype=torch.float32):
    return torch.stack([values(rank, shape, device, dtype) for rank in range(me.size)])


def network(device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 2)).to(
        device
    )


def loss_of(model, rank, step, device):
    return model(values(rank + 10 * step, (5, 4), device)).square().mean()


def distribute(optimizer, model, **options):
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)


def assert_same_parameters(model, reference, tolerance=1e-5):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def calls_made():
    """The number of allreduces and of broadcasts, rounds included."""
    rows = accl.stats()["calls"]
    return [
        sum(row["calls"] for row in rows if row["operation"] == name)
        for name in ("all_reduce", "broadcast")
    ]


def case_places(me, device):
    assert (hvd.rank(), hvd.size()) == (hvd.local_rank(), hvd.local_size()) == (me.rank, me.size)
    assert (hvd.cross_rank(), hvd.cross_size(), hvd.is_homogeneous()) == (0, 1, True)
    assert not (hvd.nccl_built() or hvd.mpi_built() or hvd.gloo_built())


def case_reductions(me, device):
    references = {
        hvd.Sum: torch.sum,
        hvd.Min: torch.amin,
        hvd.Max: torch.amax,
        hvd.Product: torch.prod,
    }
    references[hvd.Average] = lambda every, axis: every.sum(axis) / me.size
    for dtype in (torch.uint8, torch.int64, torch.bfloat16, torch.float16, torch.float64):
        shapes = [(), (0, 3), (2, 3), (300, 500)]
        mine = [values(me.rank, shape, device, dtype) for shape in shapes]
        for op, reference in references.items():
            for shape, result in zip(shapes, hvd.grouped_allreduce(mine, op=op), strict=True):
                assert_close(result, reference(everyones(me, shape, device).double(), 0).to(dtype))
        assert_close(mine, [values(me.rank, shape, device, dtype) for shape in shapes])


def case_factors(me, device):
    for dtype in (torch.int32, torch.float16, torch.float32):
        every = everyones(me, (9,), device, dtype)
        expected = ((every * 1.5).to(dtype).sum(0) * 0.5).to(dtype)
        options = {"op": hvd.Sum, "prescale_factor": 1.5, "postscale_factor": 0.5}
        assert_close(hvd.allreduce(every[me.rank], **options), expected)
        assert_close(
            hvd.reducescatter(every[me.rank], **options), expected.tensor_split(me.size)[me.rank]
        )
        assert_close(every, everyones(me, (9,), device, dtype))


def case_strided_and_in_place(me, device):
    for rows in (4, 700):
        every = everyones(me, (rows, 200), device)
        whole = every[me.rank].clone()
        view = whole.t()[::2]
        assert hvd.allreduce_(view, op=hvd.Sum) is view
        assert_close(whole[:, ::2], every.sum(0)[:, ::2])
        assert_close(whole[:, 1::2], every[me.rank][:, 1::2])
        assert_close(hvd.broadcast(every[me.rank].t(), 1), every[1].t())
    with torch.inference_mode():
        pair = [torch.ones(2, device=device), torch.ones(3, device=device)]
        assert hvd.grouped_allreduce_(pair, op=hvd.Sum)[1].tolist() == [me.size] * 3


def case_adasum(me, device):
    def combine(vectors):
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=False)
            merged = [
                a * (1 - a @ b / (2 * a @ a)) + b * (1 - a @ b / (2 * b @ b)) for a, b in pairs
            ]
            vectors = merged + vectors[2 * len(merged) :]
        return vectors[0]

    every = [everyones(me, (length,), device) - 2.5 for length in (1, 7, 70000)]
    results = hvd.grouped_allreduce([one[me.rank] for one in every], op=hvd.Adasum)
    assert_close(results, [combine(list(one.double())).float() for one in every])
    orthogonal = torch.eye(me.size, device=device, dtype=torch.float16)[me.rank] * 1000
    assert hvd.allreduce(orthogonal, op=hvd.Adasum).tolist() == [1000] * me.size
    assert hvd.allreduce(orthogonal * 0, op=hvd.Adasum).tolist() == [0] * me.size


def case_uneven_calls(me, device):
    for extra in (0, 1):  # The second time, from the cache.
        parts = [values(rank, (rank + extra, 2), device) for rank in range(me.size)]
        assert_close(hvd.allgather(parts[me.rank], "rows"), torch.cat(parts))
    assert hvd.allgather(torch.tensor(me.rank, device=device)).tolist() == list(range(me.size))

    splits = [me.rank + peer for peer in range(me.size)]
    sent = [10 * me.rank + peer for peer in range(me.size) for _ in range(me.rank + peer)]
    output, received = hvd.alltoall(torch.tensor(sent, device=device), splits)
    assert received.tolist() == splits
    assert output.tolist() == [
        10 * peer + me.rank for peer in range(me.size) for _ in range(me.rank + peer)
    ]

    for rows in (1, 7):
        every = everyones(me, (rows, 2), device)
        assert_close(
            hvd.reducescatter(every[me.rank]), every.mean(0).tensor_split(me.size)[me.rank]
        )


def case_objects(me, device):
    assert hvd.broadcast_object({"rank": me.rank} if me.rank else None, 1) == {"rank": 1}
    assert hvd.allgather_object("x" * me.rank) == ["x" * rank for rank in range(me.size)]
    with pytest.raises(accl.Error, match="cannot be pickled"):
        hvd.broadcast_object(lambda: 0, 1)


def case_gradients(me, device):
    """Against autograd on all ranks' inputs, with Horovod's factors."""
    size = me.size
    cases = [
        (hvd.allreduce, lambda x, r: x.mean(0), 1),
        (
            functools.partial(hvd.allreduce, op=hvd.Sum, prescale_factor=2),
            lambda x, r: 2 * x.sum(0),
            1,
        ),
        (functools.partial(hvd.allreduce, op=hvd.Max), lambda x, r: x.amax(0), 1),
        (
            functools.partial(hvd.allreduce, op=hvd.Min, prescale_factor=-1),
            lambda x, r: (-x).amin(0),
            1,
        ),
        (functools.partial(hvd.allreduce, op=hvd.Product), lambda x, r: x.prod(0), 1),
        (hvd.allgather, lambda x, r: x.flatten(0, 1), 1 / size),
        (functools.partial(hvd.broadcast, root_rank=1), lambda x, r: x[1], 1 / size),
        (hvd.alltoall, lambda x, r: torch.cat([one.chunk(size)[r] for one in x]), 1),
        (hvd.reducescatter, lambda x, r: x.mean(0).chunk(size)[r], size),
    ]
    for call, reference, factor in cases:
        every = (everyones(me, (6, 3), device) - 1).requires_grad_()
        outputs = [reference(every, rank) for rank in range(size)]
        weights = everyones(me, outputs[0].shape, device)
        (torch.stack(outputs) * weights).sum().backward()
        mine = every[me.rank].detach().requires_grad_()
        (call(mine) * weights[me.rank]).sum().backward()
        assert_close(mine.grad, every.grad[me.rank] * factor)


def case_any_order_is_fused_and_cached(me, device):
    def step():
        order = torch.randperm(200, generator=torch.Generator().manual_seed(me.rank)).tolist()
        tensors = {number: torch.full((3,), number + me.rank, device=device) for number in order}
        handles = {
            key: hvd.allreduce_async(one, name=f"t{key}", op=hvd.Max)
            for key, one in tensors.items()
        }
        results = torch.stack([hvd.synchronize(handles[number]) for number in range(200)])
        assert results[:, 0].tolist() == list(range(me.size - 1, me.size + 199))

    step()
    hvd.barrier()
    before = calls_made()
    step()
    hvd.barrier()
    allreduces, broadcasts = (now - then for now, then in zip(calls_made(), before, strict=True))
    assert allreduces < 150
    assert broadcasts == 0  # Which is how names travel.
    hvd.barrier()


def case_full_cache(me, device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(negotiation, "MOST_ENTRIES", 4)
        hvd.barrier()
        one = torch.ones(1, device=device)
        early = hvd.allreduce_async(one, name="early", op=hvd.Sum) if me.rank == 0 else None
        for number in range(20):
            assert hvd.allreduce(one * number, name=f"once{number}").item() == number
        early = early or hvd.allreduce_async(one, name="early", op=hvd.Sum)
        assert hvd.synchronize(early).item() == me.size
        hvd.barrier()


def case_poll(me, device):
    one = torch.ones(1, device=device)
    handle = hvd.allreduce_async(one, name="polled") if me.rank == 0 else None
    if handle:
        assert not hvd.poll(handle)
        with pytest.raises(ValueError, match="'polled' is still pending"):
            hvd.allreduce_async(one, name="polled")
    hvd.barrier()
    handle = handle or hvd.allreduce_async(one, name="polled")
    while not hvd.poll(handle):
        time.sleep(0.001)
    assert hvd.synchronize(handle).item() == 1


def case_disagreements_fail_only_their_call(me, device):
    odd = me.rank == 1
    one = torch.ones(2, 3, device=device)
    hvd.allreduce(one), hvd.allreduce(one.t())  # Both are in the cache.
    calls = {
        r"rank 1 passed float32\[3, 2\].* float32\[2, 3\]": lambda: hvd.allreduce(
            one.t() if odd else one
        ),
        "'x': rank 1 passed int32": lambda: hvd.allgather(one.int() if odd else one, "x"),
        "op=Sum, .*but .*op=Average": lambda: hvd.allreduce(one, op=hvd.Sum if odd else None),
        "root_rank=1, .*but .*root_rank=0": lambda: hvd.broadcast(one, int(odd)),
        "but": lambda: hvd.grouped_allreduce([one] * (1 + odd)),
    }
    for message, call in calls.items():
        with pytest.raises(hvd.HorovodInternalError, match=message) as caught:
            call()
        assert caught.value.ranks == (1,)
    with pytest.raises(ValueError if odd else hvd.HorovodInternalError, match="not a list"):
        hvd.allreduce([1] if odd else one)
    assert hvd.allreduce(one * me.rank, op=hvd.Max)[0, 0] == me.size - 1


def case_bad_arguments(me, device):
    one = torch.ones(7, device=device)
    calls = {
        "op must be one of": lambda: hvd.allreduce(one, op="sum"),
        "Average has no meaning for bool": lambda: hvd.allreduce(one.bool()),
        "root_rank 9 is not among": lambda: hvd.broadcast(one, 9),
        "7 rows do not divide": lambda: hvd.alltoall(one),
        "do not share 7 rows": lambda: hvd.alltoall(one, [1] * me.size),
        "no first axis": lambda: hvd.reducescatter(one[0]),
        "sparse_allreduce_async": lambda: hvd.allreduce(one.to_sparse()),
        "expanded": lambda: hvd.allreduce_(one.expand(2, 7)),
        "has not been added": lambda: hvd.barrier(hvd.ProcessSet([0])),
        "distinct ranks": lambda: hvd.add_process_set([0, 9]),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert_close(hvd.allreduce(one), one)


def case_join(me, device):
    hvd.allreduce(torch.ones(1, device=device))
    value = torch.full((2,), me.rank + 1.0, device=device)
    for step in range(me.rank):
        left = torch.arange(step + 1, me.size) + 1.0
        assert_close(hvd.allreduce(value)[0].cpu(), left.sum() / me.size)
        assert hvd.allreduce(value.int(), op=hvd.Min)[0] == left.min()
        assert hvd.allreduce(value, op=hvd.Product, prescale_factor=2)[0] == (2 * left).prod()
        with pytest.raises(hvd.HorovodInternalError, match=r"ranks? 0.* called hvd.join"):
            hvd.allgather(value)
    assert hvd.join() == me.size - 1
    assert hvd.allreduce(value, op=hvd.Max)[0] == me.size


def case_process_sets(me, device):
    first, rest = hvd.add_process_set([0]), hvd.add_process_set(range(1, me.size))
    mine, other = (rest, first) if me.rank else (first, rest)
    value = torch.tensor([me.rank], device=device)
    assert (mine.rank(), mine.included(), other.included()) == (max(0, me.rank - 1), True, False)
    assert hvd.allgather(value, process_set=mine).tolist() == mine.ranks
    assert hvd.broadcast(value, mine.ranks[-1], process_set=mine) == mine.ranks[-1]
    with pytest.raises(ValueError, match=f"rank {me.rank} is not in"):
        hvd.allreduce(value, process_set=other)
    with pytest.raises(ValueError, match="already"):
        hvd.add_process_set([0])
    assert hvd.remove_process_set(first) and hvd.remove_process_set(rest)
    assert first.process_set_id is None
    with pytest.raises(ValueError, match=r"process_sets\[1\] is a duplicate"):
        hvd.init(process_sets=[first, hvd.ProcessSet([0])])
    assert first.size() == 1 and hvd.remove_process_set(first)


def case_optimizer(me, device):
    choices = [
        ({}, 1e-5),
        ({"op": hvd.Sum, "groups": 2}, 1e-5),
        ({"backward_passes_per_step": 2, "gradient_predivide_factor": 4}, 1e-5),
        ({"compression": hvd.Compression.fp16}, 1e-3),
    ]
    for options, tolerance in choices:
        model, reference = network(device, seed=me.rank), network(device)
        hvd.broadcast_parameters(model.state_dict(), 0)
        plain = torch.optim.SGD(reference.parameters(), 0.01, momentum=0.9)
        optimizer = distribute(
            torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), model, **options
        )
        assert isinstance(optimizer, torch.optim.SGD)
        passes = options.get("backward_passes_per_step", 1)
        for step in range(3 * passes):
            loss_of(model, me.rank, step, device).backward()
            total = sum(loss_of(reference, rank, step, device) for rank in range(me.size))
            (total if "op" in options else total / me.size).backward()
            if (step + 1) % passes == 0:
                for one in (optimizer, plain):
                    one.step()
                    one.zero_grad()
        assert_same_parameters(model, reference, tolerance)


def case_reduction_runs_before_step(me, device):
    model, reference = network(device), network(device)
    optimizer = distribute(torch.optim.SGD(model.parameters(), 0.01), model)
    (sum(loss_of(reference, rank, 0, device) for rank in range(me.size)) / me.size).backward()
    loss_of(model, me.rank, 0, device).backward()
    deadline = time.monotonic() + 20
    while not torch.allclose(model[3].weight.grad, reference[3].weight.grad, atol=1e-5):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    optimizer.step()


def case_clipping_and_misuse(me, device):
    model = network(device)
    optimizer = distribute(torch.optim.SGD(model.parameters(), 0.01), model)
    loss_of(model, me.rank, 0, device).backward()
    with pytest.raises(AssertionError, match="zero_grad"):
        optimizer.zero_grad()
    with pytest.raises(AssertionError, match="backward_passes_per_step=1"):
        (model[3].bias * 0).sum().backward()
    optimizer.load_state_dict(optimizer.state_dict())

    optimizer.zero_grad()
    loss_of(model, me.rank, 0, device).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with pytest.raises(AssertionError, match="changed while it was being reduced"):
        optimizer.step()

    optimizer.zero_grad()
    loss_of(model, me.rank, 0, device).backward()
    optimizer.synchronize()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with optimizer.skip_synchronize(), warnings.catch_warnings():
        warnings.simplefilter("error")
        optimizer.step()
    assert_close(model[0].weight, hvd.broadcast(model[0].weight, 0), atol=0, rtol=0)


def case_grad_scaler(me, device):
    weight = nn.Parameter(torch.zeros(1, device=device))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum)
    scaler = torch.amp.GradScaler(device)
    for factor in (1, float("inf") if me.rank else 1, 1):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), scaler.get_scale()) == (-2 * me.size, 2**15)


def case_adasum_skips_a_step_on_all_ranks(me, device):
    for fused in (False, True):
        weight = nn.Parameter(torch.zeros(1, device=device))
        optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD([weight], 1, fused=fused), op=hvd.Adasum
        )
        scaler = torch.amp.GradScaler(device)
        for factor in (1, float("inf") if me.rank else 1, 1):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert (weight.item(), scaler.get_scale()) == (-2, 2**15)


def case_gradients_that_are_views_of_one_tensor(me, device):
    for passes in (1, 2):
        weights = [nn.Parameter(torch.zeros(2, device=device)) for _ in range(3)]
        optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(weights, 1), op=hvd.Sum, backward_passes_per_step=passes
        )
        for _ in range(2):
            for _ in range(passes):
                (torch.cat(weights) * values(me.rank, (6,), device)).sum().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        assert_close(torch.cat(weights), -2 * passes * everyones(me, (6,), device).sum(0))


def _summing(weights, **options):
    return hvd.DistributedOptimizer(torch.optim.SGD(weights, 1), op=hvd.Sum, **options)


def case_gradients_in_the_same_memory(me, device):
    count = HOST.fused_below  # Or the engine would sum copies of them.
    own, total = values(me.rank, (2 * count,), device), everyones(me, (2 * count,), device).sum(0)
    for way in ("one pass", "two passes", "two optimizers", "unfrozen", "assigned"):
        weights = [
            nn.Parameter(torch.zeros(count, device=device), way != "unfrozen") for _ in range(4)
        ]
        passes = 2 if way == "two passes" else 1
        parts = [weights[:2], weights[2:]] if way in ("two optimizers", "assigned") else [weights]
        optimizers = [_summing(part, backward_passes_per_step=passes) for part in parts]
        a, b, c, d = (weight.requires_grad_() for weight in weights)
        for _ in range(passes):
            loss = ((torch.cat([a, b]) + torch.cat([c, d])) * own).sum()
            if way == "assigned":
                a.grad, b.grad, c.grad, d.grad = torch.autograd.grad(loss, weights)
            else:
                loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        assert_close(torch.cat(weights), -passes * total.repeat(2), msg=lambda text: way + text)  # noqa: B023


def case_a_gradient_that_the_backward_pass_still_reads(me, device):
    early, late = (nn.Parameter(torch.zeros(4, device=device)) for _ in range(2))
    optimizer = _summing([early, late])
    own, total = values(me.rank, (2, 2), device), everyones(me, (4,), device).sum(0)
    branch = late.view(2, 2) * 2

    @branch.register_hook
    def wait_until_the_early_one_is_reduced(_):
        deadline = time.monotonic() + 20
        while not torch.equal(early.grad, total):
            assert time.monotonic() < deadline
            time.sleep(0.005)

    (branch + early.view(2, 2)).backward(given := own.clone())
    optimizer.step()
    assert_close([early, late, given], [-total, -2 * total, own])


def case_gradients_stay_where_they_are(me, device):
    """Both those that torch has made, and those that the program keeps in one buffer."""
    model = network(device)
    optimizer = distribute(torch.optim.SGD(model.parameters(), 0.01), model)
    places = {}
    for one in model.parameters():
        one.register_hook(lambda gradient, one=one: places.update({one: gradient.data_ptr()}))
    loss_of(model, me.rank, 0, device).backward()
    optimizer.step()
    assert places == {one: one.grad.data_ptr() for one in model.parameters()}

    used, unused = (nn.Parameter(torch.zeros(2, device=device)) for _ in range(2))
    optimizer = _summing([used, unused])
    used.grad, unused.grad = (flat := torch.ones(4, device=device)).split(2)
    used.sum().backward()
    optimizer.step()
    assert flat.tolist() == [2 * me.size] * 2 + [me.size] * 2


def case_two_optimizers_cannot_both_sum_a_gradient(me, device):
    weight = nn.Parameter(torch.zeros(1, device=device))
    first, second = _summing([weight]), _summing([weight])
    with pytest.raises(ValueError, match=r"belongs to two DistributedOptimizers.*op=Sum"):
        (weight * 3).backward()
    first.synchronize()
    assert weight.grad.item() == 3 * me.size
    del second


def case_two_optimizers_with_the_same_names(me, device):
    weights = [nn.Parameter(torch.zeros(1, device=device)) for _ in range(2)]
    optimizers = [hvd.DistributedOptimizer(torch.optim.SGD([one], 1)) for one in weights]
    for place in (1, 0) if me.rank else (0, 1):
        (weights[place] * (1 + 9 * place)).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert [one.item() for one in weights] == [-1, -10]


def case_two_optimizers_of_one_parameter(me, device):
    weight = nn.Parameter(torch.zeros(1, device=device))
    optimizers = [hvd.DistributedOptimizer(torch.optim.SGD([weight], 1)) for _ in range(2)]
    (weight * 3).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert weight.item() == -6


def case_unused_frozen_and_added_parameters(me, device):
    used, frozen, thawed, added = (nn.Parameter(torch.ones(2, device=device)) for _ in range(4))
    thawed.requires_grad_(False)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([used, frozen, thawed], 1, weight_decay=1))
    frozen.requires_grad_(False), thawed.requires_grad_(True)
    optimizer.add_param_group({"params": [added]})
    ((thawed + added).sum() * me.rank + (used.sum() * me.size if me.rank == 1 else 0)).backward()
    optimizer.step()
    mean = (me.size - 1) / 2
    assert [one[0].item() for one in (used, frozen, thawed, added)] == [-1, 1, -mean, -mean]
    del optimizer
    gc.collect()
    for _ in range(2):  # Its hooks have gone with it.
        used.sum().backward()


def case_closures_and_schedulers(me, device):
    model, reference = network(device).double(), network(device).double()
    pairs = [(model, [me.rank]), (reference, range(me.size))]
    for one, ranks in pairs:
        optimizer = torch.optim.LBFGS(one.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        torch.optim.lr_scheduler.StepLR(optimizer, 1)  # It patches `step`.
        optimizer = distribute(optimizer, one) if one is model else optimizer

        def closure(one=one, ranks=ranks, optimizer=optimizer):
            optimizer.zero_grad()
            loss = (
                one(torch.cat([values(rank, (5, 4), device) for rank in ranks]).double())
                .square()
                .mean()
            )
            loss.backward()
            return loss

        optimizer.step(closure)
    assert_same_parameters(model, reference)


def case_sparse_gradients(me, device):
    for sparse_as_dense in (False, True):
        table = nn.Embedding(5, 2, sparse=True, _weight=torch.zeros(5, 2, device=device))
        optimizer = distribute(
            torch.optim.SGD(table.parameters(), me.size), table, sparse_as_dense=sparse_as_dense
        )
        for step in range(2):
            optimizer.zero_grad()
            if step == 0 or me.rank == 0:
                table(torch.tensor([4] + [me.rank] * me.rank, device=device)).sum().backward()
            optimizer.step()
            assert table.weight.grad.is_sparse
        expected = [-rank * (rank < me.size) for rank in range(4)] + [-me.size - 1]
        assert_close(table.weight[:, 0].tolist(), [float(one) for one in expected])


def case_adasum_optimizer(me, device):
    weight = nn.Parameter(torch.zeros(me.size, device=device))
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam([weight], 0.5), op=hvd.Adasum)
    weight[me.rank].backward()
    optimizer.step()
    assert_close(weight.detach().cpu(), torch.full((me.size,), -0.5))  # Orthogonal steps add up.


def case_optimizer_state(me, device):
    model = network(device)
    plain = torch.optim.AdamW(model.parameters(), 0.1 + me.rank)
    if me.rank == 1:  # As if it alone had loaded a checkpoint.
        loss_of(model, 0, 0, device).backward()
        plain.step()
    optimizer, before = distribute(plain, model), copy.deepcopy(model)
    hvd.broadcast_optimizer_state(optimizer, 1)
    assert_same_parameters(model, before, 0)
    assert plain.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] == 1.1
    state = optimizer.state[model[0].weight]
    assert state["step"] == 1 and state["exp_avg"].device.type == device
    assert state["exp_avg"].any()
    assert_close(state["exp_avg"], hvd.broadcast(state["exp_avg"], 1))


def case_sync_batch_norm(me, device):
    for options in ({}, {"affine": False, "momentum": None}):
        ours, theirs = (
            hvd.SyncBatchNorm(3, **options).to(device),
            nn.BatchNorm2d(3, **options).to(device),
        )
        parts = [
            values(rank, (2 * rank, 3, 2, 2), device).add(100).requires_grad_()
            for rank in range(me.size)
        ]
        weights = [values(rank + 5, (2 * rank, 3, 2, 2), device) for rank in range(me.size)]
        mine = parts[me.rank].detach().requires_grad_()
        output, whole = ours(mine), theirs(torch.cat(parts))
        (output * weights[me.rank]).sum().backward()
        (whole * torch.cat(weights)).sum().backward()
        close = functools.partial(assert_close, atol=1e-3, rtol=1e-3)
        close(output, whole.split(list(map(len, parts)))[me.rank])
        close(mine.grad, parts[me.rank].grad)
        close(dict(ours.named_buffers()), dict(theirs.named_buffers()))
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            close(hvd.allreduce(own.grad, op=hvd.Sum), other.grad)


def case_sync_batch_norm_in_evaluation(me, device):
    every = everyones(me, (4, 3), device)
    for options in ({}, {"track_running_stats": False}):
        ours, theirs = (
            kind(3, **options).to(device).eval() for kind in (hvd.SyncBatchNorm, nn.BatchNorm1d)
        )
        assert_close(ours(every[me.rank]), theirs(every.flatten(0, 1)).chunk(me.size)[me.rank])


def launch_in_overlapping_sets(me):
    """Host tensors stand in for a GPU's, on which a launch may wait for every earlier call."""
    gpu, allreduce, launches = threading.Lock(), executor._allreduce, []

    def launch(comm, memory, call, dtype, pieces):
        assert gpu.acquire(timeout=10), "the launches have deadlocked"
        launches.append(pieces[0].request.name)
        for work in allreduce(comm, memory, call, dtype, pieces):
            work.wait()
        gpu.release()
        yield work

    hvd.init()
    pairs = [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
    mine = [one for one in (hvd.global_process_set, *pairs) if one.included()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HOST, "is_streamed", True)
        patch.setattr(executor, "_allreduce", launch)
        for step in range(20):
            handles = {
                one: hvd.allreduce_async(
                    torch.ones(1), name=f"{step} {one.ranks}", op=hvd.Sum, process_set=one
                )
                for one in mine[me.rank :] + mine[: me.rank]
            }
            for one, handle in handles.items():
                assert hvd.synchronize(handle).item() == one.size()
    for one in pairs:
        hvd.remove_process_set(one)
    return launches


def case_streams(me, device):
    """The input is late on a side stream and dropped at once. The result is used on another."""
    streams = torch.get_device_module(device)
    for number in range(6):
        length = 5 << 20 if number % 2 else 100
        with streams.stream(streams.Stream()):
            tensor = torch.zeros(length, device=device)
            if device == "cuda":
                torch.cuda._sleep(20_000_000)
            handle = hvd.allreduce_async(tensor.add_(number), op=hvd.Sum)
            del tensor
            torch.full((length,), -1.0, device=device)
        with streams.stream(streams.Stream()):
            assert (hvd.synchronize(handle) == number * me.size).all()
