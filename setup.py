"""Builds the native code with CMake, and puts whatever CMake installs into the package.

CMAKE_ARGS adds options to the configure step. CMAKE_BUILD_PARALLEL_LEVEL limits the jobs.
CMAKE_BINARY_DIR names the build folder.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nlohmann_json
import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
FOLDERS = {"accl": "comm", "accl.bench": "bench", "accl.topo": "topo", "accl.train": "train"}
# An editable install reads these from csrc/, so that they never go stale: see comm/_paths.py.
SOURCE_COPIES = ("include", "torch_src")


def list_packages() -> list[str]:
    packages = []
    for package, folder in FOLDERS.items():
        packages += [package, *(f"{package}.{sub}" for sub in find_packages(ROOT / folder))]
    return packages


def place_in_checkout(installed: Path) -> Path:
    """Where an editable install keeps the file that a wheel has at accl/`installed`."""
    if folder := FOLDERS.get(f"accl.{installed.parts[0]}"):
        return ROOT.joinpath(folder, *installed.parts[1:])
    return ROOT / FOLDERS["accl"] / installed


class CMakeBuild(build_ext):
    def run(self) -> None:
        # pip's own build folder is temporary; this one makes the next build incremental.
        own = ROOT / "build" / sys.implementation.cache_tag
        folder = Path(os.environ.get("CMAKE_BINARY_DIR") or own).absolute()
        self.configure(folder)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        subprocess.run(["cmake", "--build", folder, "--parallel", jobs], check=True)
        staged = folder / "staged"
        shutil.rmtree(staged, ignore_errors=True)
        subprocess.run(["cmake", "--install", folder, "--prefix", staged], check=True)
        for file in staged.rglob("*"):
            if file.is_file():
                self.place(file, file.relative_to(staged))

    def configure(self, folder: Path) -> None:
        command = [
            "cmake",
            f"-S{ROOT}",
            f"-B{folder}",
            "-DACCL_BUILD_PYTHON=ON",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DACCL_JSON_INCLUDE_DIR={nlohmann_json.get_include()}",
        ]
        if not (self.editable_mode or self.inplace):
            command.append("-DCMAKE_UNITY_BUILD=ON")  # Quicker from scratch, slower after an edit.
        if ninja := shutil.which("ninja"):
            command += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
        command += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        # CMake remembers options and paths, which must not outlive the build that gave them.
        stamp = folder / "configured-with.txt"
        wanted = f"{shlex.join(command)}\nnvcc={shutil.which('nvcc')}\n"
        if not stamp.exists() or stamp.read_text() != wanted:
            stamp.unlink(missing_ok=True)
            (folder / "CMakeCache.txt").unlink(missing_ok=True)
            subprocess.run(command, check=True)
            stamp.write_text(wanted)

    def place(self, file: Path, installed: Path) -> None:
        if not (self.editable_mode or self.inplace):
            target = Path(self.build_lib, "accl", installed)
        elif installed.parts[0] in SOURCE_COPIES:
            return
        else:
            target = place_in_checkout(installed)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # Overwriting a library would crash its running users.
        shutil.copy2(file, target)


setup(
    packages=list_packages(),
    py_modules=["accl_torch_autoload"],
    package_dir=FOLDERS,
    package_data={"accl": ["py.typed", "*.pyi"]},
    include_package_data=False,
    ext_modules=[Extension("accl._core", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
