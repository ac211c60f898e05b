"""Torch has `reconfigure` from 2.14 on. With an older torch, conftest.py leaves this module out."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranks import Ranks
from torch_ranks import LOOPBACK, TIMEOUT, fails


def start(me, path, name="accl"):
    store = dist.FileStore(str(path), -1)
    place = {"store": store, "rank": me.rank, "world_size": me.size}
    dist.init_process_group(name, timeout=TIMEOUT, enable_reconfigure=True, **place)
    me.state["hooks"] = []
    backend().register_abort_hook(1, lambda: me.state["hooks"].append(dist.get_world_size()))
    assert dist._supports_reconfigure() and backend().name() == "accl"
    with fails("until it is reconfigured"):
        dist.barrier()
    return dist._get_reconfigure_handle()


def backend():
    return dist.group.WORLD._get_backend(torch.device("cpu"))


def members(me):
    """In the group's order."""
    found = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    found[dist.get_rank()] = me.rank
    dist.all_reduce(found)
    return found.tolist()


def reconfigure(me, uuid, handles, seconds=20):
    work = dist._reconfigure(uuid, handles, timeout=timedelta(seconds=seconds))
    assert work.is_completed() and work.wait()
    return members(me)


def blamed(me):
    with pytest.raises(dist.DistBackendError) as caught:
        members(me)
    return caught.value.global_ranks, me.state["hooks"]


@pytest.fixture
def ranks(tmp_path):
    with Ranks(3, {**LOOPBACK, "TORCH_FR_DUMP_TEMP_FILE": str(tmp_path / "trace")}) as three:
        yield three


@pytest.mark.parametrize("loss", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_is_left_out_and_replaced(ranks, tmp_path, loss):
    a, b, c = ranks.run(start, tmp_path / "store")
    assert ranks.run(reconfigure, 1, [b, a, c]) == [[1, 0, 2]] * 3
    ranks.run(set_timeout, 1)
    ranks.signal(1, loss)
    assert ranks.run(blamed, on=[0, 2]) == [((1,), [3])] * 2
    ranks.run(set_timeout, 20, on=[0, 2])
    assert ranks.run(reconfigure, 2, [c, a], on=[0, 2]) == [[2, 0]] * 2

    ranks.replace(1)
    (b,) = ranks.run(start, tmp_path / "store", on=[1])
    assert ranks.run(reconfigure, 3, {a, b, c}) == [[0, 1, 2]] * 3
    assert ranks.run(train) == pytest.approx([1.0] * 3)
    ranks.signal(2, signal.SIGKILL)
    assert ranks.run(blamed, on=[0, 1]) == [((2,), [3, 3]), ((2,), [3])]
    assert [outcome.exit_code for outcome in ranks.exit([0, 1])] == [0, 0]


def set_timeout(me, seconds):
    backend().set_timeout(timedelta(seconds=seconds))


def train(me):
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(1, 1), process_group=dist.new_group()
    )
    model(torch.full((1,), float(me.rank))).backward()
    return model.module.weight.grad.item()


def refuse(me, handles):
    own = handles[me.rank]
    for uuid, given, seconds, words in [
        (1, handles, 20, "uuid 1 was already used"),
        (2, [], 20, "own handle"),
        (2, [one for one in handles if one != own], 20, "own handle"),
        (2, [*handles, own], 20, "twice"),
        (2, [own, "gloo:0:-1:0:"], 20, "'gloo:0:-1:0:' is not the reconfigure handle"),
        (2, handles, 0, "timeout above 0"),
        (2, handles[me.rank :] + handles[: me.rank], 0.5, "timed out.*same uuid and handles"),
    ]:
        with fails(words):
            reconfigure(me, uuid, given, seconds)
    return members(me), me.state["hooks"]


def test_a_reconfigure_that_fails_leaves_the_group_as_it_was(ranks, tmp_path):
    handles = ranks.run(start, tmp_path / "store")
    ranks.run(reconfigure, 1, handles)
    assert ranks.run(refuse, handles) == [([0, 1, 2], [])] * 3
    assert ranks.run(reconfigure, 2, handles[::-1]) == [[2, 1, 0]] * 3


def leave_calls_pending(me, handles):
    pending = [dist.irecv(torch.zeros(1), (me.rank + 1) % me.size)]
    if me.rank == 0:
        pending.append(dist.all_reduce(torch.zeros(1), async_op=True))
    result = reconfigure(me, 2, handles)
    for work in pending:
        with fails():
            work.wait()
    return result


def come_late(me):
    time.sleep(3 * (me.rank == 0))
    return members(me)


def count_resources(me, handles, first):
    for uuid in range(first, first + 20):
        reconfigure(me, uuid, handles[uuid % 3 :] + handles[: uuid % 3])
    dist.barrier()
    mappings = Path("/proc/self/maps").read_text().count("memfd:")
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), mappings  # noqa: PTH208


def test_the_old_group_ends_and_leaves_nothing_behind(ranks, tmp_path):
    handles = ranks.run(start, tmp_path / "store")
    ranks.run(reconfigure, 1, handles)
    assert ranks.run(leave_calls_pending, handles) == [[0, 1, 2]] * 3
    ranks.run(reconfigure, 3, handles, 2)
    assert ranks.run(come_late) == [[0, 1, 2]] * 3  # Calls have the group's own timeout.
    before, after = (ranks.run(count_resources, handles, first) for first in (12, 42))
    for old, new in zip(before, after, strict=True):
        assert all(now <= then + 3 for then, now in zip(old, new, strict=True)), (before, after)


def destroy(me, handles):
    group = dist.group.WORLD
    dist.destroy_process_group()
    with fails("destroyed"):
        dist._reconfigure(2, handles, group)


def test_under_accl_run(tmp_path):
    with Ranks(2, {**LOOPBACK, "ACCL_ENABLE": "1"}) as ranks:
        handles = ranks.run(start, tmp_path / "store", "gloo")
        assert ranks.run(reconfigure, 1, handles) == [[0, 1]] * 2
        ranks.run(destroy, handles)
