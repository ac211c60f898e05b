"""PowerSGD by settings alone."""

import random
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from ddp_probe import SHAPES, Probe, gradients_of, group_with, mean_of, reduce, wrap
from torch_ranks import cpu_only, on_ranks, same, sample

MATRICES = [(40, 30), (50, 20), (33, 31), (40, 30)]


def powersgd(me, method="powersgd", rank=1, start=2, **options):
    settings = {"ACCL_POWERSGD_RANK": str(rank), "ACCL_POWERSGD_START": str(start)}
    return group_with(me, ACCL_COMPRESSION=method, **settings, **options)


def of_rank_one(rank, step):
    """Their mean has rank one too, so PowerSGD loses nothing."""
    return [
        torch.outer(sample(rank + step, rows), sample(step, columns)) / 400
        for rows, columns in MATRICES
    ]


@pytest.mark.parametrize("rank", [1, 3])
@on_ranks
def test_it_matches_torchs_hook(me, rank):
    def in_order(state, bucket):
        future = powerSGD_hook.powerSGD_hook(state, bucket)
        future.wait()
        return future

    shapes = [shape for shape in SHAPES if shape]  # Torch's hook fails on a scalar.
    reference = wrap(me, None, Probe(shapes))
    reference.register_comm_hook(powerSGD_hook.PowerSGDState(None, rank, 3), in_order)
    with powersgd(me, rank=rank, start=3) as group:
        model = wrap(me, group, Probe(shapes))
        for step in range(6):
            gradients = gradients_of(me.rank, step, shapes)
            with mock.patch("torch.cuda.is_available", lambda: me.device.type == "cuda"):
                expected = reduce(reference, gradients)
            found = reduce(model, gradients)
            torch.testing.assert_close(found, expected, rtol=0, atol=0.05)
            assert torch.linalg.matrix_rank(found[0], rtol=1e-4) == (30 if step < 3 else rank)


@pytest.mark.parametrize("cast", ["fp16", "bf16"])
@on_ranks
def test_a_stacked_cast_rounds_the_factors(me, cast):
    with powersgd(me, f"powersgd+{cast}") as group:
        model = wrap(me, group, Probe(MATRICES))
        for step in range(3):
            found = reduce(model, of_rank_one(me.rank, step))
            for ours, mean in zip(found, mean_of(me.each(of_rank_one, step)), strict=True):
                error = (ours - mean).norm() / mean.norm()
                assert (1e-5 < error < 2e-3) if cast == "fp16" else (2e-4 < error < 2e-2)
        assert torch.linalg.matrix_rank(found[0], rtol=1e-6) == 1


@pytest.mark.parametrize("method", ["powersgd", "batched_powersgd"])
@on_ranks
def test_many_buckets_on_ranks_out_of_step(me, method):
    """What it holds back it sends later, so the sum over the steps comes out right."""
    delays = random.Random(me.rank)
    with powersgd(me, method, rank=4) as group:
        model = wrap(me, group, find_unused_parameters=True, bucket_cap_mb=0.001)
        assert len(model.reducer._get_zeros_like_grad_buckets()) >= 6
        for weight in model.parameters():
            weight.register_hook(lambda _: time.sleep(delays.random() / 2000))
        sent = [gradients_of(me.rank, step) for step in range(4)]
        sent += [[0 * gradient for gradient in sent[0]]] * 24
        found = [reduce(model, gradients) for gradients in sent]
        truths = [mean_of(me.each(gradients_of, step)) for step in range(4)]
        same(found[1], truths[1])
        assert not torch.allclose(found[2][0], truths[2][0], atol=10)
        torch.testing.assert_close(mean_of(found, 1), mean_of(truths, 1), rtol=0, atol=0.5)


@on_ranks
def test_a_zero_gradient_does_no_lasting_harm(me):
    with powersgd(me) as group:
        model = wrap(me, group, Probe(MATRICES))
        torch.manual_seed(me.rank)
        generator = torch.cuda if me.device.type == "cuda" else torch
        before = generator.get_rng_state()
        for step in range(6):
            scale = 0 if step in (2, 3) else 1
            found = reduce(model, [scale * gradient for gradient in of_rank_one(me.rank, step)])
            if step < 5:  # From then on, what the ranks did not share comes back as error.
                expected = mean_of(me.each(of_rank_one, step))
                torch.testing.assert_close(found, [scale * mean for mean in expected])
        same(generator.get_rng_state(), before)  # Or all ranks would draw the same dropout.


@on_ranks
def test_join_once_it_has_begun(me):
    with powersgd(me) as group:
        model = wrap(me, group, Probe(MATRICES))
        with model.join(divide_by_initial_world_size=False):
            for step in range(5 if me.rank == 0 else 1):
                found = reduce(model, of_rank_one(me.rank, step))
                if step > 0:
                    torch.testing.assert_close(found, of_rank_one(0, step), rtol=0, atol=1e-3)


