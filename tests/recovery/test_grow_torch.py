"""Torch's default group takes in newcomers, and examples/spot.py trains through it."""

import contextlib
import re
import runpy
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest

from places import DEVICES
from ranks import Ranks

torch = pytest.importorskip("torch")
dist = torch.distributed

pytestmark = pytest.mark.usefixtures("adapter")

EXAMPLE = Path(__file__).parents[2] / "examples" / "spot.py"
ENV = {"NCCL_SOCKET_IFNAME": "lo", "TORCH_NCCL_BLOCKING_WAIT": "1"}
PROMPTLY = 90


@pytest.fixture
def store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def connect(me, port, device):
    me.state.update(store=dist.TCPStore("127.0.0.1", port), device=device)
    if me.rank < 2:
        timeout = timedelta(seconds=77)
        dist.init_process_group("accl", None, timeout, 2, me.rank, me.state["store"])


def describe(me):
    sums = set()
    for group in (None, dist.new_group()):
        tensor = torch.full((1000,), 1 << me.rank, device=me.state["device"])
        dist.all_reduce(tensor, group=group)
        sums |= set(tensor.tolist())
    timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
    return dist.get_rank(), dist.get_world_size(), sums, dist.get_backend(), timeout.seconds


def join(me):
    import accl.torch

    assert accl.torch.join(me.state["store"]) is dist.group.WORLD
    return describe(me)


def await_newcomers(me, count):
    import accl.torch

    while accl.torch.count_newcomers(me.state["store"]) != count:
        time.sleep(0.01)


def grow(me, count):
    import accl.torch

    assert accl.torch.grow(count, me.state["store"]) is dist.group.WORLD
    return describe(me)


def fail_to_grow(me):
    import accl.torch

    bystander = dist.new_group()
    with pytest.raises(dist.DistBackendError, match="0 of 1 newcomers"):
        accl.torch.grow(1, me.state["store"], wait=0.1)
    with pytest.raises(accl.InvalidArgumentError, match="destroy_process_group"):
        accl.torch.join(me.state["store"])
    with pytest.raises(accl.InvalidArgumentError, match="must be a torch"):
        accl.torch.grow(1, None)
    dist.barrier(bystander)


def join_in_vain(me):
    import accl.torch

    with pytest.raises(dist.DistBackendError, match="no job has called"):
        accl.torch.join(me.state["store"], wait=0.1)


def shrink(me):
    import accl.torch

    accl.torch.shrink(patience=0.5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_newcomer_follows_the_job_when_rank_0_freezes(store, device):
    with Ranks(4, ENV) as ranks:
        ranks.run(connect, store.port, device)
        ranks.run(join_in_vain, on=[2])
        ranks.run(fail_to_grow, on=[0, 1])
        ranks.start(join, on=[2])
        ranks.start(grow, 1, on=[0, 1])
        grown = [outcome.value or str(outcome) for outcome in ranks.collect(range(3), PROMPTLY)]
        assert grown == [(rank, 3, {0b111}, "accl", 77) for rank in range(3)]

        ranks.start(join, on=[3])
        ranks.run(await_newcomers, 1, on=range(3), timeout=PROMPTLY)
        ranks.signal(0, signal.SIGSTOP)
        ranks.run(shrink, on=[1, 2], timeout=PROMPTLY)
        ranks.start(grow, 1, on=[1, 2])
        grown = [outcome.value or str(outcome) for outcome in ranks.collect([1, 2, 3], PROMPTLY)]
        assert grown == [(rank, 3, {0b1110}, "accl", 77) for rank in range(3)]


def train(me):
    import accl.torch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
    for _ in range(4):
        model(torch.full((2, 32), me.rank + 1.0)).sum().backward()
    return accl.torch.compression_state_dict(model)["method"]


def test_a_newcomer_compresses_as_the_members_do(store):
    from accl.torch import build

    build.build(build.REDUCER)
    with Ranks(3, {**ENV, "ACCL_COMPRESSION": "powersgd", "ACCL_POWERSGD_START": "2"}) as ranks:
        ranks.run(connect, store.port, "cpu")
        ranks.start(join, on=[2])
        ranks.start(grow, 1, on=[0, 1])
        outcomes = ranks.collect(range(3), PROMPTLY)
        assert all(outcome.ok for outcome in outcomes), "\n".join(map(str, outcomes))
        assert ranks.run(train, timeout=PROMPTLY) == ["powersgd of rank 1"] * 3


def run_example(me, log, port, *flags):
    sys.argv = [str(EXAMPLE), "--store", f"127.0.0.1:{port}", "--steps", "200", *flags]
    with log.open("a", buffering=1) as file, contextlib.redirect_stdout(file):
        runpy.run_path(str(EXAMPLE), run_name="__main__")


def await_line(log, pattern):
    deadline = time.monotonic() + PROMPTLY
    while not re.search(pattern, log.read_text()):
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.005)


def import_adapter(me):
    from accl.torch.backend import load_adapter

    load_adapter()
    torch.optim.AdamW([torch.zeros(1)])  # The first takes seconds.


def final_losses(log):
    return [float(loss) for loss in re.findall(r"final loss (\S+)", log.read_text())]


def test_the_example_replaces_rank_0_and_reaches_the_loss_of_an_undisturbed_run(store, tmp_path):
    log, calm = tmp_path / "log", tmp_path / "calm"
    log.touch()
    flags = "--workers", "3", "--timeout", "60", "--pause", "0.01"
    with Ranks(4, {**ENV, "ACCL_TRANSPORT": "tcp"}) as ranks:
        ranks.run(import_adapter)
        ranks.start(run_example, log, store.port, *flags, on=[0])
        while store.add("arrivals", 0) == 0:
            assert not ranks.ready([0], 0.01), ranks.collect([0])[0]
        ranks.start(run_example, log, store.port, *flags, on=[1, 2])
        await_line(log, "step 50: loss")
        ranks.signal(0, signal.SIGKILL)
        await_line(log, ": 2 workers")
        ranks.start(run_example, log, store.port, *flags, on=[3])
        outcomes = ranks.collect([1, 2, 3], PROMPTLY)
        assert all(outcome.ok for outcome in outcomes), "\n".join(map(str, outcomes))
        assert re.findall(r"(\d) workers", log.read_text()) == ["3", "2", "3"]

        other = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        ranks.run(run_example, calm, other.port, "--workers", "1", "--pause", "0", on=[1])
    assert final_losses(log) == pytest.approx(final_losses(calm) * 3, rel=1e-4)
