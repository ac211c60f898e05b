"""The main jobs, from an sdist, a wheel and a git URL, each installed in a new environment.

It builds the package three times, which is too slow for CI, so name this file to run it.
"""

import os
import site
import tarfile
import venv
from pathlib import Path

import pytest
import torch

from launching import launch
from places import DEVICES
from sources import BUILD_SECONDS, ROOT, build, url_of_last_commit

TORCHRUN = ["python", "-m", "torch.distributed.run"]


class Environment:
    """It borrows the dependencies from this one, so that it needs no network.

    Python does not read the .pth files of a borrowed folder, so an editable ACCL stays out.
    """

    def __init__(self, folder):
        self.folder = folder.resolve()
        venv.create(folder / "venv", symlinks=True)
        (packages,) = folder.glob("venv/lib/python*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def run(self, *command, seconds=300):
        return launch(
            *command,
            seconds=seconds,
            cwd=self.folder,
            ACCL_CACHE_DIR=str(self.folder / "cache"),
            PATH=os.pathsep.join([str(self.folder / "venv/bin"), os.environ["PATH"]]),
            PYTHONPATH=None,
        )


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    return build("sdist", ROOT, tmp_path_factory.mktemp("sdist"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    (source,) = folder.iterdir()
    return build("wheel", source, folder)


@pytest.fixture(scope="module")
def git():
    return url_of_last_commit()


@pytest.fixture(scope="module", params=["sdist", "wheel", "git"])
def installed(request, tmp_path_factory):
    source = request.getfixturevalue(request.param)
    environment = Environment(tmp_path_factory.mktemp(f"from-{request.param}"))
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    environment.run("python", "-m", "pip", "install", *options, source, seconds=BUILD_SECONDS)
    return environment


def test_the_installed_copy_is_the_one_that_runs(installed):
    (libdir,) = installed.run("accl", "info", "--libdir")
    assert Path(libdir).is_relative_to(installed.folder)


def test_the_doctor_finds_no_problem(installed):
    assert "2 of 2 ranks" in "\n".join(installed.run("accl", "doctor", "--np=2"))


@pytest.mark.parametrize("ranks", ["--np=2", pytest.param("-g2", marks=pytest.mark.gpu)])
def test_the_benchmark_sums_rightly(installed, ranks):
    table = installed.run("accl", "bench", "all_reduce", ranks, "-b1K", "-e16M", "-f4")
    assert "# Out of bounds values : 0 OK" in table


def test_an_unedited_job_runs_on_accl(installed):
    job = [*TORCHRUN, "--nproc-per-node=2", Path(__file__).with_name("job.py"), "nccl"]
    assert installed.run("accl", "run", *job) == ["nccl on accl: 2.0"] * 2


@pytest.mark.parametrize("device", DEVICES)
def test_two_ranks_train_as_one_does(installed, tmp_path, device):
    def weights(ranks):
        path = tmp_path / f"{ranks}.pt"
        installed.run(
            *(*TORCHRUN, f"--nproc-per-node={ranks}", ROOT / "examples/elastic.py"),
            *("--steps=20", f"--device={device}", f"--checkpoint={path}"),
        )
        return torch.load(path)["model"]

    torch.testing.assert_close(weights(2), weights(1), rtol=1e-4, atol=1e-4)
