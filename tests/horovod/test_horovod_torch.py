import pytest

import horovod_cases

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("name", horovod_cases.names("hvd_torch_cases"))
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_case(shared_ranks, device, name):
    # Ranks that share a GPU take turns on it, so there are fewer of them.
    ranks = shared_ranks(3 if device == "cpu" else 2, ACCL_TIMEOUT="30")
    ranks.run(horovod_cases.run, "hvd_torch_cases", name, device)