@cpu_only
@pytest.mark.parametrize("method", ["powersgd", "batched_powersgd"])
@on_ranks
def test_buckets_that_it_cannot_take_go_whole(me, method):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(me.size, 30, sparse=True)
            self.halves = nn.Parameter(torch.zeros(30, 30, dtype=torch.float16))
            self.tiny = nn.Parameter(torch.zeros(3))

        def forward(self, gradient):
            row = self.table(torch.tensor([me.rank]))
            return row.sum() + (self.halves * gradient).sum() + self.tiny.sum() * me.rank

    with powersgd(me, method, rank=2) as group:
        model = wrap(me, group, Mixed())
        for _ in range(4):
            halves, tiny, table = reduce(model, sample(me.rank, 30, 30).half())
            same(halves, sum(me.each(sample, 30, 30)).half() / me.size)
            same(tiny, torch.full((3,), (me.size - 1) / 2))
            same(table.to_dense(), torch.full((me.size, 30), 1 / me.size))
    dist.barrier()


def train_scaled(me, models, batches, **scaling):
    """The unscaled gradients of the steps that were taken. A batch is a list of backward passes."""
    weights = [weight for model in models for weight in model.parameters()]
    optimizer = torch.optim.SGD(weights, lr=0)
    scaler = torch.amp.GradScaler(me.device.type, **scaling)
    taken = []
    optimizer.register_step_pre_hook(lambda *_: taken.append([w.grad.clone() for w in weights]))
    for batch in batches:
        for inputs in batch:
            losses = (model(given) for model, given in zip(models, inputs, strict=True))
            scaler.scale(sum(losses)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return taken


@pytest.mark.parametrize("method", ["powersgd", "batched_powersgd"])
@on_ranks
def test_a_skipped_step_leaves_no_trace_and_a_new_scale_changes_nothing(me, method):
    def backward_pass(seed, factor=1):
        return [[factor * g for g in gradients_of(me.rank, seed + k, MATRICES)] for k in (0, 50)]

    def spoilt(model, parameter):
        """Large everywhere, and infinite in one bucket of one model, in the second pass only."""
        batch = [backward_pass(98, 1000), backward_pass(99, 1000)]
        if me.rank == 0:
            batch[1][model][parameter][0, 0] = torch.inf
        return batch

    good = [[backward_pass(2 * step), backward_pass(2 * step + 1)] for step in range(7)]
    mixed = [*good[:3], spoilt(0, 0), good[3], spoilt(1, 3), spoilt(0, 2), *good[4:]]
    with powersgd(me, method) as group:

        def train(batches, **scaling):
            models = [wrap(me, group, Probe(MATRICES)) for _ in range(2)]
            return train_scaled(me, models, batches, **scaling)

        expected = train(good, enabled=False)
        torch.testing.assert_close(train(good, growth_interval=2), expected, rtol=0, atol=0.05)
        torch.testing.assert_close(train(mixed), expected, rtol=0, atol=0.05)


@on_ranks
def test_a_rank_that_has_joined_follows_the_others_scale(me):
    batches = [[[gradients_of(me.rank, step, MATRICES)]] for step in range(4 if me.rank else 8)]
    with powersgd(me) as group:

        def train(**scaling):
            model = wrap(me, group, Probe(MATRICES))
            with model.join():
                return train_scaled(me, [model], batches, **scaling)

        torch.testing.assert_close(
            train(growth_interval=1), train(enabled=False), rtol=0, atol=0.05
        )


@on_ranks
def test_without_a_scaler_an_overflow_drops_the_error_of_every_bucket(me):
    with powersgd(me) as group:
        model = wrap(me, group, Probe(MATRICES))
        for step in range(4):
            reduce(model, gradients_of(me.rank, step, MATRICES))
        spoilt = [1000 * gradient for gradient in gradients_of(me.rank, 4, MATRICES)]
        spoilt[1][0, 0] = torch.inf
        reduce(model, spoilt)
        found = reduce(model, of_rank_one(me.rank, 5))
        torch.testing.assert_close(found, mean_of(me.each(of_rank_one, 5)), rtol=0, atol=1e-3)


@pytest.mark.parametrize("method", ["powersgd", "batched_powersgd"])
@on_ranks
def test_an_unused_parameter_keeps_its_error(me, method):
    with powersgd(me, method, rank=4) as group:
        model = wrap(me, group, Probe(MATRICES), find_unused_parameters=True, bucket_cap_mb=0.008)
        sent = [gradients_of(me.rank, step, MATRICES) for step in range(4)]
        zeros = [0 * gradient for gradient in sent[0]]
        sent += [[None, *zeros[1:]]] * 4 + [zeros] * 30
        found = [reduce(model, gradients) for gradients in sent]
        truths = [mean_of(me.each(gradients_of, step, MATRICES)) for step in range(4)]
        torch.testing.assert_close(mean_of(found, 1), mean_of(truths, 1), rtol=0, atol=0.5)
