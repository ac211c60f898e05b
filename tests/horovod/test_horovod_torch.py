import itertools

import pytest

import horovod_cases

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("name", horovod_cases.names("hvd_torch_cases"))
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_case(shared_ranks, device, name):
    # Ranks that share a GPU take turns on it, so there are fewer of them.
    ranks = shared_ranks(3 if device == "cpu" else 2, ACCL_TIMEOUT="30")
    ranks.run(horovod_cases.run, "hvd_torch_cases", name, device)


def launch_in_overlapping_sets(me):
    import hvd_torch_cases

    return hvd_torch_cases.launch_in_overlapping_sets(me)


def test_ranks_launch_the_calls_of_overlapping_sets_in_one_order(shared_ranks):
    launches = shared_ranks(3, ACCL_TIMEOUT="30").run(launch_in_overlapping_sets)
    for ours, theirs in itertools.combinations(launches, 2):
        shared = [name for name in ours if name in theirs]
        assert len(shared) == 40
        assert shared == [name for name in theirs if name in ours]
