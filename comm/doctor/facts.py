"""What one rank can tell by itself. A bad setting or a broken install is a fact like any other."""

import contextlib
import importlib.metadata
import os
import platform
import resource
import subprocess
from pathlib import Path
from typing import Any

import accl
from accl import _core
from accl.doctor.report import Facts
from accl.topo import core_setting, discover, nvml
from accl.tune import profile

# The checks keep their own time, pass on the core's warnings as findings, and must not overwrite a
# job's files or take its metrics' port.
_NOT_FOR_CHECKS = (
    "ACCL_TIMEOUT",
    "ACCL_LOG",
    "NCCL_DEBUG",
    "ACCL_DUMP_DIR",
    "ACCL_TRACE_DIR",
    "ACCL_METRICS",
)
_OF_A_GPU = ("name", "uuid", "pcie_generation", "pcie_width")


def gather(with_torch: bool) -> Facts:
    """Leaves the environment without the settings that would stop the checks that follow."""
    settings = _take_settings()
    build = accl.build_info()
    machine = discover()
    host = _core.host_info()
    openssl = host.pop("openssl").split()  # As "OpenSSL 3.0.19 27 Jan 2026".
    return {
        **host,
        "pid": os.getpid(),
        "versions": {
            "ACCL": build.version,
            "Python": platform.python_version(),
            "NumPy": _installed("numpy"),
            "torch": _installed("torch"),
            "driver": _driver(),
            "OpenSSL": openssl[1] if openssl[1:] else None,
            "kernel": platform.release(),
        },
        "build": {"compiler": build.compiler, "cuda": build.cuda_toolkit, "simd": build.simd},
        "adapter": _adapter() if with_torch and _installed("torch") else None,
        **settings,
        "descriptors": _DESCRIPTORS,
        "locked_memory": None if _may_lock_any() else _limit(resource.RLIMIT_MEMLOCK),
        "cpus": sorted(os.sched_getaffinity(0)),
        "cpu_quota": _cpu_quota(),
        "gpus": [{key: getattr(gpu, key) for key in _OF_A_GPU} for gpu in machine.gpus],
        "topology": machine.setting(),
        "gpu_notes": list(machine.notes) if _driver() else [],
        "rdma_devices": sorted(path.name for path in Path("/sys/class/infiniband").glob("*")),
        "profile": _profile(),
    }


def _take_settings() -> Facts:
    # The table can be listed only while it holds no bad value.
    given = {n: os.environ.pop(n) for n in list(os.environ) if n.startswith(("ACCL_", "NCCL_"))}
    names = {row.name: row.default for row in accl.list_settings()}
    values, bad = {}, {}
    os.environ.update({name: value for name, value in given.items() if name in names})
    for name in names:
        try:
            values[name] = accl.setting(name)
            if name == "ACCL_TOPO_FILE":
                core_setting()
        except (accl.Error, UnicodeError) as error:
            bad[name] = str(error)
            os.environ.pop(name, None)
            values[name] = accl.setting(name)
    for name in _NOT_FOR_CHECKS:
        os.environ[name] = ""  # Which hides a value in NCCL's files too.
    unknown = sorted(name for name in given if name.startswith("ACCL_") and name not in names)
    return {
        "settings": values,
        "changed_settings": [name for name, default in names.items() if values[name] != default],
        "bad_settings": bad,
        "unknown_settings": unknown,
    }


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _driver() -> str | None:
    try:
        library = nvml.import_library()
    except accl.UnsupportedError:
        return None
    try:
        library.nvmlInit()
        try:
            return str(library.nvmlSystemGetDriverVersion())
        finally:
            library.nvmlShutdown()
    except library.NVMLError as error:
        return f"unusable ({error})"


def _adapter() -> dict[str, str]:
    """Its state is "built", "buildable" or "broken"."""
    try:
        from accl.torch import build

        path = build.adapter_path()
        if path.exists():
            build.load()
            return {"state": "built", "detail": str(path.parent)}
        command = [*build.compile_command(), "-fsyntax-only", "-xc++", "-"]
        probe = '#include <Python.h>\n#include "accl/communicator.h"\n'
        tried = subprocess.run(command, input=probe, capture_output=True, text=True, timeout=60)
        if tried.returncode != 0:
            raise accl.UnsupportedError(f"{command[0]} fails on C++20: {tried.stderr[:300]}")
        folder = next(folder for folder in path.parents if folder.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise accl.SystemCallError(f"{folder} cannot be written to; set ACCL_CACHE_DIR")
        return {"state": "buildable", "detail": str(path.parent)}
    except Exception as error:  # Importing a broken torch can raise anything.
        return {"state": "broken", "detail": str(error) or repr(error)}


def _limit(which: int) -> int | None:
    soft = resource.getrlimit(which)[0]
    return None if soft == resource.RLIM_INFINITY else soft


# Read before rank 0 raises its own, to keep a connection to every rank.
_DESCRIPTORS = _limit(resource.RLIMIT_NOFILE)


def _may_lock_any() -> bool:
    """Whether the process has CAP_IPC_LOCK, which lifts the limit."""
    for line in Path("/proc/self/status").read_text(errors="replace").splitlines():
        if line.startswith("CapEff:"):
            return bool(int(line.split()[1], 16) >> 14 & 1)
    return False


def _cpu_quota() -> float | None:
    """A container's share of the CPUs, in cores."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            words = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files).split()
            quota, period = map(int, words)
            return quota / period if quota > 0 else None
    return None


def _profile() -> dict[str, Any] | None:
    if (path := profile.default_path()) is None:
        return None
    found: dict[str, Any] = {"path": str(path), "clusters": 0, "error": ""}
    try:
        if not (path.exists() or accl.setting("ACCL_PROFILE")):
            return None
        found["clusters"] = len(profile.read(path))
    except OSError as error:
        found["error"] = f"cannot be read: {error.strerror}"
    except accl.Error as error:
        found["error"] = str(error)
    return found
