"""Signal handlers run between calls, and Ctrl-C ends every kind of wait."""

import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from signals import seen_by_handler, signalled
from torch.nn.parallel import DistributedDataParallel

from torch_ranks import cpu_only, fails, on_ranks, spare_group

WAITS = {
    "call": lambda tensor, group: dist.all_reduce(tensor, group=group),
    "work": lambda tensor, group: dist.all_reduce(tensor, group=group, async_op=True).wait(),
    "future": lambda tensor, group: (
        dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
    ),
}


@cpu_only
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("wait", WAITS)
@on_ranks
def test_a_handler_sees_the_result_and_the_group_goes_on(me, wait, number):
    tensor = torch.ones(3)
    dist.barrier()
    seen = seen_by_handler(me.rank, number, lambda: WAITS[wait](tensor, None), tensor.tolist)
    assert seen == [[me.size] * 3]


@cpu_only
@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize("wait", ["future", "backward"])
@on_ranks
def test_ctrl_c_ends_a_wait_for_a_future(me, wait, presses):
    handler = signal.default_int_handler if presses == 1 else mock.Mock()
    with spare_group() as group:
        model = DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
        loss = model(torch.ones(2))
        if me.rank != 0:
            with fails("rank 0", "interrupted"):
                dist.recv(torch.ones(3), 0, group)
            return
        delays = [0.3, 0.7][:presses]
        with signalled(signal.SIGINT, handler, *delays), pytest.raises(KeyboardInterrupt):
            loss.backward() if wait == "backward" else WAITS[wait](torch.ones(3), group)
        assert presses == 1 or not handler.called
