"""The main jobs, from an sdist, a wheel and a git URL, each installed in a new environment.

It builds the package three times, which is too slow for CI, so name this file to run it.
"""

import os
import site
import subprocess
import sys
import tarfile
import venv
from pathlib import Path

import pytest
import torch

from ranks import free_port

ROOT = Path(__file__).parents[2]
TORCHRUN = ["python", "-m", "torch.distributed.run"]
BUILD = [sys.executable, "-m", "build", "--no-isolation", "--outdir"]
BUILD_SECONDS = 3600
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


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
        env = {
            **os.environ,
            **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
            "ACCL_CACHE_DIR": str(self.folder / "cache"),
            "PATH": os.pathsep.join([str(self.folder / "venv/bin"), os.environ["PATH"]]),
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": str(free_port()),
        }
        env.pop("PYTHONPATH", None)
        result = subprocess.run(
            ["timeout", "--kill-after=20", str(seconds), *command],
            cwd=self.folder,
            env=env,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    subprocess.run([*BUILD, folder, "--sdist", ROOT], check=True, timeout=BUILD_SECONDS)
    (archive,) = folder.glob("*.tar.gz")
    return archive


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    (source,) = folder.iterdir()
    subprocess.run([*BUILD, folder, "--wheel", source], check=True, timeout=BUILD_SECONDS)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def git():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    return f"git+{ROOT.as_uri()}@{commit}"


@pytest.fixture(scope="module", params=["sdist", "wheel", "git"])
def installed(request, tmp_path_factory):
    source = request.getfixturevalue(request.param)
    environment = Environment(tmp_path_factory.mktemp(f"from-{request.param}"))
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    environment.run("python", "-m", "pip", "install", *options, source, seconds=BUILD_SECONDS)
    return environment


def test_the_installed_copy_is_the_one_that_runs(installed):
    assert Path(installed.run("accl", "info", "--libdir").strip()).is_relative_to(installed.folder)


def test_the_doctor_finds_no_problem(installed):
    assert "2 of 2 ranks" in installed.run("accl", "doctor", "--np=2")


@pytest.mark.parametrize("ranks", ["--np=2", pytest.param("-g2", marks=pytest.mark.gpu)])
def test_the_benchmark_sums_rightly(installed, ranks):
    table = installed.run("accl", "bench", "all_reduce", ranks, "-b1K", "-e16M", "-f4")
    assert "# Out of bounds values : 0 OK" in table


def test_an_unedited_job_runs_on_accl(installed):
    job = [*TORCHRUN, "--nproc-per-node=2", Path(__file__).with_name("job.py"), "nccl"]
    assert installed.run("accl", "run", *job).splitlines() == ["nccl on accl: 2.0"] * 2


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
