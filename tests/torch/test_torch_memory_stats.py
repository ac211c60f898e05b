"""Torch has these calls from 2.12 on. With an older torch, conftest.py leaves this module out."""

import torch.distributed as dist

from torch_ranks import fails, on_ranks, same, sample


@on_ranks
def test_no_memory_can_be_suspended(me):
    backend = dist.group.WORLD._get_backend(me.device)
    stats = backend.memory_stats()
    held = stats["total"] if me.device.type == "cuda" else 0
    assert stats == {"suspend": 0, "suspended": 0, "persist": held, "total": held}
    with fails(r"suspend\(\) is not supported", f"holds {held >> 20} MiB"):
        backend.suspend()
    with fails(r"resume\(\) is not supported"):
        backend.resume()
    dist.all_reduce(tensor := me.put(sample(me.rank)))
    same(tensor, sum(me.each(sample)))
