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


def test_changed_source_gets_its_own_place(tmp_path, monkeypatch):
    before = build.adapter_path()
    source = shutil.copytree(build.torch_source_dir(), tmp_path / "source")
    monkeypatch.setattr(build, "torch_source_dir", lambda: source)
    assert build.adapter_path() == before
    with (source / "call.h").open("a") as header:
        header.write("\n")
    assert build.adapter_path() != before
