"""train.mixed_precision on one rank."""

import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import accl
from accl import train
from accl.train.precision.scaler import GROWTH_STEPS, Scaler
from tiny_models import Net, assert_same_state, batch, fit

both_types = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def make(device="cpu", dtype=torch.float16, kind=torch.optim.AdamW, lr=1e-3, **options):
    model = Net(dropout=0).to(device)
    return train.mixed_precision(model, kind(model.parameters(), lr=lr), dtype, **options)


def scaled_step(model, optimizer, factors=(1,), seed=0):
    for index, factor in enumerate(factors):
        loss = model(batch(seed + index, device=model.head.weight.device)).square().mean()
        with train.scale_loss(loss * factor, optimizer, index) as scaled:
            scaled.backward()
    optimizer.step()
    optimizer.zero_grad()


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("keep", [True, False])
@both_types
def test_the_types(device, dtype, keep):
    model, optimizer = make(device, dtype, keep_batchnorm_fp32=keep)
    norm = model.blocks[0].norm
    assert model.head.weight.dtype == dtype
    assert norm.weight.dtype == norm.running_var.dtype == (torch.float32 if keep else dtype)
    assert {each.dtype for each in train.master_parameters(optimizer)} == {torch.float32}
    assert model(batch(0, device=device)).dtype == torch.float32
    plain = Net(dropout=0).to(device)
    model.load_state_dict(plain.state_dict())
    expected = fit(plain, optimizer=torch.optim.AdamW(plain.parameters(), lr=1e-3))
    torch.testing.assert_close(fit(model, optimizer=optimizer), expected, rtol=0.05, atol=0)


def test_masters_keep_updates_too_small_for_the_weights():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-12)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 32, 0.5)
    train.mixed_precision(model, optimizer)
    for _ in range(64):
        model(torch.ones(1)).sum().backward()
        optimizer.step()
        scheduler.step()
        model.zero_grad()
    assert model.weight.item() == model.state_dict()["weight"].item() == 1 - 48 * 2**-12


@pytest.mark.parametrize("clipped", ["masters", "weights"])
@pytest.mark.parametrize("fused", [False, True])
def test_an_autocast_and_grad_scaler_loop_is_unchanged(device, clipped, fused):
    def run(convert):
        model = Net(dropout=0, norm=nn.LayerNorm).to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-3, fused=fused)
        convert(model, optimizer, torch.float16)
        scaler, norms = torch.amp.GradScaler(device.type, init_scale=2.0**10), []
        for step in range(10):
            with torch.autocast(device.type, torch.float16):
                loss = model(batch(step, device=device)).float().square().mean()
            scaler.scale(loss * (1e9 if step == 4 else 1)).backward()
            if step % 2:
                scaler.unscale_(optimizer)
                ours = clipped == "masters"
                weights = train.master_parameters(optimizer) if ours else model.parameters()
                norms.append(clip_grad_norm_(weights, 0.5))
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad(set_to_none=step < 6)
            assert optimizer.param_groups[0]["lr"] == 1e-3  # Also amid accumulation.
        return model, torch.stack(norms[:2] + norms[3:]), scaler.get_scale()

    (model, *ours), (plain, *theirs) = run(train.mixed_precision), run(lambda *_: None)
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0)
    assert ours[1] == 2.0**9
    assert_same_state(model, plain, rtol=0, atol=2e-4)


def test_an_overflow_skips_the_step_and_halves_the_scale_down_to_its_floor(device):
    model, optimizer = make(device, min_loss_scale=256, max_loss_scale=1024)
    before, scales = model.head.weight.clone(), []
    for _ in range(3):
        scaled_step(model, optimizer, [1e9])
        scales.append(train.loss_scale(optimizer))
    assert scales == [512, 256, 256] and torch.equal(model.head.weight, before)
    assert not optimizer.state
    scaled_step(model, optimizer)
    assert not torch.equal(model.head.weight, before)


def test_a_dynamic_scale_grows_to_its_ceiling_and_a_static_one_stays():
    dynamic, static = Scaler("dynamic", 1, None, 2.0**17), Scaler(128, 1, None, 2.0**17)
    scales = []
    for _ in range(2 * GROWTH_STEPS):
        dynamic.update(0, False)
        static.update(0, True)
        scales.append(dynamic.scale(0))
    assert scales.index(2.0**17) == GROWTH_STEPS - 1 and scales[-1] == 2.0**17
    assert static.scale(0) == 128


