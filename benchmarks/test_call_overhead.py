"""What a call costs with no peer to wait for: `pytest benchmarks/test_call_overhead.py`."""

import functools

import numpy as np
import pytest

import accl

pytestmark = pytest.mark.benchmark(group="1 KiB all_reduce on one rank", max_time=0.2)


@pytest.fixture(scope="module")
def comm():
    with accl.Communicator(accl.unique_id(), 0, 1) as comm:
        yield comm


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_numpy(benchmark, comm, step):
    array = np.ones(256 * step, np.float32)[::step]
    benchmark(comm.all_reduce, array)
    assert (array == 1).all()


def test_numpy_async(benchmark, comm):
    array = np.ones(256, np.float32)
    assert benchmark(lambda: comm.all_reduce(array, async_op=True).wait())


@pytest.mark.parametrize("folder", ["own", "site-packages"])
def test_call_site(benchmark, comm, folder):
    """The search for the user's line stops after three frames, or passes over all thirty."""
    source = "def nest(call, depth):\n    return nest(call, depth - 1) if depth else call()"
    scope = {}
    exec(compile(source, f"/{folder}/framework.py", "exec"), scope)
    benchmark(scope["nest"], functools.partial(comm.all_reduce, np.ones(256, np.float32)), 29)
    (record,) = accl.dump(quiet=True)
    site = record["sites"][record["operations"][-1]["site"]]
    assert ("framework.py" in site) == (folder == "own")


def test_torch(benchmark, comm):
    tensor = pytest.importorskip("torch").ones(256)
    benchmark(comm.all_reduce, tensor)
    assert (tensor == 1).all()
