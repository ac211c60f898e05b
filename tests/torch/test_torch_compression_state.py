"""A job that resumes with compression's state goes on as it would have, to the bit."""

import io

import pytest
import torch

import accl
import accl.torch
from ddp_probe import SHAPES, Probe, gradients_of, group_with, take_gradients, wrap
from torch_ranks import cpu_only, on_ranks, same


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def run(me, model, scaler, steps):
    """Step 4 overflows, and the scale changes every other step."""
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0), []
    for step in steps:
        gradients = [gradient * 1.001 for gradient in gradients_of(me.rank, step)]
        if step == 4 and me.rank == 1:
            gradients[0][0, 0] = torch.inf
        scaler.scale(model(gradients)).backward()
        scaler.step(optimizer)
        scaler.update()
        found.append(take_gradients(model))
    return found


@pytest.mark.parametrize(
    ("method", "option"),
    [
        ("int8", "gradient_as_bucket_view"),
        ("int8", "static_graph"),
        ("powersgd+fp16", "find_unused_parameters"),
        ("batched_powersgd", "broadcast_buffers"),
    ],
)
@on_ranks
def test_a_resumed_job_gets_the_same_gradients(me, method, option):
    def start():
        model = wrap(me, group, **{option: True})
        assert accl.torch.compress(model, method, powersgd_start=3)
        return model, torch.amp.GradScaler(me.device.type, growth_interval=2)

    with group_with(me) as group:
        model, scaler = start()
        expected, saved = [], {}
        for step in range(8):
            states = accl.torch.compression_state_dict(model), scaler.state_dict()
            saved[step] = through_a_file(states)
            expected += run(me, model, scaler, [step])
        # Before anything, before PowerSGD begins, and after the skipped step and a good one.
        for step in (0, 3, 5, 6):
            model, scaler = start()
            accl.torch.load_compression_state_dict(model, saved[step][0])
            scaler.load_state_dict(saved[step][1])
            same(run(me, model, scaler, range(step, 8)), expected[step:])
        accl.torch.load_compression_state_dict(model, saved[6][0])  # Going back in a live model.
        scaler.load_state_dict(saved[6][1])
        same(run(me, model, scaler, [6]), expected[6:7])
        assert not run(me, *start(), [6])[0][0].equal(expected[6][0])


@cpu_only
@on_ranks
def test_a_state_that_does_not_fit_is_refused(me):
    def state_of(method, module=None, **options):
        model = wrap(me, group, module)
        accl.torch.compress(model, method, **options)
        return model, accl.torch.compression_state_dict(model)

    with group_with(me) as group:
        model, state = state_of("powersgd")
        cases = {
            "did not come from": model.state_dict(),
            "its version is 2, and this ACCL reads 1": state | {"version": 2},
            "saved for int8, but this model has powersgd": state_of("int8")[1],
            "saved for powersgd of rank 2": state_of("powersgd", powersgd_rank=2)[1],
            "by 8 ranks, but there are now 4": state | {"ranks": 8},
            f"by rank {me.next}, but this is rank {me.rank}": state | {"rank": me.next},
            "other shapes": state_of("powersgd", Probe(SHAPES[::-1]))[1],
            "damaged": state | {"buckets": [[0, 99]]},
        }
        for message, wrong in cases.items():
            with pytest.raises(accl.InvalidArgumentError, match=message):
                accl.torch.load_compression_state_dict(model, wrong)
        # One rank's bad file, or a file from another step, stops them all.
        with pytest.raises(accl.InvalidArgumentError if me.rank == 2 else accl.MismatchError):
            accl.torch.load_compression_state_dict(model, {} if me.rank == 2 else state)
        with pytest.raises(accl.MismatchError, match="rank 1 called load_compression_state_dict"):
            accl.torch.load_compression_state_dict(model, state | {"steps": int(me.rank == 1)})
        accl.torch.load_compression_state_dict(model, state)
        accl.torch.load_compression_state_dict(*state_of("bf16"))
