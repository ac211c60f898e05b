import gc
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import accl
from torch_ranks import cpu_only, fails, on_ranks, spare_group


@cpu_only
@pytest.mark.parametrize("way", ["blocking", "wait", "future"])
@on_ranks
def test_hooks_have_run_once_before_the_error_is_raised(me, way):
    ran = []

    def slow():
        time.sleep(0.05)
        ran.append(bool(accl.stats()))  # It may call ACCL.

    with spare_group() as group:
        backend = group._get_backend(me.device)
        backend.register_abort_hook(1, lambda: 1 / 0)
        backend.register_abort_hook(2, slow)
        backend.register_abort_hook(3, lambda: ran.append("removed"))
        backend.unregister_abort_hook(3)
        dist.barrier(group)
        assert ran == []
        for _ in range(2):
            with pytest.raises(RuntimeError, match="elements"):
                work = dist.all_reduce(
                    me.blank(1 + me.rank), group=group, async_op=way != "blocking"
                )
                work.wait() if way == "wait" else work.get_future().wait()
            assert ran == [True]


@cpu_only
@on_ranks
def test_hooks_run_while_the_program_makes_no_call(me):
    with spare_group(timedelta(minutes=10)) as group:
        group.set_timeout(timedelta(seconds=0.1))
        ran = threading.Event()
        group._get_backend(me.device).register_abort_hook(1, ran.set)
        dist.barrier()
        if me.rank == 0:
            dist.all_reduce(me.blank(1), group=group, async_op=True)
        assert ran.wait(20)


@cpu_only
@on_ranks
def test_a_groups_hooks_are_its_own_and_end_with_it(me):
    ran = []

    def hook():
        ran.append(1)

    with spare_group() as group:
        backend = group._get_backend(me.device)
        backend.register_abort_hook(1, hook)
        with fails("must be a function"):
            backend.register_abort_hook(2, None)
        with spare_group() as other, fails("elements"):
            dist.all_reduce(torch.ones(1 + me.rank), group=other)
    dropped = weakref.ref(hook)
    del hook
    gc.collect()
    assert (ran, dropped()) == ([], None)
