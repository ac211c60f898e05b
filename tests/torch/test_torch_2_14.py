"""Calls that torch has from 2.14 on. With an older torch, conftest.py leaves this module out."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from torch_ranks import (
    TIMEOUT,
    both_modes,
    cpu_only,
    fails,
    finish,
    on_ranks,
    same,
    sample,
    spare_group,
)


@both_modes
@pytest.mark.parametrize("layout", ["apart", "strided", "in place", "in another block", "empty"])
@on_ranks
def test_gather_single(me, layout, async_op):
    count = 0 if layout == "empty" else 37
    for root in (0, me.size - 1):
        whole = (
            me.blank(me.size, 2 * count)[:, ::2]
            if layout == "strided"
            else me.blank(me.size, count)
        )
        own = me.put(sample(me.rank, count))
        if layout.startswith("in "):
            own = whole[me.rank if layout == "in place" else me.next].copy_(own)
        finish(dist.gather_single(own, whole if me.rank == root else None, root, async_op=async_op))
        if me.rank == root:
            same(whole, torch.stack(me.each(sample, count)))


@on_ranks
def test_gather_single_into_the_wrong_size_fails_on_every_rank(me):
    with spare_group() as group, fails("has 3 elements, but needs"):
        dist.gather_single(me.blank(4), me.blank(3) if me.rank == 0 else None, 0, group)
        dist.barrier(group)


@cpu_only
@on_ranks
def test_torchs_compiler_can_extend_the_timeout(me):
    with spare_group(timedelta(minutes=10)) as group:
        group.set_timeout(timedelta(seconds=0.2))
        dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(TIMEOUT)
        if me.rank == 1:
            time.sleep(0.8)
        dist.all_reduce(tensor := me.put(sample(me.rank)), group=group)
        same(tensor, sum(me.each(sample)))


@cpu_only
@on_ranks
def test_calls_that_accl_lacks_say_so(me):
    backend = dist.group.WORLD._get_backend(me.device)
    assert not (backend.supports_reconfigure or backend.supports_window)
    with fails("enable_reconfigure=True"):
        dist._get_reconfigure_handle()
    with fails("enable_reconfigure=True"):
        dist._reconfigure(1, [])
