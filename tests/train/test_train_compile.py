"""train.compile on one rank. Most tests use a backend that generates no code."""

import collections
import copy
import functools
import inspect
import io
import json
import random
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import accl
from accl import train
from tiny_models import (
    Counting,
    Net,
    assert_same_state,
    batch,
    broken,
    fit,
    lose_time,
    slow_in_eager_mode,
)


def modes(model):
    return list(train.compile_status(model).modes.values())


def test_it_keeps_the_quicker_mode_and_trains_as_eager_mode_does(device, capfd):
    plain, backend = Net(slow=True).to(device), Counting()
    model = train.compile(Net(slow=True).to(device), backend=backend)
    assert torch.equal(fit(model), fit(plain))
    assert_same_state(model, plain, rtol=0, atol=0)
    assert (modes(model), backend.graphs) == (["default"], 1)
    calls = backend.calls
    fit(model, 2)
    assert backend.calls == calls + 2
    assert capfd.readouterr().err.count("Net runs in mode default") == 1


def test_it_stays_eager_where_that_is_quicker():
    def sluggish(graph, inputs):
        return lambda *arguments: lose_time() or graph(*arguments)

    model = train.compile(Net(), backend=sluggish)
    fit(model)
    assert modes(model) == ["eager"] and train.compile_status(model).reason is None


def test_trials_leave_no_trace():
    class Busy(Net):
        calls = 0

        def forward(self, x):
            self.calls += 1
            self.draws.append(random.random())
            return super().forward(x.mul_(2))

    def run(wrap):
        model, hooked = Busy(), []
        model.draws = []
        model.head.weight.register_hook(hooked.append)
        random.seed(0)
        losses = fit(wrap(model), 4)
        return (
            model.calls,
            model.draws,
            len(hooked),
            losses.tolist(),
            torch.rand(1),
            random.random(),
        )

    assert run(lambda model: train.compile(model, backend="eager")) == run(lambda model: model)


def test_a_compiler_error_costs_one_line_and_is_not_remembered(capfd):
    for _ in range(2):
        model = train.compile(Net(slow=True), backend=broken)
        assert torch.equal(fit(model), fit(Net()))
        assert capfd.readouterr().err.splitlines() == [
            "ACCL warning: compile: Net stays in eager mode: mode default failed: "
            "OSError: no compiler here"
        ]


@pytest.mark.parametrize("wrong", ["output 0", "the gradient"])
def test_a_mode_with_other_numbers_is_refused(wrong):
    def miscompile(graph, inputs):
        def run(*arguments):
            outputs = graph(*arguments)
            return [1.01 * each - (wrong != "output 0") * 0.01 * each.detach() for each in outputs]

        return run

    model = train.compile(Net(depth=1, slow=True), backend=miscompile)
    assert torch.equal(fit(model), fit(Net(depth=1)))
    assert f"failed: {wrong}" in train.compile_status(model).reason


@pytest.mark.parametrize(("factor", "mode"), [(1, "default"), (1.5, "eager")])
def test_other_dropout_masks_are_allowed_for_and_hide_no_large_error(factor, mode):
    def other_masks(graph, inputs):
        def run(*arguments):
            torch.rand(1)
            return [factor * each for each in graph(*arguments)]

        return run

    model = train.compile(Net(depth=1, slow=True), backend=other_masks)
    fit(model, 4, rows=lambda step: 128)
    assert modes(model) == [mode]


def test_a_model_that_breaks_its_graph_gets_its_blocks_compiled_once():
    backend = Counting()
    model = train.compile(Net(depth=3, slow=True, breaks=True), backend=backend)
    assert torch.equal(fit(model), fit(Net(depth=3)))
    assert train.compile_status(model).blocks and modes(model) == ["default"]
    assert backend.graphs == 2  # The first block's input needs no gradient.


