"""What the benchmark reads in NCCL's log: whether the plugin was used, and why a run failed."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from accl.bench import nccl
from accl.bench.results import Result, Run

OPTIONS = SimpleNamespace(launch=None, hosts=[0, 1], no_peer_access=False)
LINE = "b:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via {}\n"


def test_the_plugin_is_given_to_nccl_by_its_path():
    path = Path(nccl.resolve({"NCCL_NET_PLUGIN": "accl"})["NCCL_NET_PLUGIN"])
    assert path.is_absolute() and path.is_file()
    assert nccl.resolve({"NCCL_NET_PLUGIN": "none"}) == {"NCCL_NET_PLUGIN": "none"}


@pytest.mark.parametrize(
    ("ways", "counts"),
    [
        (["NET/ACCL/0"], True),
        (["NET/Socket/0"], False),
        (["NET/ACCL/0", "NET/Socket/0"], False),
        (["P2P/direct pointer"], False),
    ],
)
def test_a_run_that_did_not_use_the_plugin_does_not_count(ways, counts):
    run = Run("nccl", {"NCCL_NET_PLUGIN": "accl"}, {0: Result([1.0], 1, 0, 0)})
    nccl.read_log(OPTIONS, run, "".join(map(LINE.format, ways)))
    assert (bool(run.results), run.failure is None) == (counts, counts)
    assert ("on ACCL's plugin" in run.notes) == counts


def test_an_nccl_too_old_to_share_a_gpu_is_explained():
    log = "init.cc:904 NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 60"
    run = Run("nccl", failure="process 0 exited with status 1")
    nccl.read_log(OPTIONS, run, log)
    assert "2.30 or later" in run.failure and "--nccl-lib" in run.failure
