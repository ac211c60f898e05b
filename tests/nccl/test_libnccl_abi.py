"""Holds the drop-in against NVIDIA's headers, which the first run takes from their wheels."""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from ctypes import byref, c_int
from pathlib import Path

import pytest
from libnccl import INVALID_USAGE, PATH, attempt, call, last_error

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "csrc/bindings/nccl"
IMPLEMENTED = re.findall(r" (nccl\w+)\(", (SOURCE / "abi.h").read_text())
DECLINED = {
    name: kind
    for kind, name in re.findall(
        r"DECLINE\((\w+), (nccl\w+)\)", (SOURCE / "unimplemented.cpp").read_text()
    )
}
CUDA_STAND_IN = "using cudaStream_t = struct CUstream_st*;\nusing cudaEvent_t = void*;\n"


@pytest.fixture(scope="module", params=["2.28.9", "2.32.7"])
def headers(request):
    folder = ROOT / "build/nccl-headers" / request.param
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", scratch]
        subprocess.run([*pip, f"nvidia-nccl-cu13=={request.param}"], check=True, timeout=600)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            wheel.extractall(scratch, [name for name in wheel.namelist() if name.endswith(".h")])
        Path(scratch, "nvidia/nccl/include").rename(folder)
    return folder


def read_elf(*command):
    return subprocess.check_output([*command, PATH], text=True)


@pytest.fixture(scope="module")
def exported():
    return {line.split()[-1] for line in read_elf("nm", "-D", "--defined-only").splitlines()}


def properties_in(headers):
    """What later releases declare for ncclCommQueryProperties, among headers that need CUDA."""
    if headers.name == "2.28.9":
        return ""
    text = "".join(map(without_comments, sorted(headers.glob("nccl_device/*.h"))))
    patterns = [
        r"typedef enum {[^}]*} ncclGinType_t;",
        r"typedef enum {[^}]*} ncclGinConnectionType_t;",
        r"typedef struct ncclCommProperties {[^}]*} \w+;",
        r"#define NCCL_COMM_PROPERTIES_INITIALIZER",
        r"ncclResult_t ncclCommQueryProperties\(.*;",
    ]
    return "\n".join(re.search(pattern, text)[0] for pattern in patterns)


def test_sizes_offsets_values_and_signatures(headers, tmp_path):
    renames = "".join(f"#define {name} their_{name}\n" for name in IMPLEMENTED)
    restores = "".join(f"#undef {name}\n" for name in IMPLEMENTED)
    renamed = f'{renames}#include "nccl.h"\n{properties_in(headers)}\n{restores}'
    (tmp_path / "renamed.h").write_text(renamed)
    later = {"ncclCommGetUniqueId", "ncclCommGrow"} if headers.name == "2.28.9" else set()
    (tmp_path / "functions.h").write_text(
        "".join(
            f"static_assert(called_alike(accl::nccl::{name}, their_{name}));\n"
            for name in IMPLEMENTED
            if name not in {"ncclCommQueryProperties", *later}
        )
    )
    for name in re.findall(r"#include <(cuda\w*\.h)>", (headers / "nccl.h").read_text()):
        (tmp_path / name).write_text(CUDA_STAND_IN)
    includes = [f"-I{folder}" for folder in (tmp_path, SOURCE, headers)]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", *includes]
    subprocess.run([*command, Path(__file__).with_name("abi_check.cpp")], check=True)


def test_every_function_that_nvidia_declares_is_exported(headers, exported):
    public = re.findall(r"\b(p?nccl\w+)\([^;]*?\);", without_comments(headers / "nccl.h"))
    device_api = [
        name
        for header in headers.glob("nccl_device/*.h")
        for name in re.findall(r"NCCL_EXTERN_C (?:__host__ )?\w+ (nccl\w+)\(", header.read_text())
    ]
    assert "ncclAllReduce" in public
    assert "ncclDevCommCreate" in device_api
    assert {*public, *device_api} - exported == set()


def without_comments(header):
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(), flags=re.DOTALL)


def test_it_exports_nothing_else_and_needs_neither_python_nor_cuda(exported):
    names = [*IMPLEMENTED, *DECLINED]
    own = re.findall(r"int (accl\w+)\(", (ROOT / "csrc/include/accl/nccl_extensions.h").read_text())
    assert exported == {*names, *(f"p{name}" for name in names), *own}
    dynamic = read_elf("readelf", "-d")
    assert "soname: [libnccl.so.2]" in dynamic
    assert "path: [$ORIGIN]" in dynamic
    assert not re.search("python|cuda", dynamic)


def use_what_is_declined(me):
    for name, kind in DECLINED.items():
        code = attempt(name.removeprefix("nccl"), None, None, None)
        assert kind == "void" or code == (INVALID_USAGE if kind == "Result" else -1), name
        assert last_error() == f"{name}: ACCL does not implement this"
    version = c_int()
    call("GetVersion", byref(version))
    return version.value


def test_what_is_not_implemented_says_so_and_is_in_the_docs(alone):
    assert alone(use_what_is_declined) == 22809
    section = (
        (ROOT / "docs/reference/libnccl.md")
        .read_text()
        .split("## Not implemented")[1]
        .split("##")[0]
    )
    patterns = [name.replace("*", r"\w*") for name in re.findall(r"`(nccl[\w*]+)`", section)]
    listed = re.compile("|".join(patterns))
    assert [name for name in DECLINED if not listed.fullmatch(name)] == []
    assert [name for name in IMPLEMENTED if listed.fullmatch(name)] == ["ncclGroupSimulateEnd"]
