import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from network import Network
from pool import Pool

# Gigabytes in every cell, so only for those who ask for cells.
collect_ignore = [] if os.environ.get("FAULT_MATRIX") else ["test_faults_huge.py"]


class Testbed(NamedTuple):
    pool: Pool
    network: Network | None  # Without root, NCCL_HOSTID makes the hosts, on loopback.
    folder: Path


@pytest.fixture(scope="session")
def testbed():
    with contextlib.ExitStack() as stack:
        try:
            network = stack.enter_context(Network(3))
        except OSError:
            network = None
        # Not under pytest's folder, which a rank that has given up root cannot enter.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o777)
        yield Testbed(stack.enter_context(contextlib.closing(Pool())), network, folder)


@pytest.fixture
def with_root(testbed):
    if not testbed.network:
        pytest.skip("needs root and iproute2, to make network namespaces")


@pytest.fixture
def with_firewall(with_root):
    if not shutil.which("nft"):
        pytest.skip("needs nftables")