@pytest.mark.slow
def test_blocks_compile_inside_the_jobs_own_checkpoints():
    class Checkpointed(Net):
        def forward(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            return self.head(x) if x.sum().isfinite() else None

    shape = {"norm": nn.LayerNorm, "breaks": True}
    model = train.compile(Checkpointed(slow=True, **shape), backend="aot_eager")
    torch.testing.assert_close(fit(model), fit(Net(**shape)))
    assert modes(model) == ["default"]


@pytest.mark.slow
def test_a_rare_shape_runs_eagerly_and_frequent_ones_get_dynamic_shapes():
    def rows(step):
        return 5 if step == 5 else 8 if step < 8 else step

    backend = Counting()
    model = train.compile(Net(slow=True), backend=backend)
    fit(model, 8, rows=rows)
    assert (backend.graphs, train.compile_status(model).dynamic) == (1, False)
    fit(model, 12, rows=lambda step: 9 + step)
    assert (backend.graphs, train.compile_status(model).dynamic) == (2, True)
    assert modes(model) == ["default"]


@pytest.mark.slow
def test_endless_recompiling_ends_in_eager_mode(capfd):
    class Tagged(nn.Linear):
        def forward(self, x, tag):
            slow_in_eager_mode()
            return super().forward(x) * len(tag)

    backend = Counting()
    model = train.compile(Tagged(16, 1), backend=backend)
    for step in range(24):
        model(batch(0, rows=2 + step), "x" * step).sum().backward()
    assert modes(model) == ["eager"] and backend.graphs <= 7
    assert "keeps recompiling" in capfd.readouterr().err


def test_a_later_compiler_error_falls_back_but_the_models_own_is_raised(capfd):
    class Picky(nn.Linear):
        def forward(self, x, factor=None):
            slow_in_eager_mode()
            return super().forward(x) * (factor or 1)

    graphs = []

    def once(graph, inputs):
        graphs.append(graph)
        return graph if len(graphs) == 1 else broken(graph, inputs)

    model = train.compile(Picky(16, 1), backend=once)
    fit(model, rows=lambda step: 2 + step)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(batch(0, width=3))
    assert modes(model) == ["default"]
    assert torch.equal(model(batch(0), 3), nn.Linear.forward(model, batch(0)) * 3)
    assert modes(model) == ["eager"]
    assert capfd.readouterr().err.count("goes back to eager mode: OSError") == 1


def test_a_gradient_penalty_keeps_the_model_eager():
    model = train.compile(Net(slow=True), backend="aot_eager")
    for step in range(5):
        x = batch(step).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert "gradients of gradients" in train.compile_status(model).reason


def test_a_model_that_changes_its_weights_is_not_run_on_the_side():
    def run(wrap):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Embedding(9, 4, max_norm=0.5)))
        for step in range(5):
            model(torch.tensor([step])).sum().backward()
        return model

    model = run(lambda model: train.compile(model, backend="eager"))
    assert_same_state(model, run(lambda model: model), rtol=0, atol=0)
    assert "changes its weights" in train.compile_status(model).reason


def test_the_choice_is_remembered_for_the_same_job_only(tmp_path):
    def run(**shape):
        backend = Counting()
        both = ["default", "max-autotune-no-cudagraphs"]
        model = train.compile(Net(depth=1, slow=True, **shape), backend=backend, modes=both)
        fit(model, 4)
        return train.compile_status(model).remembered, backend.graphs, modes(model)

    _, graphs, chosen = run()
    assert graphs == 2 and run() == (True, 1, chosen)
    (file,) = (tmp_path / "cache/accl/compile").iterdir()
    assert not run(inner=8)[0]
    stored = json.loads(file.read_text())
    file.write_text(json.dumps(stored | {"modes": dict.fromkeys(stored["modes"], "eager")}))
    assert run() == (True, 0, [])
    file.write_text(json.dumps(stored | {"version": 2}))
    assert not run()[0]


def test_the_model_still_copies_pickles_and_shows_its_signature():
    model = train.compile(Net(slow=True), backend="eager")
    fit(model, 4)
    assert type(model) is Net and list(inspect.signature(model.forward).parameters) == ["x"]
    torch.save(model, file := io.BytesIO())
    assert b"accl.train" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = model.eval()(batch(0))
    twins = [copy.deepcopy(model), loaded.eval()]
    nn.init.zeros_(model.head.weight)
    assert all(torch.equal(twin(batch(0)), expected) for twin in twins)


