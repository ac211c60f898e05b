import ctypes
import functools
from collections.abc import Callable, Iterator

import pytest

from ranks import Ranks


@functools.cache
def why_no_gpu() -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "needs a GPU: no CUDA driver is installed"
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return "needs a GPU: the CUDA driver sees none"
    return None


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="module")
def shared_ranks() -> Iterator[Callable[..., Ranks]]:
    """`shared_ranks(size, **env)` gives ranks that a module's tests share until one fails."""
    started: dict[object, Ranks] = {}

    def get(size: int, **env: str) -> Ranks:
        key = (size, *sorted(env.items()))
        if key in started and not started[key].sound:
            started.pop(key).close()
        if key not in started:
            started[key] = Ranks(size, env)
        return started[key]

    yield get
    for ranks in started.values():
        ranks.close()
