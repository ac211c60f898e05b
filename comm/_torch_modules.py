"""How the C++ modules that join ACCL to torch are compiled, and where a wheel keeps them.

Nothing here imports torch, so that a wheel's build can compile for many releases from their files.
"""

import dataclasses
import hashlib
import re
import runpy
import sysconfig
from pathlib import Path

from accl._paths import include_dir, lib_dir, torch_source_dir

FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-pthread")
# With no run path: both projects' libraries are loaded first, so a module serves any install of the
# same versions.
LINK_FLAGS = ("-shared", "-laccl", "-ltorch_python", "-ltorch_cpu", "-lc10", "-ldl")


@dataclasses.dataclass(frozen=True)
class Module:
    name: str
    folder: str  # Of its source, within torch_source_dir().
    title: str

    @property
    def file_name(self) -> str:
        return f"{self.name}{sysconfig.get_config_var('EXT_SUFFIX')}"

    def unit(self) -> str:
        """One translation unit, since much of the time goes on parsing torch's headers."""
        root = torch_source_dir()
        sources = sorted((root / self.folder).glob("*.cpp"))
        return "".join(f'#include "{source.relative_to(root)}"\n' for source in sources)


ADAPTER = Module("accl_torch_adapter", ".", "the torch adapter")
# Apart, because it uses protected members of DDP's reducer, which any release may change.
REDUCER = Module("accl_torch_reducer", "reducer", "the module for DDP compression and autotuning")
MODULES = (ADAPTER, REDUCER)


def compile_options(torch_dir: Path) -> list[str]:
    return [
        *FLAGS,
        f"-I{torch_source_dir()}",
        f"-I{include_dir()}",
        f"-isystem{torch_dir / 'include'}",
        f"-isystem{torch_dir / 'include/torch/csrc/api/include'}",
        f"-isystem{sysconfig.get_path('include')}",
    ]


def link_options(torch_dir: Path) -> list[str]:
    return [f"-L{lib_dir()}", f"-L{torch_dir / 'lib'}", *LINK_FLAGS]


def release_of(torch_dir: Path) -> str | None:
    """A name that the CPU and CUDA builds of one release share, as they do their C++ interface.

    None for any other build. Distributions build the same commit with their own pybind11.
    """
    facts = runpy.run_path(str(torch_dir / "version.py"))
    version = re.fullmatch(r"(\d+\.\d+\.\d+)(\+cpu|\+cu\d+)?", facts["__version__"])
    pybind11 = torch_dir / "include/pybind11/detail/common.h"
    if not version or facts["debug"] or not pybind11.is_file():
        return None
    digest = hashlib.sha256(facts["git_version"].encode() + pybind11.read_bytes())
    return f"torch-{version[1]}-{digest.hexdigest()[:16]}"
