import itertools

import pytest

from accl import topo

STEERING = ("ACCL_ALGO", "ACCL_LOG", "ACCL_MACHINE", "ACCL_TOPO_FILE", "NCCL_TOPO_FILE")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in (*STEERING, "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """Writes text or bytes to a new file."""
    folder, numbers = tmp_path_factory.mktemp("machines"), itertools.count()

    def write(content):
        path = folder / f"machine{next(numbers)}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(scope="session")
def read(save):
    return lambda content: topo.load(save(content))
