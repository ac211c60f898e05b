import gc

import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> torch.device:
    return torch.device("cuda:0" if request.param == "cuda" else "cpu")


@pytest.fixture(autouse=True)
def own_cache_and_one_thread(tmp_path, monkeypatch):
    """No test may find another's choice of mode. Threads only slow such small models."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("ACCL_CACHE_DIR", raising=False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()  # Trials and profiling collect garbage, and need not walk all that is imported.
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)
