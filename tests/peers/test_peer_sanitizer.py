"""NVIDIA's compute-sanitizer on every kernel. It needs ranks to be processes."""

import re
import shutil

import numpy as np
import pytest

import layouts
import result_cases as cases
from places import assert_works

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def run_every_kernel(comm, place):
    for dtype, op in (("float16", "avg"), ("int8", "max"), ("float64", "premul_sum")):
        cases.all_reduce(cases.Trial(comm, place, 0, 20_011, dtype, op))
    for call in (cases.all_gather, cases.reduce_scatter, cases.uneven_all_to_all):
        call(cases.Trial(comm, place, 1, 9_001, "float32", "sum"))

    array = place.full(600_001, 1)
    comm.register(array)
    for _ in range(3):
        comm.all_reduce(array)
        comm.barrier()
    place.check(array, np.full(600_001, comm.size**3, "float32"))

    with comm.split(comm.rank) as alone:
        assert_works(alone, place)  # By the relay kernel.


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_finds_nothing(tool, tmp_path):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    prefix = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no"]
    layout = layouts.LAYOUTS["processes"]._replace(env=(("ACCL_TIMEOUT", "60"),))
    with layouts.start(layout, tmp_path, prefix) as ranks:
        ranks.run(layouts.on_each_rank, 1, "cuda", run_every_kernel, timeout=120)
        for outcome in ranks.exit():
            assert re.search(r"SUMMARY: 0 (errors|hazards)", outcome.stderr), outcome
