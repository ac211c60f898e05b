import pytest

from accl.bench.collectives import Trial
from accl.bench.elements import NCCL_ELEMENTS
from accl.bench.limits import Pcie, WireBytes, least_wire_bytes


def trial(collective, ranks=4, size=6400):
    return Trial(collective, ranks, size, NCCL_ELEMENTS[0], "sum", 0, "in_place")


@pytest.mark.parametrize(
    ("collective", "total", "busiest", "bus_factor"),
    [
        ("all_reduce", 12800, 6400, 1.5),
        ("all_gather", 6400, 3200, 0.75),
        ("reduce_scatter", 6400, 3200, 0.75),
        ("broadcast", 6400, 6400, 1),
        ("reduce", 6400, 6400, 1),
        ("gather", 3200, 3200, 0.75),
        ("scatter", 3200, 3200, 0.75),
        ("all_to_all", 12800, 6400, 0.75),
        ("all_to_all_v", 15360, 7680, 0.9),
        ("sendrecv", 12800, 6400, 1),
    ],
)
def test_two_hosts_of_two(collective, total, busiest, bus_factor):
    assert least_wire_bytes(trial(collective), [0, 0, 1, 1]) == WireBytes(total, busiest)
    assert least_wire_bytes(trial(collective), [0, 0, 0, 0]) == WireBytes(0, 0)
    assert trial(collective).bus_factor == bus_factor


def test_ranks_on_one_gpu_share_its_link():
    pcie = Pcie(to_host=200, to_gpu=400, both_ways=100)
    assert pcie.least_seconds(trial("all_reduce"), [0, 0, 0, 0]) == 4 * 64
    assert pcie.least_seconds(trial("all_reduce"), [0, 1, 2, 3]) == 64
    # The root's copy out overlaps one of the three copies in.
    assert pcie.least_seconds(trial("broadcast"), [0, 0, 0, 0]) == 64 + 2 * 16


def test_blocks_are_rounded_down_to_16_bytes():
    assert (trial("all_gather", 3, 100).count, trial("all_gather", 3, 100).bytes) == (32, 96)
    assert trial("all_gather", 3, 8).bytes == 0
    assert trial("all_reduce", 3, 100).bytes == 100
