"""Registration, and compiling the adapter on first use."""

import errno
import fcntl
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import accl
from accl._torch_modules import ADAPTER, REDUCER, release_of
from accl.torch import build


def python(*arguments, **env):
    command = [sys.executable, "-W", "error::UserWarning", *arguments]
    result = subprocess.run(
        command, env={**os.environ, **env}, capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_importing_torch_registers_the_backend_and_loads_none_of_accl():
    script = """
import sys, torch.distributed as dist
print(dist.is_backend_available("accl"), "accl" in sys.modules)
print(dist.get_default_backend_for_device("cpu"), dist.Backend.default_device_backend_map["cuda"])
"""
    assert python("-c", script).split() == ["True", "False", "gloo", "nccl"]


def test_importing_accl_torch_registers_it_without_autoload():
    script = "import accl.torch, torch; print(torch.distributed.is_backend_available('accl'))"
    assert python("-c", script, TORCH_DEVICE_BACKEND_AUTOLOAD="0") == "True"


def test_copied_cache_needs_no_compiler(tmp_path):
    built = build.adapter_path()
    shutil.copytree(built.parent, tmp_path / built.parent.name)
    printed = python("-m", "accl", "build-torch", ACCL_CACHE_DIR=str(tmp_path), CXX="missing")
    assert printed == str(tmp_path / built.parent.name / built.name)


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """An empty cache, and a place for a script to stand in for the compiler."""
    script = tmp_path / "compiler"
    monkeypatch.setenv("ACCL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", str(script))

    def write(body):
        script.write_text(f"#!/bin/sh\n{body}\n")
        script.chmod(0o755)

    return write


def test_missing_compiler_says_what_to_do(compiler):
    with pytest.raises(accl.UnsupportedError, match=r"no C\+\+ compiler.*accl build-torch"):
        build.build()


def test_failed_build_shows_the_output_and_caches_nothing(compiler):
    compiler("echo 'out of tea' >&2; exit 3")
    with pytest.raises(accl.UnsupportedError, match=r"(?s)status 3.*out of tea"):
        build.build()
    assert not build.adapter_path().exists()


def test_cache_that_cannot_be_made_names_the_setting(compiler, tmp_path):
    compiler("exit 0")
    (tmp_path / "cache").write_text("a file, not a folder")
    with pytest.raises(accl.SystemCallError, match="ACCL_CACHE_DIR"):
        build.build()


def test_only_one_of_many_compiles(compiler, tmp_path):
    runs = tmp_path / "runs"
    compiler(f'echo run >> {runs}; sleep 0.3; while [ "$1" != -o ]; do shift; done; touch "$2"')
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: build.build(), range(4)))
    assert paths == {build.adapter_path()}
    assert runs.read_text() == "run\n"


WRITES_OUTPUT = 'while [ "$1" != -o ]; do shift; done; touch "$2"'


def test_a_file_system_without_locks_compiles(compiler, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    compiler(WRITES_OUTPUT)
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert build.build().is_file()


def test_a_lax_umask_does_not_open_the_cache(compiler):
    compiler(WRITES_OUTPUT)
    before = os.umask(0)
    try:
        built = build.build()
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o022 for path in (built, *built.parents[:2])] == [0, 0, 0]


@pytest.mark.parametrize("level", range(3), ids=["file", "its folder", "the cache"])
@pytest.mark.parametrize("how", ["every user can", "group 54321 can", r"\(uid 54321\) owns"])
def test_a_cache_that_another_user_can_change_is_refused(compiler, level, how):
    if "54321" in how and os.geteuid() != 0:
        pytest.skip("needs root, to give a file away")
    compiler(WRITES_OUTPUT)
    built = build.build()
    path = [built, *built.parents][level]
    if "uid" in how:
        os.chown(path, 54321, -1)
    elif "group" in how:
        os.chown(path, -1, 54321)
        path.chmod(0o775)
    else:
        path.chmod(0o757)
    with pytest.raises(
        accl.UnsupportedError, match=f"no code from {re.escape(str(path))}, .*{how}"
    ):
        build.build()


@pytest.fixture(scope="module")
def adapter_file():
    return build.build()


def test_a_torch_that_breaks_the_reducers_part_keeps_the_backend(adapter_file, compiler):
    assert "reducer" not in ADAPTER.unit()
    compiler(f"""for word; do case $word in *.cpp) unit=$word;; esac; done
        grep -q reducer "$unit" && echo "no member named buckets_" >&2 && exit 1
        while [ "$1" != -o ]; do shift; done; cp {adapter_file} "$2" """)
    command = [sys.executable, "-m", "accl", "build-torch"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (0, f"{build.adapter_path()}\n")
    assert re.search(r"(?s)works without this part.*autotuning failed.*buckets_", done.stderr)
    with pytest.raises(accl.UnsupportedError, match="buckets_"):
        build.build(REDUCER)


def make_torch(folder, version="2.11.0+cu130", commit="abc", debug=False, pybind11="3.0.1"):
    (folder / "include/pybind11/detail").mkdir(parents=True)
    if pybind11:
        (folder / "include/pybind11/detail/common.h").write_text(pybind11)
    (folder / "version.py").write_text(
        f"__version__ = {version!r}\ndebug = {debug}\ngit_version = {commit!r}\n"
    )
    return folder


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ({"version": "2.11.0+cpu"}, True),
        ({"version": "2.11.0+cu126"}, True),
        ({"version": "2.11.0"}, True),
        ({"version": "2.11.1+cu130"}, False),
        ({"version": "2.11.0a0+gitabc"}, False),
        ({"version": "2.11.0+rocm7.1"}, False),
        ({"commit": "def"}, False),
        ({"debug": True}, False),
        ({"pybind11": "2.13.6"}, False),
        ({"pybind11": None}, False),
    ],
)
def test_only_builds_of_one_release_share_a_wheels_modules(tmp_path, other, is_same):
    release = release_of(make_torch(tmp_path / "one"))
    assert release.startswith("torch-2.11.0-")
    assert (release_of(make_torch(tmp_path / "other", **other)) == release) == is_same


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """Where a wheel would have its modules."""
    monkeypatch.setattr(build, "shipped_torch_dir", lambda: tmp_path / "shipped")
    return tmp_path / "shipped"


def test_a_wheels_adapter_needs_no_compiler_and_no_cache(compiler, shipped, tmp_path):
    path = shipped / release_of(build.TORCH_DIR) / ADAPTER.file_name
    path.parent.mkdir(parents=True)
    path.touch()
    assert build.build() == build.adapter_path() == path
    assert not (tmp_path / "cache").exists()
    with pytest.raises(accl.UnsupportedError, match="came with ACCL's wheel"):
        build.build(force=True)


def test_a_wheel_compiles_for_a_torch_that_it_lacks(compiler, shipped, tmp_path):
    for release in ("2.10.0", "2.9.1"):
        (shipped / f"torch-{release}-0123").mkdir(parents=True)
    with pytest.raises(accl.UnsupportedError, match=r"of 2\.9\.1, 2\.10\.0\. .*no C\+\+ compiler"):
        build.build()
    compiler(WRITES_OUTPUT)
    assert build.build().is_relative_to(tmp_path / "cache")


def test_changed_source_gets_its_own_place(tmp_path, monkeypatch):
    before = build.adapter_path()
    source = shutil.copytree(build.torch_source_dir(), tmp_path / "source")
    monkeypatch.setattr(build, "torch_source_dir", lambda: source)
    assert build.adapter_path() == before
    with (source / "call.h").open("a") as header:
        header.write("\n")
    assert build.adapter_path() != before
