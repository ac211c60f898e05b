"""NVIDIA's NCCL, as torch ships it, on the plugin. The C++ tests beside this one need no GPU."""

import contextlib
import datetime
import re
import signal

import pytest

from accl._paths import lib_dir
from ranks import Ranks

pytestmark = pytest.mark.gpu

COUNTS = (1, 1000, 70_001, 3_000_017)


@contextlib.contextmanager
def on_the_plugin():
    def environment(rank):
        return {
            "NCCL_NET_PLUGIN": str(lib_dir() / "libnccl-net-accl.so"),
            "NCCL_HOSTID": f"host{rank}",  # So NCCL lets them share a GPU, and uses its network.
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_RAS_ENABLE": "0",
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT",
            "TORCH_NCCL_BLOCKING_WAIT": "1",  # So that a failure raises, and ends no process.
        }

    with Ranks(3, environment) as started:
        for outcome in started.attempt(start, timeout=60):
            assert outcome.ok, outcome
            assert set(re.findall(r"via NET/(\w+)", outcome.stderr)) == {"ACCL"}, outcome
        yield started


@pytest.fixture(scope="module")
def ranks():
    with on_the_plugin() as started:
        yield started


def values(rank, count):
    import torch

    return (torch.arange(count, device="cuda") % 1009 * (rank + 1)).float()


def start(me):
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(0)
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=30))
    dist.all_reduce(torch.ones(1, device="cuda"))


def call_collectives(me, group=None):
    import torch
    import torch.distributed as dist

    everyone = range(me.size)
    for count in COUNTS:
        own = values(me.rank, count)
        total = own.clone()
        dist.all_reduce(total, group=group)
        assert torch.equal(total, sum(values(rank, count) for rank in everyone))

        blocks = own.new_zeros(me.size, count)
        dist.all_gather_into_tensor(blocks, own, group=group)
        assert torch.equal(blocks, torch.stack([values(rank, count) for rank in everyone]))

        dist.all_to_all_single(blocks, torch.stack([own + rank for rank in everyone]), group=group)
        assert torch.equal(blocks, torch.stack([values(r, count) + me.rank for r in everyone]))

        dist.broadcast(own, 1, group=group)
        assert torch.equal(own, values(1, count))


def use_another_group(me):
    import torch.distributed as dist

    group = dist.new_group()
    call_collectives(me, group)
    dist.destroy_process_group(group)


def reduce_much(me):
    import torch.distributed as dist

    # Only wait() looks for NCCL's errors, and a synchronous call does not go through it.
    dist.all_reduce(values(me.rank, COUNTS[-1]), async_op=True).wait()


def test_results_are_right(ranks):
    ranks.run(call_collectives, timeout=20)


def test_a_second_group_comes_and_goes(ranks):
    ranks.run(use_another_group, timeout=20)
    ranks.run(reduce_much, timeout=20)


def test_a_killed_rank_is_a_remote_error_that_names_it():
    with on_the_plugin() as ranks:
        ranks.run(reduce_much, timeout=20)
        ranks.signal(2, signal.SIGKILL)
        outcomes = ranks.attempt(reduce_much, on=[0, 1], timeout=15)
        report = "\n".join(map(str, outcomes))
        assert all("ncclRemoteError" in outcome.error for outcome in outcomes), report
        assert f"(host host2, pid {ranks.pid(2)})" in report
