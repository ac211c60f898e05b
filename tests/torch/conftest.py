import importlib.metadata
from collections.abc import Iterator

import pytest

# Not find_spec: without torch, it would find this folder.
try:
    release = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
    # The first release that each module can run on. tools/test-torch runs those that CI cannot.
    firsts = {"memory_stats": (2, 12), "2_14": (2, 14), "reconfigure": (2, 14)}
    collect_ignore = [f"test_torch_{name}.py" for name, first in firsts.items() if release < first]
except importlib.metadata.PackageNotFoundError:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def adapter() -> None:
    """Compiles the adapter before any test's clock starts."""
    from accl._torch_modules import MODULES
    from accl.torch import build

    for module in MODULES:
        build.build(module)


@pytest.fixture(scope="session")
def jobs() -> Iterator[dict]:
    from torch_ranks import Job

    # Ranks that share a GPU take turns on it, so there are fewer of them.
    both = {"cpu": Job("cpu", size=4), "cuda": Job("cuda", size=2)}
    yield both
    for job in both.values():
        job.close()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def job(request: pytest.FixtureRequest, jobs: dict):
    return jobs[request.param]