def test_scaling_saves_gradients_that_would_underflow():
    def moved(loss_scale):
        model, optimizer = make(kind=torch.optim.SGD, lr=1e7, loss_scale=loss_scale)
        before = model.head.weight.clone()
        scaled_step(model, optimizer, [1e-8])
        return (model.head.weight - before).abs().max()

    assert moved(1) == 0 and moved(2**24) > 0.01


def test_a_loss_that_nothing_scales_gets_a_warning(capfd):
    model, optimizer = make()
    (scaler := torch.amp.GradScaler("cpu", init_scale=4)).scale(model(batch(0)).sum()).backward()
    scaler.step(optimizer)
    scaled_step(*make())
    assert capfd.readouterr().err == ""
    model, optimizer = make()
    fit(model, 2, optimizer)
    assert capfd.readouterr().err.count("the loss is not scaled") == 1


def test_each_loss_has_its_own_scale_and_their_gradients_add_up():
    model, optimizer = make(kind=torch.optim.SGD, lr=0.1, num_losses=2, max_loss_scale=1024)
    scaled_step(model, optimizer, [1, math.inf])
    assert [train.loss_scale(optimizer, index) for index in (0, 1)] == [1024, 512]
    scaled_step(model, optimizer, [1, 3])
    plain = Net(dropout=0)
    sum(f * plain(batch(i)).square().mean() for i, f in enumerate([1, 3])).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    masters = list(train.master_parameters(optimizer))
    torch.testing.assert_close(masters, list(plain.parameters()), rtol=0, atol=2e-3)


def test_a_checkpoint_resumes_exactly_and_moves_to_and_from_a_plain_job(device):
    model, optimizer = make(device)
    for step, factor in enumerate([1e9, 1e-3, 1e-3]):
        scaled_step(model, optimizer, [factor], step)
    weights, state = saved((model.state_dict(), optimizer.state_dict()))
    plain = Net(dropout=0).to(device)
    plain_optimizer = torch.optim.AdamW(plain.parameters())
    plain.load_state_dict(weights)
    plain_optimizer.load_state_dict(state)
    assert not torch.equal(plain.head.weight, plain.head.weight.half().float())

    resumed, resumed_optimizer = make(device)
    resumed.load_state_dict(saved(plain.state_dict()))
    resumed_optimizer.load_state_dict(saved(plain_optimizer.state_dict()))
    assert train.loss_scale(resumed_optimizer) == 2.0**15
    scaled_step(model, optimizer, [1e-3])
    scaled_step(resumed, resumed_optimizer, [1e-3])
    assert_same_state(resumed, model, rtol=0, atol=0)
    fit(plain, 1, plain_optimizer)


def test_edits_to_the_weights_and_later_groups_reach_the_masters():
    model = Net(dropout=0)
    optimizer = torch.optim.SGD(model.blocks.parameters(), lr=0)
    train.mixed_precision(model, optimizer)
    nn.init.constant_(model.blocks[0].up.weight, 0.5)
    optimizer.add_param_group({"params": model.head.parameters(), "lr": 0.1})
    before = model.head.weight.clone()
    fit(model, 2, optimizer)
    assert model.blocks[0].up.weight.eq(0.5).all() and not torch.equal(model.head.weight, before)
    assert model.state_dict()["head.weight"].dtype == torch.float32


