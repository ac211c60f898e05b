"""Discovery through the real NVML, against what CUDA and nvidia-smi say."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from accl import topo

pytestmark = pytest.mark.gpu

ASK_CUDA = """
import ctypes
cuda, count, text = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(32)
if not cuda.cuInit(0):
    cuda.cuDeviceGetCount(ctypes.byref(count))
for ordinal in range(count.value):
    cuda.cuDeviceGetPCIBusId(text, 32, ordinal)
    print(text.value.decode().lower())
"""


def output(*command, **settings):
    environment = {**os.environ, **settings}
    return subprocess.check_output(command, env=environment, text=True, timeout=50)


def test_the_gpus_are_those_that_cuda_shows(monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    uuid = topo.discover().gpus[0].uuid
    values = ["0", "", "-1", "0,99", "99,0", "0,0", " 0,", "0gpu", uuid, uuid[:9], "GPU-x"]

    def by_cuda(value):
        return output(sys.executable, "-S", "-c", ASK_CUDA, CUDA_VISIBLE_DEVICES=value).split()

    with ThreadPoolExecutor(len(values)) as pool:
        expected = dict(zip(values, pool.map(by_cuda, values), strict=True))
    found = {}
    for value in values:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
        found[value] = [gpu.bus_id for gpu in topo.discover().gpus]
    assert found == expected
    assert found["0"]


def test_the_setting_names_each_gpu():
    machine = topo.discover()
    assert machine.gpus
    assert all(gpu.name and gpu.uuid.startswith("GPU-") for gpu in machine.gpus)
    assert topo.core_setting() == machine.setting()
    assert all(f";gpu={gpu.bus_id}," in machine.setting() for gpu in machine.gpus)


def test_nvidia_smi_shows_the_same_nvlinks(read, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    machine = topo.discover()
    try:
        saved = read(output("nvidia-smi", "topo", "-m"))
    except subprocess.CalledProcessError:
        pytest.skip("nvidia-smi cannot show the topology in this sandbox")

    def lanes(one):
        pairs = [(a, b) for a in one.gpus for b in one.gpus if a.index < b.index]
        direct = {(link.source, link.target): link.lanes for link in one.links}
        return [
            direct.get((a.index, b.index)) or min(one.switch_lanes(a), one.switch_lanes(b))
            for a, b in pairs
        ]

    assert len(saved.gpus) == len(machine.gpus)
    assert lanes(saved) == lanes(machine)
