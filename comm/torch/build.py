"""Compiles the C++ adapter against the installed torch, which has no stable ABI, and loads it."""

import contextlib
import fcntl
import functools
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch

from accl import SystemCallError, UnsupportedError, setting
from accl._ownership import FOLDER_MODE, why_untrusted
from accl._paths import include_dir, lib_dir, torch_source_dir
from accl.tuning import lend_methods

MODULE = "accl_torch_adapter"
OLDEST_TORCH = (2, 11)
FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread")
# With no run path: both projects' libraries are loaded before the adapter, so a cached adapter
# serves any install of the same versions.
LIBRARIES = ("-laccl", "-ltorch_python", "-ltorch_cpu", "-lc10")
AHEAD_OF_TIME = (
    "run `accl build-torch` on a machine that has the same torch, Python and ACCL, and point "
    "ACCL_CACHE_DIR at a copy of its cache"
)


def cache_dir() -> Path:
    if chosen := setting("ACCL_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "accl"


def adapter_path() -> Path:
    """Where the adapter for this torch, this Python and this source is kept."""
    digest = hashlib.sha256(repr((torch.version.git_version, FLAGS, LIBRARIES)).encode())
    for folder in (torch_source_dir(), include_dir() / "accl"):
        for file in sorted([*folder.glob("*.h"), *folder.glob("*.cpp")]):
            digest.update(file.name.encode() + b"\0" + file.read_bytes())
    name = f"torch-{torch.__version__}-{sys.implementation.cache_tag}-{digest.hexdigest()[:16]}"
    return cache_dir() / name / f"{MODULE}{sysconfig.get_config_var('EXT_SUFFIX')}"


def build(force: bool = False) -> Path:
    """The adapter's path. Of the processes that find it missing, one compiles and the rest wait."""
    target = adapter_path()
    try:
        if force or not target.exists():
            _build(target, force)
        check_trusted(cache_dir(), target.parent, target)
    except OSError as error:
        raise SystemCallError(
            f"cannot build the torch adapter in {target.parent}: {error}. "
            "Set ACCL_CACHE_DIR to a folder that can be written to."
        ) from error
    return target


def _build(target: Path, force: bool) -> None:
    command = compile_command()
    for folder in (cache_dir(), target.parent):
        folder.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
        check_trusted(folder)
    with (target.parent / "lock").open("a") as lock:
        # Lustre and NFS may be mounted without locks. Then each process compiles for itself.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)  # The kernel lets go of it if this process is killed.
        if force or not target.exists():
            _compile(command, target, force)


def check_trusted(*paths: Path) -> None:
    for path in paths:
        if reason := why_untrusted(path):
            raise UnsupportedError(
                f"ACCL loads no code from {path}, because {reason}. Set ACCL_CACHE_DIR to a folder "
                "that only you can write to."
            )


@functools.cache
def load() -> ModuleType:
    path = build()
    spec = importlib.util.spec_from_file_location(MODULE, path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"cannot load the torch adapter: {error}. `accl build-torch --force` builds it again."
        ) from error
    lend_methods(module.Backend)
    return module


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    tried = ", ".join(command[0] for command in candidates)
    raise UnsupportedError(
        f"ACCL compiles its torch adapter on first use, and found no C++ compiler (tried {tried}). "
        f"Install g++ 11 or newer, or name a compiler in CXX, or {AHEAD_OF_TIME}."
    )


def compile_command() -> list[str]:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise UnsupportedError(f"ACCL needs torch {oldest} or newer, not {torch.__version__}")
    compiler = _find_compiler()
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise UnsupportedError(
            f"ACCL compiles its torch adapter on first use, and {python_headers} has no Python.h. "
            f"Install Python's headers (python3-dev or python3-devel), or {AHEAD_OF_TIME}."
        )
    torch_dir = Path(torch.__file__).parent
    return [
        *compiler,
        *FLAGS,
        f"-I{torch_source_dir()}",
        f"-I{include_dir()}",
        f"-isystem{torch_dir / 'include'}",
        f"-isystem{torch_dir / 'include/torch/csrc/api/include'}",
        f"-isystem{python_headers}",
        f"-L{lib_dir()}",
        f"-L{torch_dir / 'lib'}",
    ]


def _compile(command: list[str], target: Path, force: bool) -> None:
    if setting("ACCL_LOG") != "none":
        print(
            f"ACCL: compiling the adapter for torch {torch.__version__}, which takes up to a "
            f"minute, once. It is kept in {target.parent}",
            file=sys.stderr,
            flush=True,
        )
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        # One translation unit, since nearly all the time goes on parsing torch's headers.
        unit, output = Path(scratch, "adapter.cpp"), Path(scratch, target.name)
        sources = sorted(torch_source_dir().glob("*.cpp"))
        unit.write_text("".join(f'#include "{source.name}"\n' for source in sources))
        command = [*command, str(unit), "-o", str(output), *LIBRARIES]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise UnsupportedError(
                f"compiling the torch adapter failed with status {result.returncode}. It needs a "
                f"C++20 compiler (CXX names one) and about 2 GB of memory.\n"
                f"{shlex.join(command)}\n{result.stderr[:4000]}"
            )
        output.chmod(output.stat().st_mode & FOLDER_MODE)
        # Without a lock, another host may have loaded one by now, and would lose its pages.
        if force or not target.exists():
            output.replace(target)  # Those who take no lock must never see half a file.
