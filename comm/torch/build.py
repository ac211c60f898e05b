"""Loads the C++ modules for the installed torch, which has no stable ABI.

A wheel has them for torch's releases. For any other torch they are compiled on first use.
"""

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
from accl._paths import include_dir, shipped_torch_dir, torch_source_dir
from accl._torch_modules import (
    ADAPTER,
    FLAGS,
    LINK_FLAGS,
    REDUCER,
    Module,
    compile_options,
    link_options,
    release_of,
)
from accl.tuning import lend_methods

OLDEST_TORCH = (2, 9)
TORCH_DIR = Path(torch.__file__).parent
AHEAD_OF_TIME = (
    "run `accl build-torch` on a machine that has the same torch, Python and ACCL, and point "
    "ACCL_CACHE_DIR at a copy of its cache"
)


def cache_dir() -> Path:
    if chosen := setting("ACCL_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "accl"


def shipped_path(module: Module = ADAPTER) -> Path | None:
    """The module for this torch, if it came with ACCL's wheel."""
    release = release_of(TORCH_DIR) if shipped_torch_dir().is_dir() else None
    path = shipped_torch_dir() / release / module.file_name if release else None
    return path if path and path.exists() else None


def adapter_path(module: Module = ADAPTER) -> Path:
    """Where the module for this torch, this Python and this source is kept."""
    if shipped := shipped_path(module):
        return shipped
    digest = hashlib.sha256(repr((torch.version.git_version, FLAGS, LINK_FLAGS)).encode())
    for folder in (torch_source_dir(), include_dir() / "accl"):
        for file in sorted([*folder.rglob("*.h"), *folder.rglob("*.cpp")]):
            digest.update(str(file.relative_to(folder)).encode() + b"\0" + file.read_bytes())
    name = f"torch-{torch.__version__}-{sys.implementation.cache_tag}-{digest.hexdigest()[:16]}"
    return cache_dir() / name / module.file_name


def build(module: Module = ADAPTER, force: bool = False) -> Path:
    """The module's path. Of the processes that find it missing, one compiles and the rest wait."""
    if shipped := shipped_path(module):
        if force:
            raise UnsupportedError(
                f"{module.title} came with ACCL's wheel, which always loads {shipped}. To compile "
                "it here, install ACCL from source."
            )
        return shipped
    target = adapter_path(module)
    try:
        if force or not target.exists():
            _build(module, target, force)
        check_trusted(cache_dir(), target.parent, target)
    except OSError as error:
        raise SystemCallError(
            f"cannot build {module.title} in {target.parent}: {error}. "
            "Set ACCL_CACHE_DIR to a folder that can be written to."
        ) from error
    return target


def _build(module: Module, target: Path, force: bool) -> None:
    command = compile_command()
    for folder in (cache_dir(), target.parent):
        folder.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
        check_trusted(folder)
    with (target.parent / f"{module.name}.lock").open("a") as lock:
        # Lustre and NFS may be mounted without locks. Then each process compiles for itself.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)  # The kernel lets go of it if this process is killed.
        if force or not target.exists():
            _compile(module, command, target, force)


def check_trusted(*paths: Path) -> None:
    for path in paths:
        if reason := why_untrusted(path):
            raise UnsupportedError(
                f"ACCL loads no code from {path}, because {reason}. Set ACCL_CACHE_DIR to a folder "
                "that only you can write to."
            )


@functools.cache
def load() -> ModuleType:
    adapter = _load(ADAPTER)
    lend_methods(adapter.Backend)
    return adapter


@functools.cache
def load_reducer() -> ModuleType:
    return _load(REDUCER)


def _load(module: Module) -> ModuleType:
    path = build(module)
    spec = importlib.util.spec_from_file_location(module.name, path)
    assert spec is not None and spec.loader is not None
    try:
        loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
    except ImportError as error:
        remedy = (
            "Installed from source, ACCL compiles one for this build of torch"
            if shipped_path(module)
            else "`accl build-torch --force` builds it again"
        )
        raise UnsupportedError(f"cannot load {module.title}: {error}. {remedy}.") from error
    return loaded


def _why_compiled() -> str:
    releases = [folder.name.split("-")[1] for folder in shipped_torch_dir().glob("torch-*")]
    if not releases:
        return "ACCL compiles its torch adapter on first use"
    releases.sort(key=lambda release: [int(part) for part in release.split(".")])
    return (
        f"ACCL's wheel has adapters for PyTorch's own builds of {', '.join(releases)}. It compiles "
        f"one for torch {torch.__version__} on first use"
    )


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    tried = ", ".join(command[0] for command in candidates)
    raise UnsupportedError(
        f"{_why_compiled()}, and found no C++ compiler (tried {tried}). "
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
            f"{_why_compiled()}, and {python_headers} has no Python.h. "
            f"Install Python's headers (python3-dev or python3-devel), or {AHEAD_OF_TIME}."
        )
    return [*compiler, *compile_options(TORCH_DIR)]


def _compile(module: Module, command: list[str], target: Path, force: bool) -> None:
    if setting("ACCL_LOG") != "none":
        print(
            f"ACCL: compiling {module.title} for torch {torch.__version__}, which takes up to a "
            f"minute, once. It is kept in {target.parent}",
            file=sys.stderr,
            flush=True,
        )
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        unit, output = Path(scratch, "unit.cpp"), Path(scratch, target.name)
        unit.write_text(module.unit())
        command = [*command, str(unit), "-o", str(output), *link_options(TORCH_DIR)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise UnsupportedError(
                f"compiling {module.title} failed with status {result.returncode}. It needs a "
                f"C++20 compiler (CXX names one) and about 2 GB of memory.\n"
                f"{shlex.join(command)}\n{result.stderr[:4000]}"
            )
        output.chmod(output.stat().st_mode & FOLDER_MODE)
        # Without a lock, another host may have loaded one by now, and would lose its pages.
        if force or not target.exists():
            output.replace(target)  # Those who take no lock must never see half a file.
