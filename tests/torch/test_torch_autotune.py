"""Gradients at every step of tuning, and what tuning leaves behind."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import accl.torch
from accl.torch import autotuner, build, knobs, models
from ddp_probe import (
    Probe,
    gradients_of,
    group_with,
    mean_of,
    printing,
    reduce,
    take_gradients,
    wrap,
)
from torch_ranks import cpu_only, cuda_only, on_ranks, same

STEPS = 40


def state_of(model):
    return repr((build.load_reducer().layout(model.reducer), models.backend_of(model).rules()))


def bucket_count(model):
    return len(build.load_reducer().layout(model.reducer))


@contextlib.contextmanager
def tuning(me, steps=STEPS, **settings):
    """Scaled down to the probe's size."""
    with (
        mock.patch.object(autotuner, "STEPS", steps),
        mock.patch.object(knobs, "SMALLEST_BUCKET_BYTES", 64),
        group_with(me, **{"ACCL_AUTOTUNE": "1", **settings}) as group,
    ):
        yield group


def pretend_times(cost):
    return mock.patch.object(
        autotuner._Clock, "take_nanoseconds", lambda clock: clock.marks.clear() or [cost()] * 2
    )


def check_step(me, model, step):
    same(reduce(model, gradients_of(me.rank, step)), mean_of(me.each(gradients_of, step)))


def check_same_on_all_ranks(me, value):
    values = [None] * me.size
    dist.all_gather_object(values, value)
    assert values == [value] * me.size


@pytest.mark.parametrize("option", [None, "gradient_as_bucket_view", "static_graph"])
@on_ranks
def test_every_step_is_right(me, option):
    with tuning(me) as group, printing(me, "autotuning Probe took"):
        model = wrap(me, group, **({option: True} if option else {}))
        states = []
        for step in range(STEPS + 3):
            check_step(me, model, step)
            states.append(state_of(model))
        status = accl.torch.autotune_status(model)
        assert status.done and status.steps <= STEPS
        assert len(set(states[3:])) >= 3 and states[-1] == states[-2]
        check_same_on_all_ranks(me, (states, status))


@pytest.mark.parametrize("view", [False, True], ids=["copies", "views"])
@on_ranks
def test_accumulation_unused_parameters_and_evaluation(me, view):
    def some(rank, step):
        unused = ((rank + step) % 7, 7)
        return [None if i in unused else g for i, g in enumerate(gradients_of(rank, step))]

    with tuning(me, 30) as group:
        model = wrap(me, group, find_unused_parameters=True, gradient_as_bucket_view=view)
        model.broadcast_buffers = False  # So that one rank may run a forward pass alone.
        counts = set()
        for step in range(0, 90, 3):
            with model.no_sync():
                model(some(me.rank, step)).backward()
            if step > 3 and me.rank == step % me.size:
                model(some(0, 0))  # Without no_grad.
            model(some(me.rank, step + 1)).backward()
            counts.add(bucket_count(model))
            if me.rank == step % me.size:
                with torch.no_grad():
                    model(some(0, 0))
            sent = me.each(some, step) + me.each(some, step + 1)
            same(take_gradients(model), mean_of(sent, me.size))
        assert len(counts) > 1 and accl.torch.autotune_status(model).done


@pytest.mark.parametrize("unused", [False, True], ids=["plain", "find_unused"])
@on_ranks
def test_ranks_that_have_joined_switch_too(me, unused):
    lengths = [7, 20, 0, 11][: me.size]
    with tuning(me) as group:
        model = wrap(me, group, find_unused_parameters=unused)
        for _ in range(2):
            with model.join():
                for step in range(lengths[me.rank]):
                    active = [gradients_of(r, step) for r in range(me.size) if step < lengths[r]]
                    same(reduce(model, gradients_of(me.rank, step)), mean_of(active, me.size))
            check_same_on_all_ranks(me, (state_of(model), accl.torch.autotune_status(model)))
        assert accl.torch.autotune_status(model).done


@on_ranks
def test_a_model_that_is_frozen_when_tuning_begins_is_tuned(me):
    with tuning(me, ACCL_AUTOTUNE="0") as group:
        model = wrap(me, group)
        model.requires_grad_(False)
        accl.torch.autotune(model, steps=8)
        model.requires_grad_(True)
        for step in range(8):
            check_step(me, model, step)
        assert accl.torch.autotune_status(model).done


@on_ranks
def test_a_late_hook_keeps_the_buckets_and_undoes_the_rule_on_trial(me):
    with tuning(me, 200) as group, pretend_times(lambda: 1000), printing(me, "given a comm hook"):
        model = wrap(me, group)
        for step in range(200):
            check_step(me, model, step)
            if models.backend_of(model).rules():
                break
        layout = build.load_reducer().layout(model.reducer)
        model.register_comm_hook(group, default_hooks.allreduce_hook)
        for step in range(2):
            check_step(me, model, step)
        assert state_of(model) == repr((layout, []))
        assert accl.torch.autotune_status(model).done


