import torch
import torch.distributed as dist

from accl.tuning import Rule
from torch_ranks import on_ranks, same, sample


@on_ranks
def test_the_backend_lists_candidates_and_follows_rules(me):
    backend, cuda = dist.group.WORLD._get_backend(me.device), me.device.type == "cuda"
    works = []
    for candidate in backend.candidates("all_reduce", 1 << 18, cuda):
        rules = [Rule(cuda=cuda, algorithm=candidate.algorithm, slice_bytes=1 << 15, channels=2)]
        backend.set_rules(rules)
        assert backend.rules() == rules
        tensor = me.put(sample(me.rank, 1 << 16))
        works.append((tensor, dist.all_reduce(tensor, async_op=True)))
    backend.set_rules([])
    assert len(works) > 1
    for tensor, work in works:
        work.wait()
        same(tensor, torch.stack(me.each(sample, 1 << 16)).sum(0))
