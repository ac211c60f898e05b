"""The driver whose ranks are threads, on host memory and on a GPU."""

import pytest

from accl.bench import native_job
from accl.bench.collectives import COLLECTIVES

WITH_DATA = [collective for collective in COLLECTIVES if collective != "barrier"]


@pytest.mark.parametrize("collective", WITH_DATA)
def test_every_collective(bench, collective):
    bench(f"{collective} -t 3 -r 1 -b 8 -e 2M -f 64 -n 2").assert_right(rows=4)


def test_barrier(bench):
    bench("barrier -t 3 --seconds 0.01").assert_right(rows=1)


def test_every_type_and_op(bench):
    bench("all_reduce -t 3 -d all -o all -b 70K -e 70K -n 1").assert_right(rows=72)


def test_threads_of_several_processes(bench):
    report = bench("reduce --np 2 -t 2 -r all -b 1K -e 1K -n 2")
    report.assert_right(rows=4)
    assert [row[4] for row in report.rows] == ["0", "1", "2", "3"]


def test_half_a_table_without_checks(bench):
    report = bench("all_reduce -t 2 -b 1K -e 1K -c 0 --only in-place --repeats 3")
    [row], [half] = report.rows, report.halves
    assert (report.status, row[5:9], row[12]) == (0, ["N/A"] * 4, "N/A")
    assert half["time"] == sorted(half["repeats"])[1]
    assert half["alg_bw"] == pytest.approx(1024 / half["time"] / 1e3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_wrong_result_fails_the_run(bench, monkeypatch, device):
    def spoiled(*arguments, make_rows=native_job.make_rows):
        rows = make_rows(*arguments).copy()
        rows[1, 403] ^= 0x80  # Rank 1 now adds one element with the wrong sign.
        return rows

    monkeypatch.setattr(native_job, "make_rows", spoiled)
    report = bench(f"all_reduce -t 2 --device {device} -b 4K -e 4K -n 1")
    assert report.status == 1
    assert [(row[8], row[12]) for row in report.rows] == [("2", "2")]
    assert "# Out of bounds values : 4 FAILED" in report.out


@pytest.mark.gpu
@pytest.mark.parametrize("graph", [0, 2])
@pytest.mark.parametrize("collective", WITH_DATA)
def test_every_collective_on_a_gpu(bench, monkeypatch, collective, graph):
    monkeypatch.setattr("accl.bench.native_runs.NativeRuns.measure_pcie", lambda _: None)
    report = bench(f"{collective} -g 4 -r 1 -b 640 -e 10M -f 128 -n 3 -c 2 -G {graph} -T 15")
    report.assert_right(rows=3)


@pytest.mark.gpu
def test_every_type_and_op_on_a_gpu(bench):
    report = bench("all_reduce -g 3 -d all -o all -b 2K -e 2M -f 1024 -n 1 -T 15")
    report.assert_right(rows=144)
    assert all(half["pcie_limit"] > 0 for half in report.halves)


@pytest.mark.gpu
def test_a_matrix_product_runs_beside_the_calls(bench):
    report = bench("all_reduce -g 2 --no-peer-access --matmul -n 5 -T 60")
    report.assert_right(rows=1)
    assert report.halves[0]["matmul_share"] > 0
    assert "accl-matmul" in report.out