@on_ranks
def test_two_models_in_one_backward_pass_take_turns(me):
    with tuning(me, 24) as group:
        pair = [wrap(me, group), wrap(me, group, gradient_as_bucket_view=True)]
        for step in range(48):
            sum(model(gradients_of(me.rank, step + i)) for i, model in enumerate(pair)).backward()
            for i, model in enumerate(pair):
                same(take_gradients(model), mean_of(me.each(gradients_of, step + i)))
            statuses = [accl.torch.autotune_status(model) for model in pair]
            assert sum(status.steps > 0 and not status.done for status in statuses) <= 1
        assert all(status.done for status in statuses)


@cpu_only
@on_ranks
def test_a_model_that_stops_training_loses_its_turn(me):
    with tuning(me, 20) as group, mock.patch.object(autotuner, "TIMEOUT_STEPS", 3):
        first, second = wrap(me, group), wrap(me, group)
        for step in range(8):
            check_step(me, first, step)
        if me.rank == 0:  # The ranks need not agree on when it goes.
            weight = weakref.ref(first.module.weights[0])
            del first
            gc.collect()
            assert weight() is None
        for step in range(23):
            check_step(me, second, step)
        assert accl.torch.autotune_status(second).done


@on_ranks
def test_it_keeps_the_fastest_and_then_is_gone(me):
    def cost():
        rules = models.backend_of(model).rules()
        return 1000 * bucket_count(model) + (0 if rules and rules[0].connections == 2 else 5000)

    with (
        tuning(me, 400, ACCL_AUTOTUNE="0") as group,
        pretend_times(cost),
        mock.patch.object(autotuner, "TRIAL_STEPS", 1),
        printing(me, "connections=2"),
    ):
        model = wrap(me, group, bucket_cap_mb=1e-6)  # Far below any parameter's size.
        assert accl.torch.autotune_status(model) is None
        assert accl.torch.autotune(model)
        while not (status := accl.torch.autotune_status(model)).done:
            check_step(me, model, status.steps)
        assert status.chosen.keys() == {"bucket_bytes", "connections"} and status.speedup > 5
        assert cost() == 1000
        backend = models.backend_of(model)
        assert autotuner.tuners[model]._watch is None
        before = backend._get_sequence_number_for_group()
        check_step(me, model, 0)
        assert backend._get_sequence_number_for_group() == before + 2  # A buffer and a bucket.


@cpu_only
@on_ranks
def test_it_reaches_one_bucket_and_a_far_slice(me):
    """As on a link with a delay, where each call and each slice costs round trips."""

    def cost():
        rules = models.backend_of(model).rules()
        is_long = rules and (rules[0].slice_bytes or 0) >= 4 * usual
        return 1000 * bucket_count(model) + (0 if is_long else 500)

    with (
        tuning(me, 400, ACCL_AUTOTUNE="0") as group,
        pretend_times(cost),
        mock.patch.object(autotuner, "TRIAL_STEPS", 1),
    ):
        shapes = [(1 << 18,)] * 3
        model, zeros = wrap(me, group, Probe(shapes), bucket_cap_mb=None), [torch.zeros(1)] * 3
        usual = models.backend_of(model).candidates("all_reduce", 3 << 20)[0].slice_bytes
        accl.torch.autotune(model, steps=32)
        while not accl.torch.autotune_status(model).done:
            model(zeros).backward()
        assert cost() == 1000


@pytest.mark.parametrize("method", ["powersgd", "bf16", "int8"])
@on_ranks
def test_with_compression(me, method):
    with tuning(me, 24, ACCL_COMPRESSION=method, ACCL_POWERSGD_START="6") as group:
        model = wrap(me, group)
        with mock.patch.dict("os.environ", ACCL_AUTOTUNE="0"):
            untuned = wrap(me, group)
        counts, states = set(), set()
        for step in range(25):
            gradients = [gradient * 1.001 for gradient in gradients_of(me.rank, step)]
            found, expected = reduce(model, gradients), reduce(untuned, gradients)
            torch.testing.assert_close(
                found, expected, rtol=0.01, atol=2 if method != "int8" else 12
            )
            if step > 1:
                counts.add(bucket_count(model))
                states.add(state_of(model))
        assert len(states) > 1 and (len(counts) == 1) == (method == "powersgd")


@cuda_only
@on_ranks
def test_a_captured_step_ends_it(me):
    with tuning(me) as group, printing(me, "a CUDA graph has captured"):
        inputs = [me.put(gradient) for gradient in gradients_of(me.rank)]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            model = wrap(me, group)
            for _ in range(12):
                reduce(model, inputs)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            model(inputs).backward()
        graph.replay()
        same(take_gradients(model), mean_of(me.each(gradients_of)))
        assert accl.torch.autotune_status(model).done
        del graph
