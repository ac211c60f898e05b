"""A checkpoint that is saved on another thread, through the group that goes on training."""

import time
import warnings

import torch
import torch.distributed as dist

from torch_ranks import on_ranks, same, sample


@on_ranks
def test_async_save_has_an_order_of_its_own(me, tmp_path):
    import torch.distributed.checkpoint as checkpoint

    state = {f"weight {me.rank}": sample(me.rank)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for folder in (tmp_path / "first", tmp_path / "second"):
            saving = checkpoint.async_save(state, checkpoint_id=folder)
            time.sleep(0.2 * (me.rank == 0))  # Here the other thread's first call comes first.
            for _ in range(5):
                tensor = me.put(sample(me.rank))
                dist.all_reduce(tensor)
                dist.barrier()
                same(tensor, sum(me.each(sample)))
            saving.result()
            loaded = {f"weight {rank}": torch.zeros(37) for rank in range(me.size)}
            checkpoint.load(loaded, checkpoint_id=folder)
            same(list(loaded.values()), me.each(sample))
