"""Adds the torch modules for some releases to an unpacked wheel, of which ACCL is an install.

usage: adapters.py FOLDER_FOR_TORCH UNPACKED_PACKAGE RELEASE...
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PathDistribution
from pathlib import Path
from platform import python_version
from typing import Any

from elftools.elf.elffile import ELFFile
from packaging.specifiers import SpecifierSet

from accl import _paths
from accl._torch_modules import MODULES, Module, compile_options, link_options, release_of

NEEDED = ("version.py", "include", "lib/libc10.so", "lib/libtorch_cpu.so", "lib/libtorch_python.so")
STANDARD_LIBRARY = re.compile(r"_Z(T[VIST]|N|NK)?(S[tsaiod]|9__gnu_cxx)|__cxa_")
# Torch's headers are the same for every Python, and each release has a wheel for this one.
PLATFORM = ("--python-version=3.12", "--python-platform=x86_64-manylinux_2_28")


def fetch(release: str, folder: Path) -> None:
    """Keeps, of a wheel that unpacks to gigabytes, what compiling and linking read."""
    print(f"fetching torch {release}", flush=True)
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        whole, kept = Path(scratch, "whole"), Path(scratch, "kept")
        install = ["uv", "pip", "install", "--quiet", "--no-deps", "--no-cache", *PLATFORM]
        subprocess.run([*install, "--target", whole, f"torch=={release}"], check=True)
        (kept / "lib").mkdir(parents=True)
        for name in NEEDED:
            shutil.move(whole / "torch" / name, kept / name)
        shutil.move(next(whole.glob("torch-*.dist-info/METADATA")), kept)
        kept.rename(folder)


def runs_on_this_python(torch_dir: Path) -> bool:
    needs = PathDistribution(torch_dir).metadata["Requires-Python"]
    return python_version() in SpecifierSet(needs)


def check_linked(library: Path) -> None:
    """A module must leave Python's symbols undefined, so the linker lets any others through too."""
    with library.open("rb") as file:
        elf = ELFFile(file)
        symbols: Any = elf.get_section_by_name(".dynsym")
        versions: Any = elf.get_section_by_name(".gnu.version")
        missing = [
            symbol.name
            for symbol, version in zip(symbols.iter_symbols(), versions.iter_symbols(), strict=True)
            if symbol["st_shndx"] == "SHN_UNDEF"
            and isinstance(version["ndx"], str)  # It has no version, so no libstdc++ gave it one.
            and STANDARD_LIBRARY.match(symbol.name)
        ]
    if missing:
        sys.exit(
            f"the oldest libstdc++ lacks {missing}: add their members to tools/wheels/toolchain"
        )


def build(module: Module, torch_dir: Path, package: Path) -> None:
    release = release_of(torch_dir)
    if release is None:
        sys.exit(f"torch {torch_dir.name} is not a CPU or CUDA build of a release")
    target = package / _paths.shipped_torch_dir().name / release / module.file_name
    target.parent.mkdir(parents=True, exist_ok=True)
    unit, compiled = (torch_dir / f"{module.name}.{suffix}" for suffix in ("cpp", "o"))
    unit.write_text(module.unit())
    compiler = os.environ["CXX"]
    compile_unit = [compiler, *compile_options(torch_dir), "-c", unit, "-o", compiled]
    subprocess.run(["ccache", *compile_unit], check=True)
    # libstdc++ comes first. Torch's libraries export pieces of it, which differ between builds.
    link = [compiler, compiled, "-o", target, "-pthread", "-lstdc++", *link_options(torch_dir)]
    subprocess.run(link, check=True)
    check_linked(target)
    print(f"built {target.relative_to(package)}", flush=True)


def main(store: str, package: str, *releases: str) -> None:
    folders = [Path(store, release).absolute() for release in releases]
    for folder in folders:
        if not folder.exists():
            fetch(folder.name, folder)
    with ThreadPoolExecutor(int(os.environ["CMAKE_BUILD_PARALLEL_LEVEL"])) as pool:
        jobs = [
            pool.submit(build, module, folder, Path(package))
            for folder in filter(runs_on_this_python, folders)
            for module in MODULES
        ]
        try:
            for job in jobs:
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
