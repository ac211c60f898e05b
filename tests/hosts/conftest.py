import contextlib
import os
import shutil

import pytest

from network import Network
from placing import Pool


@pytest.fixture(scope="session")
def namespaces():
    if os.geteuid() != 0:
        pytest.skip("needs root, to make network namespaces")
    if missing := [tool for tool in ("ip", "tc", "ss", "nft") if not shutil.which(tool)]:
        pytest.skip(f"needs iproute2 and nftables: {', '.join(missing)} not found")
    try:
        Network(1).close()
    except OSError as error:
        pytest.skip(f"cannot make network namespaces: {error}")


@pytest.fixture(scope="session")
def plain(namespaces):
    """Five hosts that tests share, and so leave as they are."""
    with Network(5) as network:
        yield network


@pytest.fixture
def new_network(ranks_on):
    """Takes Network's arguments, and gives hosts that the test may change."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(Network(*arguments))
        ranks_on.leave_groups()  # Once the hosts are gone, closing waits in vain for the peers.


# Ranks carry threads and sockets from test to test, so a file's results would otherwise depend on
# the files that ran before it.
@pytest.fixture(scope="module")
def ranks_on(namespaces):
    """`ranks_on(network, [0, 0, 1], **env)` gives three ranks, the last of them on host 1."""
    with contextlib.closing(Pool()) as pool:
        yield pool
