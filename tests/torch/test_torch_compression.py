"""Which tensors ACCL_COMPRESSION and accl.torch.compress cast, and who wins over them."""

import contextlib
import copy
import os
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import accl
import accl.torch
from ddp_probe import Probe, gradients_of, group_with, mean_of, printing, reduce, wrap
from torch_ranks import TIMEOUT, cpu_only, fails, on_ranks, same

FINE = 1 + 2**-13  # Neither 16-bit type can hold it, and its sums are exact in float32.
ERRORS = {"bf16": 2**-7, "fp16": 2**-10, "int8": 2**-6}


def fine(rank, step=0):
    return [gradient * FINE for gradient in gradients_of(rank, step)]


def check_cast(actual, expected, method="bf16"):
    """Close to the truth, and really rounded."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=240 * ERRORS[method])
    pairs = zip(actual, expected, strict=True)
    assert not any(a.equal(e) for a, e in pairs if e is not None and e.numel() > 1)


@pytest.mark.parametrize("method", ERRORS)
@on_ranks
def test_gradients_are_cast_and_nothing_else(me, method):
    with group_with(me, ACCL_COMPRESSION=method) as group:
        for options in ({}, {"static_graph": True}, {"gradient_as_bucket_view": True}):
            model = wrap(me, group, **options)
            for step in range(3):
                model.module.kept.fill_(FINE + me.rank)
                found = reduce(model, fine(me.rank, step))
                check_cast(found, mean_of(me.each(fine, step)), method)
                same(model.module.kept, torch.full((1000,), FINE))
            copies = [None] * me.size
            dist.all_gather_object(copies, found)
            same(copies, [found] * me.size)
        # Not even the user's all_reduce of a bucket itself.
        for bucket in model.reducer._get_zeros_like_grad_buckets():
            dist.all_reduce(bucket.buffer().fill_(FINE), group=group)
            assert (bucket.buffer() == me.size * FINE).all()
        model(fine(me.rank)).backward()
        view = model.module.weights[0].grad.fill_(FINE)
        dist.all_reduce(view, group=group)
        assert (view == me.size * FINE).all()


@on_ranks
def test_accumulation_and_unused_parameters(me):
    def some(rank, step):
        return [None if i in (rank, 7) else g for i, g in enumerate(fine(rank, step))]

    with group_with(me, ACCL_COMPRESSION="bf16") as group:
        model = wrap(me, group, find_unused_parameters=True)
        with model.no_sync():
            model(some(me.rank, 0)).backward()
        expected = mean_of(me.each(some, 0) + me.each(some, 1), me.size)
        check_cast(reduce(model, some(me.rank, 1)), expected)


@pytest.mark.parametrize("method", ["bf16", "int8", "powersgd"])
@on_ranks
def test_join_divides_as_asked(me, method):
    with group_with(me, ACCL_COMPRESSION=method) as group:
        for by_all in (True, False):
            model = wrap(me, group)
            with model.join(divide_by_initial_world_size=by_all):
                for step in range(2 * me.rank):  # Rank 0 has no inputs at all.
                    active = [fine(rank, step) for rank in range(me.size) if step < 2 * rank]
                    expected = mean_of(active, me.size if by_all else None)
                    found = reduce(model, fine(me.rank, step))
                    if method in ERRORS:
                        check_cast(found, expected, method)
                    else:  # It has not begun.
                        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("method", ["fp16", "int8", "powersgd+fp16", "batched_powersgd"])
@on_ranks
def test_grad_scaler_skips_an_overflow_and_goes_on(me, method):
    with group_with(me, ACCL_COMPRESSION=method, ACCL_POWERSGD_START="2") as group:
        model = wrap(me, group)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        scaler = torch.amp.GradScaler(me.device.type, init_scale=2.0**20)
        for step in range(6):
            gradients = gradients_of(me.rank, step)
            if step == 3 and me.rank == 1:
                gradients[0][2, 3] = float("inf")
            scaler.scale(model(gradients)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert scaler.get_scale() == 2.0 ** (20 if step < 3 else 19)
        assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks
def test_int8_sends_later_what_it_rounds_away(me, dtype):
    gradients = [torch.full((3000,), 2.0**-11), torch.full((64, 32), -(2.0**-11))]
    for gradient in gradients:
        gradient.view(-1)[::16] = 1
    with group_with(me, ACCL_COMPRESSION="int8") as group:
        model = wrap(me, group, Probe([gradient.shape for gradient in gradients], dtype))
        found = [[mean.float() for mean in reduce(model, gradients)] for _ in range(48)]
        assert found[0][0][1:16].count_nonzero() == 0
        for mean, gradient in zip(mean_of(found), gradients, strict=True):
            torch.testing.assert_close(mean, gradient, rtol=0.3, atol=0)


@on_ranks
def test_copies_compress_too(me):
    default = "torch.nn.parallel.distributed._get_default_group"  # Torch copies no other models.
    with group_with(me) as group, mock.patch(default, lambda: group):
        model = wrap(me, group)
        assert accl.torch.compress(model, "bf16")
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
            check_cast(reduce(twin, fine(me.rank)), mean_of(me.each(fine)))


@cpu_only
@on_ranks
def test_the_call_overrules_the_setting_at_any_step(me):
    with group_with(me, ACCL_COMPRESSION="powersgd") as group, printing(me):
        model = wrap(me, group)
        for method in ("fp16", "int8", "none", "bf16"):
            assert accl.torch.compress(model, method) == (method != "none")
            found, expected = reduce(model, fine(me.rank)), mean_of(me.each(fine))
            same(found, expected) if method == "none" else check_cast(found, expected, method)


@pytest.mark.parametrize("method", ["bf16", "int8", "powersgd+bf16"])
@on_ranks
def test_a_users_hook_wins(me, method):
    def doubling(group, bucket):
        return default_hooks.allreduce_hook(group, bucket).then(lambda done: 2 * done.value())

    settings = {"ACCL_COMPRESSION": method, "ACCL_POWERSGD_START": "2"}
    with group_with(me, **settings) as group, printing(me, "a comm hook of its own, which wins"):
        for factor in (2, 1):
            model = wrap(me, group)
            with torch.no_grad():
                model(fine(0))
            if factor == 2:
                model.register_comm_hook(group, doubling)
            else:
                model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
            assert not accl.torch.compress(model, method)
            for step in range(3):
                expected = [factor * mean for mean in mean_of(me.each(fine, step))]
                same(reduce(model, fine(me.rank, step)), expected)
            with pytest.raises(RuntimeError, match="only be called once"):
                model.register_comm_hook(group, doubling)


@cpu_only
@on_ranks
def test_a_setting_that_cannot_apply_says_so_once(me):
    def check_untouched(group, dtype=torch.float32):
        for _ in range(2):
            model = wrap(me, group, Probe(dtype=dtype))
            expected = [mean.to(dtype) for mean in mean_of(me.each(fine))]
            same(reduce(model, fine(me.rank)), expected)

    with group_with(me, hosts=1, ACCL_COMPRESSION="bf16") as group, printing(me, "on one host"):
        check_untouched(group)
    with group_with(me, ACCL_COMPRESSION="fp16") as group, printing(me, "gradients in float32"):
        check_untouched(group, torch.float64)
    both = mock.patch.dict(os.environ, ACCL_COMPRESSION="powersgd", ACCL_AUTOTUNE="1")
    with both, printing(me, "powersgd compression is off", "group is not ACCL's"):
        check_untouched(dist.new_group(backend="gloo", timeout=TIMEOUT))


@cpu_only
@on_ranks
def test_ranks_that_differ_get_an_error(me):
    differences = [
        ("ACCL_COMPRESSION", "bf16"),
        ("ACCL_POWERSGD_RANK", "2"),
        ("ACCL_POWERSGD_START", "5"),
        ("ACCL_AUTOTUNE", "1"),
    ]
    for name, value in differences:
        odd = mock.patch.dict(os.environ, {name: value}) if me.rank == 1 else None
        with odd or contextlib.nullcontext(), fails(f"{name}={value}"):
            dist.new_group(timeout=TIMEOUT)
    model = wrap(me, None)
    with pytest.raises(accl.MismatchError, match=r"rank 2 called compress\('fp16'.*'bf16'"):
        accl.torch.compress(model, "fp16" if me.rank == 2 else "bf16")
    with pytest.raises(accl.MismatchError, match=r"rank 1 called autotune\(steps=11\)"):
        accl.torch.autotune(model, steps=10 + me.rank)
    same(reduce(model, fine(me.rank)), mean_of(me.each(fine)))


@cpu_only
@on_ranks
def test_bad_arguments(me):
    model = wrap(me, None)
    cases = [
        ("not one of: none, fp16", lambda: accl.torch.compress(model, "int4")),
        ("powersgd_rank must", lambda: accl.torch.compress(model, "powersgd", powersgd_rank=0)),
        ("from 2, not 1", lambda: accl.torch.compress(model, "powersgd", powersgd_start=1)),
        ("model, not Linear", lambda: accl.torch.compress(nn.Linear(1, 1), "bf16")),
        ("steps must", lambda: accl.torch.autotune(model, steps=0)),
    ]
    for pattern, call in cases:
        with pytest.raises(accl.InvalidArgumentError, match=pattern):
            call()


@pytest.mark.parametrize("value", ["1", "-3", "2.5", "1e3", "soon", "99999999999"])
def test_a_bad_start_is_refused(monkeypatch, value):
    monkeypatch.setenv("ACCL_POWERSGD_START", value)
    with pytest.raises(accl.InvalidArgumentError, match="a whole number, from 2"):
        accl.setting("ACCL_POWERSGD_START")
