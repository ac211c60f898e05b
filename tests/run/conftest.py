import importlib.metadata

import pytest

# Not find_spec: without torch, it would find tests/torch.
try:
    importlib.metadata.version("torch")
except importlib.metadata.PackageNotFoundError:
    collect_ignore = ["test_run_groups.py", "test_run_launchers.py"]


@pytest.fixture(scope="session")
def adapter() -> None:
    """Compiles the adapter before any test's clock starts."""
    from accl.torch import build

    build.build()
