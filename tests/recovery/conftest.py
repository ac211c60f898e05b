import contextlib
import os
import shutil
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "hosts"))


@pytest.fixture
def hosts():
    """Takes Network's arguments, and gives hosts that the test may change."""
    from network import Network

    if os.geteuid() != 0 or not shutil.which("tc"):
        pytest.skip("needs root and iproute2, to make network namespaces")
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(Network(*arguments))


@pytest.fixture(scope="session")
def adapter():
    """Compiles the torch adapter before any test's clock starts."""
    pytest.importorskip("torch.distributed")
    from accl.torch import build

    build.build()
