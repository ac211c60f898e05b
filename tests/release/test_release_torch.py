"""A torch program from the docs of release 0.1.0, and that release's checkpoint.

These tests pass on that release too.
"""

import os
import runpy
import shutil
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ranks import Ranks, free_port
from release_files import LOOPBACK, STORED, TRAINING

pytestmark = pytest.mark.timeout(900)
COMPILING = 600  # Seconds, since the first group may compile the adapter.
EXAMPLE = Path(__file__).parents[2] / "examples" / "elastic.py"


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, LOOPBACK) as started:
        yield started


def train(me, port, steps, checkpoint):
    argv = [str(EXAMPLE), "--steps", str(steps), *TRAINING.split(), str(checkpoint)]
    with mock.patch.object(sys, "argv", argv), mock.patch.dict(os.environ, MASTER_PORT=str(port)):
        runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_the_example_resumes_from_the_checkpoint(ranks, tmp_path):
    resumed, undisturbed = shutil.copy(STORED / "elastic.pt", tmp_path), tmp_path / "new.pt"
    first, _ = ranks.attempt(train, free_port(), 6, resumed, timeout=COMPILING)
    assert first.ok and "2 ranks start after step 3" in first.stderr, first
    ranks.run(train, free_port(), 6, undisturbed)
    ours, wanted = (torch.load(file, weights_only=True) for file in (resumed, undisturbed))
    assert ours["step"] == 6
    for part in (lambda state: state["model"], lambda state: state["optimizer"]["state"]):
        torch.testing.assert_close(part(ours), part(wanted), rtol=1e-3, atol=1e-4)


def program(me, store):
    import accl.torch
    from accl.tuning import Rule

    rank, peer = me.rank, 1 - me.rank
    start = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=60)}
    dist.init_process_group("accl", init_method=f"file://{store}", **start)
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    assert dist.get_backend() == backend.name() == "accl"
    backend.set_rules([Rule("all_reduce", min_bytes=16 << 20, channels=2), *backend.rules()])
    assert backend.rules()[0].channels == 2 and backend.candidates("all_reduce", 1 << 20)

    mine, other, both = torch.tensor([rank + 1.0]), torch.zeros(1), torch.zeros(2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(total := mine.clone(), dist.ReduceOp.AVG, async_op=True).wait()
    assert total == 1.5
    assert {"accl:all_reduce", "record_param_comms"} <= {event.name for event in profile.events()}
    dist.all_gather(list(both.split(1)), mine)
    assert both.tolist() == [1, 2]
    dist.reduce_scatter(other, list(both.split(1)))
    assert other == 2 * mine
    dist.all_to_all_single(swapped := torch.zeros(2), both)
    assert swapped.tolist() == [rank + 1] * 2
    dist.all_gather_object(names := [None, None], f"rank {rank}")
    assert names == ["rank 0", "rank 1"]
    dist.all_reduce(sparse := torch.eye(2)[rank].to_sparse())
    assert sparse.to_dense().tolist() == [1, 1]
    batch = [dist.P2POp(dist.isend, mine, peer), dist.P2POp(dist.irecv, other, peer)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert other == peer + 1
    sent = dist.isend(mine, peer, tag=3)
    assert dist.recv(other, tag=3) == peer and sent.wait()

    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    assert accl.torch.autotune_status(model) is None
    assert accl.torch.compress(model, "powersgd", powersgd_rank=2, powersgd_start=500) is True
    accl.torch.autotune(model, steps=400)
    model(mine).sum().backward()
    assert model.module.weight.grad == 1.5
    status = accl.torch.autotune_status(model)
    assert not status.done and all(hasattr(status, key) for key in ("steps", "chosen", "speedup"))

    with pytest.raises(dist.DistBackendError):
        dist.all_reduce(mine, dist.ReduceOp.BAND)
    dist.barrier()
    with pytest.raises(dist.DistBackendError, match="all_reduce") as caught:
        dist.all_reduce(torch.ones(rank + 1))
    assert list(caught.value.ranks) == accl.torch.ranks_at_fault(dist.group.WORLD)
    group = accl.torch.shrink(dist.group.WORLD)
    dist.all_reduce(mine)
    assert accl.torch.parent_ranks(group) == [0, 1] and mine == 3
    dist.destroy_process_group()

    accl.enable()
    dist.init_process_group("gloo", init_method=f"file://{store}.next", **start)
    assert dist.get_backend() == "gloo"
    assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "accl"
    dist.monitored_barrier()
    dist.destroy_process_group()


def test_a_torch_program(ranks, tmp_path):
    ranks.run(program, tmp_path / "store", timeout=COMPILING)
