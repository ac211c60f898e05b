"""train.recompute on one rank."""

import gc
import re

import pytest
import torch
from torch import nn
from torch.profiler import profile

import accl
from accl import train
from accl.train.checkpointing import meters
from tiny_models import Block, Net, assert_same_state, batch, fit, slow_in_eager_mode

ROWS, DEPTH = 2048, 8


def job(device, model=None):
    model = (model or Net(DEPTH, inner=128, norm=nn.LayerNorm)).to(device)
    x = batch(0, ROWS, device)
    return model, lambda: model(x).square().mean().backward()


def measured_peak(model, step, device):
    """By the allocator's own record, which on the CPU is not what recompute reads."""
    model.zero_grad()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()
    with profile(profile_memory=True) as record:
        step()
    changes = [e for e in record.profiler.kineto_results.events() if e.name() == "[memory]"]
    live = torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0)
    return int(live.max()) + sum(weight.nbytes for weight in model.parameters())


def test_it_recomputes_the_fewest_blocks_that_fit_and_predicts_the_peak(device, capfd):
    model, step = job(device)
    roomy = train.recompute(model, step, "1TiB")
    assert roomy.blocks == () and len(roomy.options) >= DEPTH
    assert measured_peak(model, step, device) == pytest.approx(roomy.peak, rel=0.1)
    for share in (0.7, 0.4):
        budget = int(roomy.resting + share * (roomy.peak - roomy.resting))
        advice = train.recompute(model, step, budget)
        count = len(advice.blocks)
        assert advice.peak <= budget and count < DEPTH * 3
        assert advice.seconds <= min(each.seconds for each in advice.options if each.peak <= budget)
        assert budget - advice.peak < (roomy.peak - roomy.resting) / DEPTH
        peak = measured_peak(model, step, device)
        assert peak <= budget and peak == pytest.approx(advice.peak, rel=0.1)
    assert re.search(rf"{count} +[\d.]+ MiB +[\d.]+ ms +chosen", capfd.readouterr().err)


def test_a_budget_that_cannot_be_met_gives_the_least_that_can(device):
    model, step = job(device)
    before = measured_peak(model, step, device)
    with pytest.raises(accl.InvalidArgumentError, match="cannot fit in 1 KiB") as caught:
        train.recompute(model, step, "1KiB")
    assert measured_peak(model, step, device) == pytest.approx(before, rel=0.01)
    model.zero_grad()
    least = int(re.search(r"\((\d+) bytes", str(caught.value))[1])
    assert train.recompute(model, step, least).peak == least


def test_unlike_blocks_are_chosen_by_what_they_save():
    model = Net(4, inner=8, norm=nn.LayerNorm)
    model.blocks[1] = Block(inner=256, norm=nn.LayerNorm)
    model.blocks.append(Block(inner=256, norm=nn.LayerNorm))
    model, step = job("cpu", model)
    peak = train.recompute(model, step).peak
    assert train.recompute(model, step, int(0.8 * peak)).blocks[0].startswith("blocks.1")


def test_a_part_that_holds_much_for_its_time_goes_before_its_block(device):
    class Lopsided(nn.Module):
        def __init__(self):
            super().__init__()
            self.slow = Block(inner=2, norm=nn.LayerNorm, slow=True)
            self.large = Block(inner=128, norm=nn.LayerNorm)

        def forward(self, x):
            return self.large(self.slow(x))

    model, step = job(device, nn.Sequential(*(Lopsided() for _ in range(4))))
    roomy = train.recompute(model, step, "1TiB")
    advice = train.recompute(model, step, int(0.4 * roomy.resting + 0.6 * roomy.peak))
    assert [name.partition(".")[2] for name in advice.blocks] == ["large", "large"]
    assert measured_peak(model, step, device) == pytest.approx(advice.peak, rel=0.1)


@pytest.mark.parametrize("inside", [False, True], ids=["by the model", "by the block"])
def test_a_block_whose_input_changes_in_place_is_not_recomputed(inside):
    class Changing(Block):
        def forward(self, x):
            branch = self.down(self.up(x + 1).tanh())
            return x.add_(branch) if inside else branch

    class Model(Net):
        def forward(self, x):
            x = self.blocks[0](x)
            for block in self.blocks[1:]:
                x = block(x) if inside else x.add_(block(x))
            return self.head(x)

    def make():
        model = Model(1, norm=nn.LayerNorm)
        model.blocks.extend([Changing(norm=nn.Identity), Changing(norm=nn.Identity)])
        return job("cpu", model)

    (model, step), (plain, _) = make(), make()
    least = train.recompute(model, step).options[-1].peak
    assert {"blocks.1", "blocks.2"}.isdisjoint(train.recompute(model, step, least).blocks)
    assert torch.equal(fit(model), fit(plain))


def test_training_is_unchanged_even_with_batch_norm_and_dropout(device):
    (model, step), (plain, _) = job(device, Net(4)), job(device, Net(4))
    model.head.weight.grad = torch.ones_like(model.head.weight)
    torch.manual_seed(5)
    least = train.recompute(model, step, "1TiB").options[-1].peak
    assert len(train.recompute(model, step, least).blocks) >= 2
    assert torch.rand(3, device=device).equal(
        torch.rand(3, device=device, generator=torch.Generator(device).manual_seed(5))
    )
    assert model.head.weight.grad.eq(1).all() and model.head.bias.grad is None
    model.zero_grad()
    assert torch.equal(fit(model), fit(plain))
    assert_same_state(model, plain, rtol=0, atol=0)


