"""A few of the runs of tools/break-jobs: every kind of fault, on host memory and simulated GPUs."""

import pytest
from broken_jobs import Run, check, named_in
from parallel_job import SIM_DRIVER


@pytest.mark.parametrize(
    "number", [0, *(pytest.param(number, marks=pytest.mark.slow) for number in range(1, 8))]
)
def test_the_verdict_opens_with_the_broken_rank_alone(number, tmp_path):
    run = Run.draw(number)
    if run.front == "torch":
        pytest.importorskip("accl.torch.build").build()
    elif run.front != "host" and not SIM_DRIVER.exists():
        pytest.skip("needs the simulated driver, which tools/check builds if it finds nvcc")
    check(run, tmp_path)


def test_every_way_of_naming_a_rank_is_seen():
    assert named_in("rank 3 (pid 9), 7 other ranks waited; ranks 0-1, 5: #8") == {0, 1, 3, 5}
