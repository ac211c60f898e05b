"""Ray Train, Jupyter, vLLM, JAX and torchft, as far as they go without a GPU.

    pip install -r tests/run/integrations.txt && pip install --no-deps vllm
    pytest tests/run/integrations.py

A plain `pytest` passes this file over, because of its name. Each job runs in a network namespace
that nothing leads out of, which needs root.
"""

import sys
from pathlib import Path

import pytest

import accl
from accl._paths import lib_dir
from accl.torch import build
from launching import complete
from network import Network

JOBS = Path(__file__).with_name("integration_jobs")
RUN = [sys.executable, "-m", "accl", "run"]
CARRIES = f"ACCL {accl.__version__} carries this job: 2 ranks on 1 host, over shared memory"


@pytest.fixture(scope="module")
def run():
    build.build()
    with Network(1) as network:
        apart = [*network.prefix(0), "unshare", "--pid", "--kill-child", "--mount-proc"]
        shell = ["sh", "-c", '"$@"; exit', "-"]  # What it leaves ends with it.

        def run(before, job, *arguments, **env):
            command = [*apart, *shell, *before, sys.executable, JOBS / job, *arguments]
            result = complete(*command, seconds=600, CUDA_VISIBLE_DEVICES="", **env)
            return result.stdout + result.stderr

        yield run


def test_ray_train(run, tmp_path):
    def train(before, *how):
        output = run(before, "ray_job.py", tmp_path, *how, RAY_USAGE_STATS_ENABLED="0")
        (result,) = [line for line in output.splitlines() if line.startswith("result:")]
        return *result.split(maxsplit=2)[1:], output.count(CARRIES)

    carrier, weights, lines = train([])
    assert (carrier, lines) == ("gloo", 0)
    assert train(RUN) == train([], "runtime_env") == ("accl", weights, 1)


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_torchft_goes_on_without_a_replica_and_takes_another(run, tmp_path, fate):
    # Its servers give out the host's name.
    as_localhost = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "-"]
    output = run(as_localhost, "torchft_job.py", tmp_path, fate)
    (result,) = [line for line in output.splitlines() if line.startswith("result:")]
    print(result)
    assert result.endswith("by [[0, 1, 2], [0, 1], [0, 1, 3]]")


def test_notebook(run):
    assert run([], "notebook_job.py").count(CARRIES) == 3


@pytest.mark.parametrize("way", ["setting", "preload"])
def test_vllms_communicator(run, way):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    setting = {"VLLM_NCCL_SO_PATH": str(lib_dir() / "libnccl.so.2")} if way == "setting" else {}
    via = [] if setting else ["--via", "libnccl"]
    output = run([*RUN, *via, *torchrun], "vllm_job.py", way, **setting)
    assert output.count("NCCL 2.28.9 works") == 2 and output.count(CARRIES) == 1


def test_jax_finds_the_drop_in_and_every_function_that_it_may_call(run):
    assert "NCCL 22809, lacking []" in run([*RUN, "--via", "libnccl"], "jax_job.py")
    # JAX opens NVIDIA's copy by its path, so a search path is not enough.
    assert "NCCL 22809" not in run([], "jax_job.py", LD_LIBRARY_PATH=str(lib_dir()))
