import pytest
from libnccl import WITHOUT_GPUS, join


@pytest.fixture
def alone(shared_ranks):
    """`alone(function, *args)` runs it in another process, under a time limit."""
    return lambda *call: shared_ranks(1, **WITHOUT_GPUS).run(*call, timeout=60)[0]


@pytest.fixture
def trio(shared_ranks):
    """Three processes, each with a new me.state["comm"]."""
    return join(shared_ranks(3, **WITHOUT_GPUS))