def test_images_are_tried_in_the_other_layout():
    class Convolution(nn.Conv2d):
        def forward(self, x):
            lose_time(x.is_contiguous())
            return super().forward(x)

    model, x = train.compile(Convolution(3, 4, 3), modes=["channels-last"]), torch.rand(2, 3, 8, 8)
    for _ in range(5):
        (y := model(x)).sum().backward()
    assert modes(model) == ["channels-last"] and y.is_contiguous() and model.weight.is_contiguous()
    torch.testing.assert_close(y, nn.Conv2d.forward(model, x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": len}, "torch.nn.Module"),
        ({"modes": "default"}, "a list from"),
        ({"modes": ["fast"]}, "reduce-overhead"),
        ({"backend": "none"}, "backend takes"),
        ({"seconds": 0}, "above 0"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(accl.InvalidArgumentError, match=message):
        train.compile(**{"model": Net()} | arguments)


@pytest.mark.slow
def test_inductor_draws_eager_modes_dropout(device):
    model = train.compile(Net(depth=1, slow=True).to(device), modes=["default"])
    plain = Net(depth=1).to(device)
    torch.testing.assert_close(fit(model), fit(plain), rtol=1e-3, atol=1e-5)
    assert modes(model) == ["default"]
    # Two passes, of which one is eager, before one backward pass that is then repeated.
    loss = model(batch(0, 5, device)).sum() + model(batch(1, 8, device)).sum()
    loss.backward(retain_graph=True)
    loss.backward()


@pytest.mark.gpu
def test_cuda_graphs_allow_accumulation_and_kept_outputs():
    def run(model):
        optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.02), []
        torch.manual_seed(1)
        for step in range(18):
            outputs.append(model(batch(step, device="cuda")))
            outputs[-1].square().mean().backward()
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return torch.stack(outputs)

    model = train.compile(Net(slow=True).cuda(), modes=["reduce-overhead"])
    torch.testing.assert_close(run(model), run(Net().cuda()), rtol=1e-3, atol=1e-4)
    assert modes(model) == ["reduce-overhead"]


def test_trials_leave_no_trace_in_tensors_and_nested_containers():
    class Counter(nn.Linear):
        def forward(self, x):
            self.count += 1
            self.seen["rows"].append(len(x))
            return super().forward(x)

    model = Counter(16, 1)
    model.count, model.seen = torch.zeros(()), {"rows": collections.deque()}
    fit(train.compile(model, backend="eager"), 4)
    assert model.count == len(model.seen["rows"]) == 4


@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize("layer", ["blocks.1", "blocks.0.up", "blocks.1.up"])
def test_a_hook_on_a_layer_sees_each_step_once(layer, start):
    model, features = train.compile(Net(slow=True), backend="eager"), []
    fit(model, start + 1)
    model.get_submodule(layer).register_forward_hook(lambda _, x, y: features.append(y))
    for step in range(4):
        (model(batch(step)).sum() + features.pop().sum()).backward()
        assert not features


def test_a_model_that_differentiates_its_blocks_stays_eager():
    class Forces(Net):
        def forward(self, x):
            energy = super().forward(x.requires_grad_()).sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0]

    model = train.compile(Forces(slow=True, breaks=True, norm=nn.LayerNorm), backend="aot_eager")
    fit(model, 5)
    assert modes(model) == ["eager"]
    assert "gradients of gradients" in train.compile_status(model).reason


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 1)

    def forward(self, x):
        return torch.tanh(self.layer(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_works_before_and_after():
    model, x = train.compile(Scriptable(), backend="eager"), batch(0)
    fit(model, 2)
    for scripted in torch.jit.trace(model, batch(1)), torch.jit.script(model):
        assert torch.equal(scripted(x), Scriptable.forward(model, x))
        assert train.compile_status(train.compile(scripted)) is None


@pytest.mark.parametrize(
    ("breaks", "backend"),
    [
        (False, "aot_eager"),
        pytest.param(True, "aot_eager", marks=pytest.mark.slow),
        pytest.param(False, "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_gradient_penalty_may_start_at_any_step(device, breaks, backend, capfd):
    def run(model):
        optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.01)
        torch.manual_seed(1)
        for step in range(8):
            x = batch(step, device=device).requires_grad_()
            loss = model(x).square().mean()
            if step in (5, 7):
                (slope,) = torch.autograd.grad(loss, x, create_graph=True)
                loss = loss + 10 * slope.square().sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    model = Net(depth=1 + breaks, slow=True, breaks=breaks)
    run(train.compile(model, backend=backend, modes=["default"]))
    assert_same_state(model, run(Net(depth=1 + breaks)), rtol=1e-3, atol=1e-5)
    printed = capfd.readouterr().err
    assert "runs in mode default" in printed and printed.count("gradients of gradients") == 1
    assert modes(model) == ["eager"]


@pytest.mark.gpu
@pytest.mark.parametrize("option", ["retain_graph", "create_graph"])
def test_cuda_graphs_allow_a_second_backward_pass_at_any_step(option, capfd):
    def run(model):
        fit(model, 7)
        loss = model(batch(0, device="cuda")).square().mean()
        (slope,) = torch.autograd.grad(loss, model.blocks[0].up.weight, **{option: True})
        (loss + slope.square().sum()).backward()
        return slope, [weight.grad.clone() for weight in model.parameters()], fit(model, 2)

    model = train.compile(Net(slow=True).cuda(), modes=["reduce-overhead"])
    torch.testing.assert_close(run(model), run(Net().cuda()), rtol=1e-3, atol=1e-4)
    assert "runs in mode reduce-overhead" in capfd.readouterr().err and modes(model) == ["eager"]


def test_a_kept_loss_does_not_keep_the_compiled_passes_inputs():
    model = train.compile(Net(depth=1, slow=True), backend="aot_eager")
    fit(model, 4)
    loss = model(x := batch(0)).sum()
    loss.backward()
    x = weakref.ref(x)
    assert modes(model) == ["default"] and x() is None


class Meter:
    total = 0

    def __init__(self):
        self.count = 0

    def update(self):
        self.count += 1
        Meter.total += 1


CALLS, SEEN, TOTALS, METER = 0, [], {"sum": torch.zeros(())}, Meter()


def note(x):
    global CALLS
    CALLS += 1
    SEEN.append(x.detach())
    TOTALS["sum"] += 1
    METER.update()


def test_what_a_trial_is_first_to_import_or_make_stays_whole(tmp_path, monkeypatch):
    (tmp_path / "late_gain.py").write_text("class Gain:\n  def __init__(self): self.value = 2\n")
    monkeypatch.syspath_prepend(tmp_path)

    @functools.cache
    def gain():
        from late_gain import Gain

        return Gain()

    class Late(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (gain().value if len(x) == 3 else 1)

    model = train.compile(Late(16, 1), modes=[])
    fit(model, 4, rows=lambda step: 1 + step)
    assert train.compile_status(model).reason is None
    assert sys.modules.pop("late_gain").Gain is type(gain()) and gain().value == 2


def test_trials_leave_no_trace_in_globals_closures_and_the_jobs_objects():
    steps, rows = 0, []

    class Noting(nn.Linear):
        def forward(self, x):
            nonlocal steps
            steps += 1
            rows.append(len(x))
            self.meter.update()
            note(x)
            return super().forward(x)

    model = Noting(16, 1)
    model.meter = Meter()
    fit(train.compile(model, backend="eager"), 5)
    assert train.compile_status(model).seconds, "there were no trials"
    counts = [steps, len(rows), model.meter.count, CALLS, len(SEEN), TOTALS["sum"], METER.count]
    assert counts == [5] * 7 and Meter.total == 10
