import ctypes
import functools
import gc
import os
from collections.abc import Callable, Generator, Iterator
from unittest import mock

import pytest

import fork_server
from ranks import Ranks

# Whatever this machine was tuned to must not steer the tests, or be written by them.
os.environ["ACCL_PROFILE"] = "none"
gc.set_threshold(50_000)  # By default, walking all that torch has imported takes a tenth of a run.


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


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    fork_server.expect(torch=not {"torch", "dist"}.isdisjoint(vars(item.module)))


def forbid_skip_in_ci(report: pytest.TestReport | pytest.CollectReport) -> None:
    """CI installs all that the tests need, so there a skip would hide a broken installation."""
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"in CI only tests marked gpu may be skipped. {report.longrepr[2]}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator:
    report = yield
    if not item.get_closest_marker("gpu"):
        forbid_skip_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator:
    report = yield
    forbid_skip_in_ci(report)
    return report


@pytest.fixture(autouse=True, scope="module")
def own_environment() -> Iterator[None]:
    """Commands that run in this process set variables, which later files would inherit."""
    with mock.patch.dict(os.environ):
        yield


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
