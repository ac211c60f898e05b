"""Builds the package as a user's pip would, and runs it away from the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import distributions

import pytest

from sources import ROOT, build, url_of_last_commit

pytestmark = pytest.mark.slow

USE = """
import sys, numpy, accl, accl.bench
from accl import _paths
assert accl.__file__.startswith(sys.argv[1]) and "torch" not in sys.modules
assert (_paths.include_dir() / "accl/communicator.h").is_file()
assert list(_paths.torch_source_dir().glob("*.cpp"))
out = numpy.zeros(1)
accl.Communicator(accl.unique_id(), 0, 1).all_reduce(numpy.ones(1), out=out)
print(out[0], bool(accl.build_info().cuda_toolkit))
"""


def install_and_use(source, folder, option):
    # The build tools come from this environment, so the test needs no network.
    target = folder / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-deps"]
    options = ["--no-index", "--target", target]
    # With the checkout's own compiler options, ccache has most of the build already.
    environment = {**os.environ, "CMAKE_ARGS": f"-DACCL_WERROR=ON {option}"}
    subprocess.run([*pip, *options, source], env=environment, check=True)

    (installed,) = distributions(path=[str(target)])
    assert [need.split(">")[0] for need in installed.requires if "extra" not in need] == [
        "numpy",
        "nvidia-ml-py",
        "rich",
    ]
    inside = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": str(target)}, "text": True}
    libdir = subprocess.check_output([target / "bin/accl", "info", "--libdir"], **inside)
    assert libdir == f"{target.resolve()}/accl/lib\n"
    return subprocess.check_output([sys.executable, "-c", USE, target], **inside).split()


def test_the_last_commit_installs_from_git(tmp_path):
    result = install_and_use(
        url_of_last_commit(),
        tmp_path,
        "-DACCL_CUDA_ARCHITECTURES=90 -DACCL_OPTIMIZE_KERNELS=OFF",
    )
    assert result == ["1.0", str(shutil.which("nvcc") is not None)]


def test_the_source_archive_installs_without_nvcc(tmp_path):
    archive = build("sdist", ROOT, tmp_path)
    with tarfile.open(archive) as contents:
        assert not [name for name in contents.getnames() if name.endswith(".so")]
    result = install_and_use(archive, tmp_path, "-DACCL_WITH_CUDA=OFF")
    assert result == ["1.0", "False"]
