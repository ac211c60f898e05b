"""Compression and autotuning together, in ordinary training loops that know nothing of them."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import accl.torch
from accl.torch import autotuner
from ddp_probe import group_with, printing
from ranks import Ranks
from torch_ranks import LOOPBACK, TIMEOUT, Rank, cpu_only, on_ranks, sample


class Network(nn.Module):
    def __init__(self, recompute=False):
        super().__init__()
        torch.manual_seed(0)
        self.recompute = recompute
        self.front = nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
        self.back = nn.Sequential(nn.Linear(72, 256), nn.Tanh(), nn.Linear(256, 128))

    def forward(self, images):
        hidden = self.front(images).flatten(1)
        if self.recompute:
            return checkpoint(self.back, hidden, use_reentrant=True)
        return self.back(hidden)


def learn(model, images):
    model(images).square().mean().backward()


def worst_error(me, model, reference, steps, run=learn):
    """Of any step's gradients, against one process that sees every rank's batch."""
    worst = 0.0
    for step in range(steps):
        batches = [me.put(sample(10 * step + rank, 2, 3, 5, 5) / 20) for rank in range(me.size)]
        run(model, batches[me.rank])
        learn(reference, torch.cat(batches))
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            worst = max(worst, float((ours.grad - theirs.grad).norm() / theirs.grad.norm()))
        model.zero_grad()
        reference.zero_grad()
    return worst


def pair(me, group, **options):
    network = Network(**options).to(me.device)
    return DistributedDataParallel(copy.deepcopy(network), process_group=group), network


def gloo_job(me):
    dist.init_process_group("gloo", timeout=TIMEOUT)
    me = Rank(me.rank, me.size, torch.device("cpu"))
    model, reference = pair(me, None, recompute=True)
    return worst_error(me, model, reference, 20), accl.torch.autotune_status(model).steps


@pytest.mark.slow
def test_a_job_that_asks_for_gloo():
    settings = {"ACCL_ENABLE": "1", "ACCL_COMPRESSION": " BF16", "ACCL_AUTOTUNE": "on"}
    debugging = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}  # Torch then wraps the backend.
    with Ranks(2, {**LOOPBACK, **settings, **debugging, "ACCL_TRANSPORT": "tcp"}) as ranks:
        for error, steps in ranks.run(gloo_job):
            assert 1e-4 < error < 2e-2 and steps >= 10


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bf16", "powersgd"])
@on_ranks
def test_torch_compile(me, method):
    with (
        group_with(me, ACCL_COMPRESSION=method, ACCL_AUTOTUNE="1") as group,
        torch.backends.cudnn.flags(enabled=False),  # It would round to TF32.
    ):
        model, reference = pair(me, group)
        compiled = torch.compile(model, backend="eager")
        errors = [
            worst_error(me, compiled, reference, 6),
            worst_error(me, model, reference, 6, torch.compile(learn, backend="eager")),
        ]
        assert accl.torch.autotune_status(compiled).steps >= 6
        low, high = (1e-4, 2e-2) if method == "bf16" else (0, 1e-4)  # PowerSGD has not begun.
        assert all(low <= error < high for error in errors), errors
    torch.compiler.reset()


@cpu_only
@on_ranks
def test_a_model_keeps_its_compression_in_a_new_group(me):
    with group_with(me, ACCL_COMPRESSION="bf16", ACCL_AUTOTUNE="1") as first:
        model, reference = pair(me, first)
        worst_error(me, model, reference, 7)
        with group_with(me) as second, printing(me, "was given another process group"):
            model._update_process_group(second)
            calls = first._get_backend(me.device)._get_sequence_number_for_group
            before = calls()
            assert 1e-4 < worst_error(me, model, reference, 3) < 2e-2
            assert calls() == before


@cpu_only
@on_ranks
def test_powersgd_ends_in_a_group_that_is_not_ours(me):
    with group_with(me, ACCL_COMPRESSION="powersgd", ACCL_POWERSGD_START="2") as first:
        model, reference = pair(me, first)
        assert worst_error(me, model, reference, 4) > 1e-2
        gloo = dist.new_group(backend="gloo", timeout=TIMEOUT)
        with printing(me, "its process group is not ACCL's"):
            model._update_process_group(gloo)
    assert worst_error(me, model, reference, 2) < 1e-4
    dist.destroy_process_group(gloo)


@cpu_only
@on_ranks
def test_an_error_in_the_tuner_reaches_the_caller(me):
    with group_with(me, ACCL_AUTOTUNE="1") as group:
        model, reference = pair(me, group)
        interrupt = mock.patch.object(autotuner.Tuner, "_take_turn", side_effect=KeyboardInterrupt)
        with interrupt, pytest.raises(KeyboardInterrupt):
            worst_error(me, model, reference, 1)
