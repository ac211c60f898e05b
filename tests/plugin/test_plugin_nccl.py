"""NVIDIA's NCCL, as torch ships it, on the plugin. The C++ tests beside this one need no GPU."""

import datetime
import re
import signal

import pytest

from accl._paths import lib_dir
from ranks import Ranks

pytestmark = pytest.mark.gpu

COUNTS = (1, 1000, 70_001, 3_000_017)


@pytest.fixture(scope="module")
def ranks():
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
    import torch
    import torch.distributed as dist

    dist.all_reduce(values(me.rank, COUNTS[-1]))
    torch.cuda.synchronize()


def test_results_are_right_and_a_killed_rank_is_a_remote_error(ranks):
    for outcome in ranks.attempt(start, timeout=60):
        assert outcome.ok, outcome
        assert set(re.findall(r"via NET/(\w+)", outcome.stderr)) == {"ACCL"}, outcome
    print(re.findall(r"NCCL version \S+|Loaded net plugin .*", outcome.stderr))
    ranks.run(call_collectives, timeout=40)
    ranks.run(use_another_group, timeout=40)
    ranks.run(reduce_much, timeout=20)

    ranks.signal(2, signal.SIGKILL)
    outcomes = ranks.attempt(reduce_much, on=[0, 1], timeout=20)
    for outcome in outcomes:
        assert "ncclRemoteError" in outcome.error, outcome
    named = f"(host host2, pid {ranks.pid(2)})"
    assert any(named in outcome.stderr for outcome in outcomes), "\n".join(map(str, outcomes))