def test_closures_and_copies():
    model = nn.Linear(16, 1)
    optimizer = torch.optim.LBFGS(model.parameters())
    train.mixed_precision(model, optimizer, torch.float16)

    def closure():
        optimizer.zero_grad()
        loss = (model(batch(0)) - 1).square().mean()
        loss.backward()
        return loss

    assert optimizer.step(closure) > 0.1 and closure() < 1e-3
    twin = copy.deepcopy(model)
    torch.testing.assert_close(twin(batch(1)), model(batch(1)), rtol=0.01, atol=0.01)
    assert twin.state_dict()["weight"].data_ptr() == twin.weight.data_ptr()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.float32}, "float16 or"),
        ({"loss_scale": "auto"}, '"dynamic" or a number'),
        ({"loss_scale": 0}, "above 0"),
        ({"num_losses": 0}, "num_losses"),
        ({"min_loss_scale": 8, "max_loss_scale": 4}, "is above"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(accl.InvalidArgumentError, match=message):
        make(**options)


def test_misuse_is_explained():
    model, optimizer = make()
    other = torch.optim.SGD(Net().parameters())
    for call, message in [
        (lambda: train.mixed_precision(model, optimizer), "already"),
        (lambda: train.mixed_precision(Net(), other), "none of the model's"),
        (lambda: train.loss_scale(other), "mixed_precision has returned"),
        (lambda: train.loss_scale(optimizer, 1), "num_losses is 1"),
    ]:
        with pytest.raises(accl.InvalidArgumentError, match=message):
            call()


def test_the_models_own_gradients_are_unscaled_for_clipping():
    (model, optimizer), plain = make(loss_scale=128), Net(dropout=0)
    for seed in range(2):
        plain(batch(seed)).square().mean().backward()
        with train.scale_loss(model(batch(seed)).square().mean(), optimizer) as scaled:
            scaled.backward()
    norms = [clip_grad_norm_(each.parameters(), 1) for each in (model, plain)]
    torch.testing.assert_close(*norms, rtol=0.01, atol=0)


@pytest.mark.parametrize("keep", [True, False])
def test_copies_and_pickles_are_plain_float32_models(keep):
    model = Net(dropout=0)
    model.blocks[1].up = model.blocks[0].up
    model.blocks[1].down.weight = model.blocks[0].down.weight
    plain, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters())
    train.mixed_precision(model, optimizer, keep_batchnorm_fp32=keep)
    torch.save(model, file := io.BytesIO())
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        torch.testing.assert_close([*twin.parameters()], [*plain.parameters()], rtol=0, atol=0)
        assert torch.equal(twin(batch(0)), plain(batch(0)))


def test_a_moving_average_moves():
    model, _ = make(dtype=torch.bfloat16)
    rule = torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=rule)
    for value in (1, 2):
        nn.init.constant_(model.head.weight, value)
        average.update_parameters(copy.deepcopy(model))
    assert average.module.head.weight.mean().item() == pytest.approx(1.001)


def test_edits_through_data_are_trained_on_and_saved():
    model, optimizer = make(dtype=torch.bfloat16, kind=torch.optim.SGD, lr=0)
    weight, exact = model.head.weight, model.state_dict()["head.weight"].clone()
    kept = weight.data.clone()
    weight.data.zero_()  # As an average is swapped in, to be saved.
    assert not model.state_dict()["head.weight"].any()
    weight.data.copy_(kept)
    assert torch.equal(model.state_dict()["head.weight"], exact)
    fit(model, 5, optimizer)
    for value in range(3):
        weight.data.fill_(value)
        fit(model, 1, optimizer)
        assert weight.eq(value).all()


def test_one_scaled_loss_serves_two_models():
    layers = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.25) for layer in layers]
    for layer, optimizer, scale in zip(layers, optimizers, (128, 4), strict=True):
        nn.init.ones_(layer.weight)
        train.mixed_precision(layer, optimizer, torch.float16, loss_scale=scale)
    for optimizer in (*optimizers, optimizers[0]):
        with train.scale_loss(layers[1](layers[0](torch.ones(1))).sum(), optimizer) as scaled:
            scaled.backward()
    for layer, optimizer in zip(layers, optimizers, strict=True):
        optimizer.step()
        assert layer.weight.item() == 1 - 3 * 0.25
    outer, inner = (train.scale_loss(torch.ones(()), optimizer) for optimizer in optimizers)
    with outer, pytest.raises(accl.InvalidArgumentError, match="nested"), inner:
        pass


def test_a_second_optimizer_is_refused():
    model = Net()
    first, second = (torch.optim.SGD(part.parameters()) for part in (model.blocks, model.head))
    train.mixed_precision(model, first)
    fit(model, 1, first)
    with pytest.raises(accl.InvalidArgumentError, match="no masters"):
        second.step()


def test_an_edit_of_some_elements_leaves_the_others_masters_exact(device):
    model = nn.Sequential(nn.Linear(16, 1 << 14), nn.Linear(1 << 14, 1)).to(device)
    before = copy.deepcopy(model.state_dict())
    _, optimizer = train.mixed_precision(model, torch.optim.SGD(model.parameters(), lr=0))
    for name, weight in model.named_parameters():
        weight.data.view(-1)[0] = before[name].view(-1)[0] = 3
    model(batch(0, device=device)).sum().backward()
    optimizer.step()
    assert all(map(torch.equal, train.master_parameters(optimizer), before.values()))


@pytest.mark.gpu
def test_a_step_in_bfloat16_does_not_wait_for_the_gpu():
    model = Net().cuda()
    _, optimizer = train.mixed_precision(model, torch.optim.AdamW(model.parameters(), fused=True))
    fit(model, 1, optimizer)
    model(batch(0, device="cuda")).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
