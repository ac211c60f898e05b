"""`benchmarks/decode_step.py`. It forks, so it gets a process of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "decode_step.py"


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_ranks_that_share_a_core_are_checked_but_not_timed():
    core = min(os.sched_getaffinity(0))
    done = subprocess.run(
        [sys.executable, SCRIPT, "--device", "cpu", "--context", "16"],
        preexec_fn=lambda: os.sched_setaffinity(0, {core}),
        capture_output=True,
        text=True,
        timeout=600,  # The first use of the backend compiles its adapter.
    )
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [line.split() for line in done.stdout.splitlines()]
    errors = {row[0]: float(row[1]) for row in rows if len(row) == 2}
    assert errors.keys() == {"accl", "gloo"} and max(errors.values()) < 1e-4
    assert "nothing was timed" in done.stdout and "exposed" not in done.stdout
