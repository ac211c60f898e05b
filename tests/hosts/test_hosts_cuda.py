"""CUDA buffers between hosts that NCCL_HOSTID fakes, so that no namespace is needed."""

import pytest

import accl
import result_cases as cases
from places import Place, failure_of, world
from ranks import Ranks


def run_each_call(me, device):
    """Ranks that share a GPU take turns on it, so the calls are few."""
    comm, place = world(me), Place(device)
    for seed, call in enumerate(cases.CALLS):
        for count in (5, 200_003):
            call(cases.Trial(comm, place, seed, count, "float32", "sum"))
    # Enough slices to go round the staging ring.
    cases.all_reduce(cases.Trial(comm, place, 0, 10_000_019, "float32", "sum"))
    for dtype in ("int8", "float16"):
        cases.all_reduce(cases.Trial(comm, place, 0, 70_001, dtype, "avg"))


def pass_different_counts(me, device):
    def call():
        world(me).all_reduce(Place(device).full(64 + 2 * (me.rank == 2), 1))
        world(me).synchronize()

    return failure_of(call)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_buffers_cross_faked_hosts(device):
    with Ranks(3, lambda rank: {"NCCL_HOSTID": "aab"[rank], "NCCL_SOCKET_IFNAME": "lo"}) as ranks:
        ranks.run(run_each_call, device, timeout=60)
        for failure in ranks.run(pass_different_counts, device, timeout=30):
            assert failure.kind is accl.MismatchError, failure
            assert "rank 2 (host b" in failure.message
