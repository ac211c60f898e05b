"""accl.train under DeepSpeed's ZeRO, on two ranks."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import accl
from accl import train
from ranks import Ranks
from tiny_models import Net, batch
from tiny_transformers import language_model, padded

pytestmark = pytest.mark.slow
ROWS = 256


@pytest.fixture(scope="module")
def started():
    ranks = {}
    yield ranks
    for each in ranks.values():
        each.close()


@pytest.fixture
def run(started, device, tmp_path, monkeypatch):
    monkeypatch.undo()  # With the usual environment, ranks are forked, and find the built adapter.
    if device.type not in started or not started[device.type].sound:
        started.pop(device.type, Ranks(0)).close()
        started[device.type] = Ranks(2)
    ranks = started[device.type]
    return lambda case, *args: ranks.run(_run, device, tmp_path, case, *args, timeout=180)


def _run(me, device, cache, case, *args):
    os.environ.update(DS_ACCELERATOR=device.type, LOCAL_RANK="0", ACCL_CACHE_DIR=str(cache))
    import deepspeed

    # On the CPU it would compile an all-reduce of its own.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if not dist.is_initialized():
        del os.environ["ACCL_CACHE_DIR"]
        backend = "accl" if device.type == "cuda" else "gloo"  # NCCL refuses to share a GPU.
        dist.init_process_group(backend, timeout=timedelta(seconds=60))
        os.environ["ACCL_CACHE_DIR"] = str(cache)
    return case(me.rank, device, *args)


def zero(model, optimizer, stage):
    import deepspeed

    sizes = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 10_000)
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **sizes},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def fit(engine, loss_of, steps=6):
    """The losses, and the whole weights at the end."""
    from deepspeed.utils import safe_get_full_fp32_param

    torch.manual_seed(1)
    losses = []
    for step in range(steps):
        engine.backward(loss := loss_of(engine, 2 * step + dist.get_rank()))
        engine.step()
        losses.append(loss.detach())
    return losses, [safe_get_full_fp32_param(weight).clone() for weight in engine.parameters()]


def with_every_part(rank, device, stage):
    def loss_of(model, seed):
        return model(batch(seed, ROWS, device)).square().mean()

    def step():
        loss_of(model, 0).backward()

    model, plain = (Net(2, norm=nn.LayerNorm).to(device) for _ in range(2))
    for block in model.blocks:
        block.slow = True
    assert train.recompute(model, step, train.recompute(model, step).options[-1].peak).blocks
    optimizer = train.fused_optimizer(torch.optim.AdamW(model.parameters()))
    engine = train.compile(zero(model, optimizer, stage), backend="aot_eager")
    theirs = fit(zero(plain, torch.optim.AdamW(plain.parameters()), stage), loss_of)
    torch.testing.assert_close(fit(engine, loss_of), theirs, rtol=1e-4, atol=1e-5)
    assert optimizer.param_groups[0]["fused"]
    status = train.compile_status(engine)
    return list(status.modes.values()), status.reason


@pytest.mark.parametrize("stage", [2, 3])
def test_compile_recompute_and_the_fused_optimizer_train_alike(run, stage):
    for modes, reason in run(with_every_part, stage):
        if stage < 3:
            assert (modes, reason) == (["default"], None)
        else:
            assert not modes and "gathered layer by layer" in reason


def unpadded(rank, device, stage):
    def loss_of(model, seed):
        return model(**padded(device=device, seed=seed)).loss

    def trained(convert):
        model, tokens = convert(language_model().to(device)), []
        table = model.get_input_embeddings()
        table.forward = lambda x: tokens.append(x.numel()) or type(table).forward(table, x)
        engine = zero(model, torch.optim.SGD(model.parameters(), lr=0.1), stage)
        return fit(engine, loss_of, 4), tokens[-1]

    (ours, our_tokens), (theirs, their_tokens) = trained(train.unpad), trained(lambda model: model)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    return our_tokens, their_tokens


@pytest.mark.parametrize("stage", [2, 3])
def test_unpad_trains_alike(run, stage):
    assert run(unpadded, stage) == [(25, 48)] * 2


def refused(rank, device):
    model = Net().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(accl.UnsupportedError, match="keeps master weights itself"):
        train.mixed_precision(zero(model, optimizer, 2), optimizer)
    model = Net().to(device)
    with pytest.raises(accl.UnsupportedError, match="ZeRO"):
        engine = zero(model, train.Lamb(model.parameters()), 2)
        fit(engine, lambda model, seed: model(batch(seed, ROWS, device)).sum(), 1)


def test_what_needs_whole_or_own_weights_is_refused(run):
    run(refused)
