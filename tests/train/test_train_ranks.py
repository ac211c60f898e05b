"""accl.train under DDP and FSDP2, on two ranks."""

import contextlib
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import accl
from accl import train
from ranks import Ranks
from tiny_models import Counting, Net, batch, broken, fit

pytestmark = pytest.mark.slow
strategies = pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])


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
    return lambda case, *args: started[device.type].run(_run, device, tmp_path, case, *args)


def _run(me, device, cache, case, *args):
    if not dist.is_initialized():
        backend = "accl" if device.type == "cuda" else "gloo"  # NCCL refuses to share a GPU.
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.init()
        dist.init_process_group(backend, timeout=timedelta(seconds=60))
    os.environ["ACCL_CACHE_DIR"] = str(cache / str(me.rank))
    return case(me.rank, device, *args)


def shard(model, device):
    mesh = init_device_mesh(device.type, (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def wrap(model, device, strategy):
    if strategy == "ddp":
        return DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
    return shard(model.to(device), device)


def whole(tensors):
    return [getattr(each, "full_tensor", each.detach)().detach().cpu() for each in tensors]


def compiled(rank, device, strategy, failing_rank):
    backend = broken if rank == failing_rank else Counting()
    shape = {"breaks": strategy == "fsdp2"}  # That makes the blocks the slow part.
    model = train.compile(wrap(Net(slow=True, **shape), device, strategy), backend=backend)
    plain = wrap(Net(**shape), device, strategy)
    assert torch.equal(fit(model, first_seed=9 * rank), fit(plain, first_seed=9 * rank))
    return train.compile_status(model)


@strategies
def test_compile_trains_alike_and_ranks_agree(run, strategy):
    one, other = run(compiled, strategy, None)
    assert one == other and list(one.modes.values()) == ["default"]
    assert one.blocks == (strategy == "fsdp2")


@strategies
def test_a_compiler_error_on_one_rank_keeps_all_eager(run, strategy):
    for status in run(compiled, strategy, 1):
        assert status.done and set(status.modes.values()) == {"eager"}
        assert status.reason.endswith("no compiler here (on rank 1)")


def compiled_alone(rank, device):
    if rank == 1:
        model = train.compile(Net(depth=1, slow=True).to(device), backend="eager")
        fit(model, 12)
        assert list(train.compile_status(model).modes.values()) == ["default"]
    dist.barrier()


def communicating(rank, device):
    class Summing(nn.Linear):
        def forward(self, x):
            dist.all_reduce(x)
            return super().forward(x)

    model = train.compile(Summing(16, 1).to(device), backend="eager")
    fit(model)
    return train.compile_status(model).reason


def test_compile_waits_for_no_rank_and_repeats_no_collective(run):
    run(compiled_alone)
    assert all("communicates" in reason for reason in run(communicating))


def recomputed(rank, device, strategy):
    model, plain = (wrap(Net(6, inner=128), device, strategy) for _ in range(2))

    def step():
        model(batch(0, 512 << rank, device)).square().mean().backward()

    roomy = train.recompute(model, step, "1TiB")
    advice = train.recompute(model, step, (roomy.peak + roomy.options[-1].peak) // 2)
    assert torch.equal(fit(model, 3, first_seed=rank), fit(plain, 3, first_seed=rank))
    return advice


@strategies
def test_recompute_fits_the_fullest_rank(run, strategy):
    one, other = run(recomputed, strategy)
    assert one == other and one.blocks and one.peak > one.options[-1].peak


def make_mixed(rank, device, strategy, **options):
    model = Net(dropout=0).to(device)
    if strategy == "fsdp2":
        shard(model, device)
    else:
        model.head.weight.data += rank * 1e-5  # DDP makes the weights equal, but not the masters.
    optimizer = train.fused_optimizer(torch.optim.AdamW(model.parameters(), lr=1e-3))
    train.mixed_precision(model, optimizer, torch.float16, **options)
    return wrap(model, device, "ddp") if strategy == "ddp" else model, optimizer


def mixed(rank, device, strategy, own_scaler):
    model, optimizer = make_mixed(rank, device, strategy, max_loss_scale=256)
    scaler = torch.amp.GradScaler(device.type, init_scale=256, enabled=not own_scaler)
    states = []
    for step in range(4):
        for last in (False, True):
            syncs = last or strategy == "fsdp2"
            with contextlib.nullcontext() if syncs else model.no_sync():
                loss = model(batch(rank + 2 * step, device=device)).square().mean()
                if own_scaler:
                    with train.scale_loss(loss, optimizer) as scaled:
                        scaled.backward()
                else:
                    scaler.scale(loss).backward()
        if step == 2 and strategy == "fsdp2" and rank == 1:
            model.blocks[0].up.weight.grad.to_local()[0, 0] = torch.inf  # In one shard only.
        if step == 2 and strategy == "ddp":
            loss = model(batch(0, device=device)).sum() * (torch.inf if rank else 1)
            loss.backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        states.append(torch.cat([w.flatten() for w in whole(train.master_parameters(optimizer))]))
    return torch.stack(states), train.loss_scale(optimizer) if own_scaler else scaler.get_scale()


@pytest.mark.parametrize("own_scaler", [True, False], ids=["scale_loss", "GradScaler"])
@strategies
def test_an_overflow_on_one_rank_skips_the_step_on_all(run, strategy, own_scaler):
    (states, scale), (others, other_scale) = run(mixed, strategy, own_scaler)
    assert torch.equal(states, others) and scale == other_scale == 128
    assert [torch.equal(states[i], states[i + 1]) for i in range(3)] == [False, True, False]
    assert states.isfinite().all()


def resumed(rank, device, strategy):
    first, second = (make_mixed(rank, device, strategy) for _ in range(2))
    fit(first[0], 2, first[1], first_seed=rank)
    weights, state = get_state_dict(*first)
    set_state_dict(*second, model_state_dict=weights, optim_state_dict=copy_of(state))
    for model, optimizer in (first, second):
        fit(model, 2, optimizer, first_seed=rank)
    masters = (whole(train.master_parameters(optimizer)) for _, optimizer in (first, second))
    torch.testing.assert_close(*masters, rtol=0, atol=0)
    if strategy == "ddp":
        with pytest.raises(accl.InvalidArgumentError, match="before DistributedDataParallel"):
            train.mixed_precision(*first)


def copy_of(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, tree)


@strategies
def test_masters_survive_a_distributed_checkpoint(run, strategy):
    run(resumed, strategy)


def lamb(rank, device):
    sharded, plain = (Net(norm=nn.LayerNorm, dropout=0).to(device) for _ in range(2))
    for model in (shard(sharded, device), plain):  # The head's one row leaves a rank none.
        fit(model, 3, train.Lamb(model.parameters(), lr=0.05, weight_decay=0.1, max_grad_norm=0.1))
    torch.testing.assert_close(whole(sharded.parameters()), whole(plain.parameters()))


def test_lamb_gives_the_same_sharded_as_whole(run):
    run(lamb)


def unpadded(rank, device, strategy):
    from tiny_transformers import language_model, padded

    def losses(convert):
        model = language_model().to(device)
        vars(model)["blocks"] = model.model.layers
        model = convert(wrap(model, device, strategy))
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
        for step in range(7):
            lengths = (6, 6) if rank and step < 2 else (9, 2 + step + rank, 4)
            seen.append(model(**padded(lengths, "left", device, step)).loss)
            seen[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(seen), train.compile_status(model)

    ours, status = losses(lambda model: train.compile(train.unpad(model), backend="aot_eager"))
    torch.testing.assert_close(ours, losses(lambda model: model)[0], rtol=1e-4, atol=0)
    assert status.done and status.reason is None and all(status.seconds.values())


@strategies
def test_unpad_and_compile_on_llama(run, strategy):
    run(unpadded, strategy)