@pytest.mark.parametrize("breaks", [False, True], ids=["whole", "blocks"])
@pytest.mark.slow
def test_it_goes_with_compile(breaks):
    norm = nn.BatchNorm1d if breaks else nn.LayerNorm
    model = train.compile(Net(3, slow=True, breaks=breaks, norm=norm), backend="aot_eager")
    model, step = job("cpu", model)
    least = train.recompute(model, step).options[-1].peak
    assert train.recompute(model, step, least).blocks
    plain = Net(3, norm=norm)
    torch.testing.assert_close(fit(model), fit(plain))
    assert_same_state(model, plain)
    assert list(train.compile_status(model).modes.values()) == ["default"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_checkpoints_keep_their_dropout_masks(backend):
    """Torch's own do not, if no compiler takes them: in the first backend, and in a replay."""

    def run(model):
        fit(model, 5, rows=lambda _: 128)
        loss = model(batch(0, 128)).square().mean()
        return torch.autograd.grad(loss, [*model.parameters()], create_graph=True)

    model, step = job("cpu", Net(slow=True, norm=nn.LayerNorm))
    train.recompute(model, step, train.recompute(model, step).options[-1].peak)
    torch.testing.assert_close(
        run(train.compile(model, backend=backend)), run(Net(norm=nn.LayerNorm))
    )
    assert backend == "eager" or not train.compile_status(model).blocks


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"memory": "lots"}, "20GiB"),
        ({"memory": -1}, "20GiB"),
        ({"step": 3}, "must be a function"),
        ({"step": lambda: None}, "did not run any"),
        ({"model": nn.Linear(2, 2)}, "no list of repeated blocks"),
    ],
)
def test_bad_arguments(arguments, message):
    model, step = job("cpu")
    with pytest.raises(accl.Error, match=message):
        train.recompute(**{"model": model, "step": step} | arguments)


class Gated(nn.Module):
    """As a Llama's norm and MLP."""

    def __init__(self, inner=64, slow=False):
        super().__init__()
        self.scale, self.down = nn.Parameter(torch.ones(16)), nn.Linear(inner, 16)
        self.gate, self.up = nn.Linear(16, inner), nn.Linear(16, inner)
        self.slow = slow

    def forward(self, x):
        if self.slow:
            slow_in_eager_mode()
        normed = self.scale * (x * x.square().mean(-1, keepdim=True).rsqrt())
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


def gated(device, **block):
    torch.manual_seed(0)
    return nn.Sequential(*(Gated(**block) for _ in range(4))).to(device)


def with_cheap_results_recomputed(model, step):
    roomy = train.recompute(model, step, "1TiB")
    advice = train.recompute(model, step, int(0.3 * roomy.resting + 0.7 * roomy.peak))
    assert advice.blocks and all(name.endswith(".(elementwise)") for name in advice.blocks)
    return advice


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_cheap_results_go_first_and_come_back_exactly(device, autocast):
    x = batch(0, ROWS, device).requires_grad_()

    def loss_of(model):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return model(x).square().mean()

    def gradients(model):
        loss = loss_of(model)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(loss + slope.square().sum(), [*model.parameters()])

    model, plain = gated(device, slow=True), gated(device)
    advice = with_cheap_results_recomputed(model, step := lambda: loss_of(model).backward())
    assert measured_peak(model, step, device) == pytest.approx(advice.peak, rel=0.1)
    loss_of(plain).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    assert all(map(torch.equal, gradients(model), gradients(plain)))

    for weight in (model[0].scale, model[0].up.weight):  # The second's cast is made again.
        loss = loss_of(model)
        with torch.no_grad():
            weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.slow
def test_compiled_code_drops_the_cheap_results_too(device):
    model, step = job(device, gated(device, slow=True))
    advice = with_cheap_results_recomputed(model, step)
    train.compile(model, backend="aot_eager")
    torch.testing.assert_close(
        fit(model, rows=lambda _: ROWS), fit(gated(device), rows=lambda _: ROWS)
    )
    status = train.compile_status(model)
    assert list(status.modes.values()) == ["default"] and not status.blocks
    assert measured_peak(model, step, device) < 1.2 * advice.peak  # Keeping all is 1.5 times.


def test_a_result_that_the_block_edits_unseen_is_kept():
    class Quantized(Gated):
        def forward(self, x):
            hidden = self.gate(x) * self.up(x)
            hidden.data.round_()
            return x + self.down(hidden)

    model, step = job("cpu", nn.Sequential(*(Quantized() for _ in range(4))))
    roomy = train.recompute(model, step)
    advice = train.recompute(model, step, int(0.9 * roomy.peak))
    assert len(advice.blocks) == 1 and advice.blocks[0].isdigit()


def test_a_block_that_writes_to_a_global_is_not_run_twice():
    losses = []

    class Routed(Block):
        def forward(self, x):
            losses.append(x.mean())
            return super().forward(x)

    model = Net(2, norm=nn.LayerNorm)
    model.blocks.extend([Routed(norm=nn.LayerNorm), Routed(norm=nn.LayerNorm)])
    x = batch(0, ROWS)

    def step():
        (model(x).mean() + losses.pop() + losses.pop()).backward()
        assert not losses

    least = train.recompute(model, step).options[-1].peak
    assert "blocks.0" in train.recompute(model, step, least).blocks
    step()


def test_the_default_budget_on_the_cpu_counts_the_page_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(meters, "MEMINFO", tmp_path / "meminfo")
    meters.MEMINFO.write_text("MemFree:             100 kB\nMemAvailable:   10485760 kB\n")
    advice = train.recompute(*job(torch.device("cpu")))
    assert advice.blocks == () and advice.memory == pytest.approx(9 << 30, rel=0.01)
