"""train.fused_optimizer and train.Lamb on one rank."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.profiler import profile

import accl
from accl import train
from tiny_models import Net, assert_same_state, fit

Momentum = functools.partial(SGD, momentum=0.9)


def is_fused(model, optimizer):
    with profile() as record:
        fit(model, 1, optimizer)
    return any(event.name.startswith("aten::_fused_") for event in record.events())


@pytest.mark.parametrize("kind", [Adam, AdamW, Momentum], ids=["Adam", "AdamW", "SGD"])
def test_fusing_midway_changes_only_the_kernel_and_checkpoints_move_both_ways(device, kind):
    model, plain = (Net(norm=nn.LayerNorm).to(device) for _ in range(2))
    ours, theirs = kind(model.parameters(), lr=1e-2), kind(plain.parameters(), lr=1e-2)
    for swap in (False, True):
        fit(model, 2, ours), fit(plain, 2, theirs)
        if swap:
            states = copy.deepcopy((theirs.state_dict(), ours.state_dict()))
            ours.load_state_dict(states[0]), theirs.load_state_dict(states[1])
        else:
            assert train.fused_optimizer(ours) is ours
        assert is_fused(model, ours) and not is_fused(plain, theirs)
    assert_same_state(model, plain, rtol=1e-4, atol=1e-5)


def test_what_cannot_be_fused_is_left_with_a_message(capfd):
    model = Net()
    assert not is_fused(model, train.fused_optimizer(RMSprop(model.parameters())))
    train.fused_optimizer(Adam([nn.Parameter(torch.ones(2, dtype=torch.complex64))]))
    err = capfd.readouterr().err
    assert "RMSprop is left as it is" in err and "complex64" in err
    with pytest.raises(accl.InvalidArgumentError, match="must be torch's"):
        train.fused_optimizer(model)


@pytest.mark.parametrize("case", ["sparse", "late", "layout"])
def test_steps_that_the_kernels_would_get_wrong_run_unfused(device, case):
    def run(convert):
        torch.manual_seed(0)
        table = nn.Embedding(5, 3, sparse=case == "sparse").to(device)
        late = nn.Parameter(torch.ones(2, 3, device=device))
        optimizer = convert(Momentum([table.weight, late], lr=0.1))
        for step in range(4):
            table(torch.tensor([step], device=device)).sum().backward()
            if case != "late" or step > 1:
                values = torch.arange(6.0, device=device)
                late.grad = values.view(3, 2).t() if case == "layout" else values.view(2, 3)
            optimizer.step()
            optimizer.zero_grad()
        return table.weight, late

    torch.testing.assert_close(run(train.fused_optimizer), run(lambda optimizer: optimizer))


def reference_lamb(weights, steps, weight_decay, adam_w_mode, grad_averaging, max_grad_norm):
    """The paper's algorithm, in float64."""
    means, squares = ([np.zeros_like(each) for each in weights] for _ in range(2))
    for step, gradients in enumerate(steps, 1):
        norm = np.sqrt(sum((each**2).sum() for each in gradients))
        shrink = min(1, max_grad_norm / norm) if max_grad_norm else 1
        for w, g, m, v in zip(weights, gradients, means, squares, strict=True):
            g = g * shrink + (0 if adam_w_mode else weight_decay * w)
            m[:] = 0.9 * m + (0.1 if grad_averaging else 1) * g
            v[:] = 0.999 * v + 0.001 * g * g
            update = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
            update += weight_decay * w if adam_w_mode else 0
            size = np.linalg.norm(w)
            w -= 1e-2 * update * (size / np.linalg.norm(update) if size else 1)
    return weights


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"weight_decay": 0.1, "max_grad_norm": None},
        {"weight_decay": 0.1, "adam_w_mode": False},
        {"weight_decay": 0.1, "grad_averaging": False},
    ],
    ids=str,
)
def test_lamb_follows_the_paper_across_a_checkpoint(device, change):
    random = np.random.default_rng(0)
    start = [random.normal(size=(4, 5)), np.zeros(3), random.normal(size=7)]
    steps = [[size * random.normal(size=w.shape) for w in start] for size in (1, 0.01, 5, 0.1)]
    weights = [nn.Parameter(torch.tensor(w, dtype=torch.float32, device=device)) for w in start]
    state = None
    for gradients in steps:
        optimizer = train.Lamb(weights, lr=1e-2, **change)
        if state:
            optimizer.load_state_dict(state)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = torch.tensor(gradient, dtype=torch.float32, device=device)
        optimizer.step()
        state = optimizer.state_dict()
    defaults = {"weight_decay": 0, "adam_w_mode": True, "grad_averaging": True, "max_grad_norm": 1}
    for weight, expected in zip(
        weights, reference_lamb(start, steps, **defaults | change), strict=True
    ):
        np.testing.assert_allclose(weight.detach().cpu(), expected, rtol=1e-4, atol=1e-6)


def test_lamb_without_adaptation_or_clipping_is_adamw():
    model, plain = Net(norm=nn.LayerNorm), Net(norm=nn.LayerNorm)
    lamb = train.Lamb(model.parameters(), weight_decay=0.1, max_grad_norm=0, adapt=False)
    fit(model, optimizer=lamb), fit(plain, optimizer=AdamW(plain.parameters(), weight_decay=0.1))
    assert_same_state(model, plain)


def test_lamb_zeroes_as_asked_and_refuses_what_it_would_get_wrong():
    weight = nn.Parameter(torch.ones(2, 2))
    weight.grad = torch.ones(2, 2)
    train.Lamb([weight], set_grad_none=False).zero_grad()
    assert weight.grad.eq(0).all()
    (optimizer := train.Lamb([weight])).zero_grad()
    assert weight.grad is None
    optimizer.param_groups[0]["params"] = [torch.ones(2)]  # As ZeRO does.
    with pytest.raises(accl.UnsupportedError, match="flat pieces"):
        optimizer.step()
    for bad in ({"lr": -1}, {"betas": (0.9, 1)}, {"max_grad_norm": -1}):
        with pytest.raises(accl.InvalidArgumentError, match=next(iter(bad))):
            train.Lamb([weight], **bad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sgd_steps_16_bit_weights(device, dtype):
    weight = nn.Parameter(torch.ones(100, dtype=dtype, device=device))
    weight.grad = torch.ones_like(weight)
    train.fused_optimizer(SGD([weight], lr=0.25)).step()
    assert weight.eq(0.75).all()


def test_fusing_midway_when_float64_is_the_default(device):
    def run(convert):
        weight = nn.Parameter(torch.ones(3, device=device))
        weight.grad = torch.ones_like(weight)
        (optimizer := Adam([weight], lr=0.1)).step()
        convert(optimizer).step()
        return weight, optimizer.state[weight]["step"]

    torch.set_default_dtype(torch.float64)
    try:
        (ours, step), (theirs, _) = run(train.fused_optimizer), run(lambda optimizer: optimizer)
    finally:
        torch.set_default_dtype(torch.float32)
    assert step.dtype == torch.float32  # Only CUDA's kernel would misread another.
    torch.testing.assert_close(ours, theirs)
