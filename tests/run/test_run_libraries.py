"""`accl run --via libnccl` and `--via plugin`, as the dynamic loader sees them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from accl._paths import lib_dir
from accl.topo import load

# `accl run`, as installed with its libraries in the folder that comes first.
RUN = """
import pathlib, sys, accl.cli, accl.cli.run
accl.cli.run.lib_dir = lambda: pathlib.Path(sys.argv[1])
sys.exit(accl.cli.main(["run", *sys.argv[2:]]))
"""
PROBE = """
import ctypes, json, os
report = {"env": dict(os.environ)}
if hasattr(program := ctypes.CDLL(None), "ncclGetVersion"):
    version = ctypes.c_int()
    assert program.ncclGetVersion(ctypes.byref(version)) == 0
    report["nccl"] = version.value
if path := os.environ.get("NCCL_NET_PLUGIN"):
    name = ctypes.c_char_p.in_dll(ctypes.CDLL(path), "ncclNetPlugin_v8")  # Its first field.
    report["network"] = name.value.decode()
report["mapped"] = [line.split(maxsplit=5)[-1].strip() for line in open("/proc/self/maps")]
print(json.dumps(report))
"""
TWO_GPUS = "\tGPU0\tGPU1\nGPU0\t X \tNV2\nGPU1\tNV2\t X \n"


def run(folder, *ways, **env):
    command = [word for way in ways for word in (sys.executable, "-c", RUN, folder, "--via", way)]
    clean = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    return subprocess.run(
        [*command, sys.executable, "-c", PROBE],
        env={**clean, "ACCL_LOG": "none", **env},
        capture_output=True,
        text=True,
        timeout=60,
    )


def probe(folder, *ways, **env):
    result = run(folder, *ways, **env)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


@pytest.fixture(params=["plain", "with two spaces"])
def folder(request, tmp_path):
    return Path(shutil.copytree(lib_dir(), tmp_path / request.param))


def test_plugin_is_named_by_a_path_that_loads(folder):
    report = probe(folder, "plugin", NCCL_NET="IB", NCCL_NET_PLUGIN="ofi", LD_PRELOAD="libm.so.6")
    assert str(folder / "libnccl-net-accl.so") in report["mapped"]
    assert report["env"]["NCCL_NET"] == report["network"]
    assert report["env"]["LD_PRELOAD"] == "libm.so.6"
    assert report["env"].get("LD_LIBRARY_PATH") == os.environ.get("LD_LIBRARY_PATH")
    assert "nccl" not in report


def test_plugin_takes_the_drop_in_off_the_search_path(folder):
    theirs = os.environ.get("LD_LIBRARY_PATH") or "/opt/lib"
    report = probe(folder, "plugin", LD_LIBRARY_PATH=f"{folder}/:{theirs}")
    assert report["env"]["LD_LIBRARY_PATH"] == theirs


def test_drop_in_is_preloaded_behind_the_users_libraries(folder):
    report = probe(folder, "libnccl", LD_PRELOAD="libm.so.6 libdl.so.2")
    assert str(folder / "libnccl.so.2") in report["mapped"] and report["nccl"] > 20000
    assert report["env"]["LD_PRELOAD"].startswith("libm.so.6:libdl.so.2:")


def test_drop_in_goes_before_another_nccl(tmp_path):
    theirs = Path(shutil.copytree(lib_dir(), tmp_path / "theirs")) / "libnccl.so.2"
    report = probe(lib_dir(), "libnccl", LD_PRELOAD=f"libm.so.6:{theirs}")
    assert report["env"]["LD_PRELOAD"] == f"libm.so.6:{lib_dir() / 'libnccl.so.2'}:{theirs}"


def test_innermost_run_decides(folder):
    report = probe(folder, "torch", "libnccl", "libnccl", "plugin")
    assert "nccl" not in report and "network" in report
    assert not {"ACCL_ENABLE", "LD_PRELOAD"} & set(report["env"])


@pytest.mark.parametrize("way", ["libnccl", "plugin"])
def test_machine_is_described_for_programs_without_python(tmp_path, way):
    file = tmp_path / "machine.txt"
    file.write_text(TWO_GPUS)
    report = probe(lib_dir(), way, ACCL_TOPO_FILE=str(file))
    assert report["env"]["ACCL_MACHINE"] == load(file).setting(assumed=True)


def test_host_with_no_gpu_gets_no_description():
    assert "ACCL_MACHINE" not in probe(lib_dir(), "plugin", CUDA_VISIBLE_DEVICES="")["env"]


@pytest.mark.parametrize(
    ("way", "name", "cause"),
    [("libnccl", "a:b", "colon"), ("plugin", "a,b", "comma"), ("plugin", "a" * 240, "254 bytes")],
    ids=["colon", "comma", "long"],
)
def test_path_that_cannot_be_passed_on_is_an_error(tmp_path, way, name, cause):
    result = run(shutil.copytree(lib_dir(), tmp_path / name), way)
    assert (result.returncode, result.stdout) == (1, "") and cause in result.stderr


@pytest.mark.parametrize("way", ["libnccl", "plugin"])
def test_missing_library_is_an_error(tmp_path, way):
    result = run(tmp_path, way)
    assert (result.returncode, result.stdout) == (1, "") and "is missing" in result.stderr
