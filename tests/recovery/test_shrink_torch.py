import os
import signal
from datetime import timedelta

import pytest

from places import DEVICES
from ranks import Ranks, free_port

torch = pytest.importorskip("torch")
dist = torch.distributed

pytestmark = pytest.mark.usefixtures("adapter")

ENV = {"TORCH_NCCL_BLOCKING_WAIT": "1", "NCCL_SOCKET_IFNAME": "lo"}
TIMEOUT = timedelta(seconds=60)


def total(me, group=None):
    """The same on the CPU and on the job's device."""
    sums = set()
    for device in ("cpu", me.state["device"]):
        tensor = torch.full((1000,), 1 << me.rank, device=device)
        dist.all_reduce(tensor, group=group)
        sums |= set(tensor.tolist())
    dist.barrier(group)
    (only,) = sums
    return only


def join(me, device, backend, **place):
    me.state["device"] = device
    bound = torch.device("cuda:0") if device == "cuda" else None
    dist.init_process_group(backend, timeout=TIMEOUT, device_id=bound, **place)
    return total(me)


def blamed(me):
    from accl.torch import ranks_at_fault

    with pytest.raises(dist.DistBackendError) as caught:
        dist.all_reduce(torch.ones(1000, device=me.state["device"]))
    assert list(caught.value.ranks) == ranks_at_fault()
    return ranks_at_fault()


def shrink_a_part(me):
    part = dist.new_group([1, 2, 3])
    me.state["bystander"] = dist.new_group([0, 1, 3])
    if me.rank in (1, 3):
        part = dist.shrink_group([1], part)
        return dist.get_process_group_ranks(part), total(me, part)
    return None


def shrink_by_list(me, excluded):
    dist.shrink_group(excluded, shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(me.state["device"]))
    model(torch.full((1,), 3.0 * me.rank, device=me.state["device"])).backward()
    return dist.get_rank(), total(me), total(me, dist.new_group()), model.module.weight.grad.item()


def shrink_to_survivors(me):
    import accl.torch

    assert accl.torch.shrink() is dist.group.WORLD
    return dist.get_backend(), dist.get_rank(), accl.torch.parent_ranks(), total(me)


def start_again(me, survivors, port):
    dist.destroy_process_group()
    os.environ["MASTER_PORT"] = str(port)
    return join(me, me.state["device"], "accl", rank=survivors.index(me.rank), world_size=2)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="torch has it from 2.10 on")
@pytest.mark.parametrize("device", DEVICES)
def test_survivors_shrink_by_a_list_and_then_past_the_store_s_host(device):
    with Ranks(4, ENV) as ranks:
        assert ranks.run(join, device, "accl") == [15] * 4
        assert ranks.run(shrink_a_part) == [None, ([1, 3], 10), None, ([1, 3], 10)]

        ranks.signal(2, signal.SIGKILL)
        assert ranks.run(blamed, on=[0, 1, 3]) == [[2]] * 3
        assert ranks.run(shrink_by_list, [2], on=[0, 1, 3]) == [
            (rank, 11, 11, pytest.approx(4)) for rank in range(3)
        ]

        ranks.signal(0, signal.SIGKILL)
        assert ranks.run(blamed, on=[1, 3]) == [[0]] * 2
        assert ranks.run(shrink_to_survivors, on=[1, 3]) == [
            ("accl", rank, [1, 2], 10) for rank in range(2)
        ]
        assert [outcome.exit_code for outcome in ranks.exit([1, 3])] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_an_unedited_job_s_two_backends_shrink_together_and_it_can_start_again(device):
    both = "cpu:gloo,cuda:nccl"
    with Ranks(4, {**ENV, "ACCL_ENABLE": "1", "ACCL_TRANSPORT": "tcp"}) as ranks:
        assert ranks.run(join, device, both) == [15] * 4
        ranks.signal(1, signal.SIGKILL)
        assert ranks.run(blamed, on=[0, 2, 3]) == [[1]] * 3
        assert ranks.run(shrink_to_survivors, on=[0, 2, 3]) == [
            (both, rank, [0, 2, 3], 13) for rank in range(3)
        ]

        ranks.signal(0, signal.SIGKILL)
        assert ranks.run(blamed, on=[2, 3]) == [[0]] * 2
        assert ranks.run(start_again, [2, 3], free_port(), on=[2, 3]) == [12] * 2
