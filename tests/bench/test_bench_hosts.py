"""Ranks dealt to network namespaces."""

import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

TEST_HOSTS = Path(__file__).parents[2] / "tools" / "test-hosts"


@pytest.fixture(scope="module")
def hosts():
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        pytest.skip("making network namespaces needs root, ip and tc")
    prefix = f"bench{uuid.uuid4().hex[:8]}_"
    environment = {**os.environ, "TEST_HOSTS_PREFIX": prefix}
    try:
        up = subprocess.run([TEST_HOSTS, "up", "2", "4gbit"], env=environment, capture_output=True)
        if b"not permitted" in up.stderr or b"Permission denied" in up.stderr:
            pytest.skip("this container may not make network namespaces")
        assert up.returncode == 0, up.stderr
        yield f"{prefix}0,{prefix}1"
    finally:
        subprocess.run([TEST_HOSTS, "down"], env=environment, check=True)


@pytest.mark.parametrize("ranks", ["--np 4", "-t 4", "--np 2 -t 2"])
def test_the_bytes_cross_the_wire(bench, hosts, ranks):
    report = bench(f"all_reduce {ranks} --netns {hosts} --wire-rate 4gbit -b 1M -e 1M -n 2")
    report.assert_right(rows=1)
    for half in report.halves:
        assert half["wire_limit"] == pytest.approx(2**20 * 8 / 4e9 * 1e6)
        assert 1 <= half["sent_over_least"] < 4
    assert "accl%wire" in report.out


@pytest.mark.parametrize(
    "words",
    [
        "all_reduce --np 4 --compression bf16",
        "reduce_scatter -t 4 --compression fp16",
        "all_reduce -t 4 --compression int8",
    ],
)
def test_compression_cuts_the_bytes_and_keeps_the_pattern_exact(bench, hosts, words):
    report = bench(
        f"{words} --netns {hosts} --wire-rate 4gbit -b 1M -e 1M -n 2 -o sum,avg,mulsum "
        "--against uncompressed"
    )
    report.assert_right(rows=3)
    whole = 2**20 / (1 if "all_reduce" in words else 2)
    share = 1 / 4 if "int8" in words else 1 / 2
    for half in report.halves:
        assert half["wire_limit"] == pytest.approx(whole * share * 8 / 4e9 * 1e6)
        # Each is held against its own least, and ACCL's is that share of its peer's.
        assert 1 <= half["sent_over_least"] < 1.9
        assert half["peers"]["uncompressed"]["sent_over_least"] >= 1
