"""The rule in conftest.py that CI may skip only what needs a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SKIPS = "def test_it(): pytest.skip('absent')"


@pytest.mark.parametrize(
    ("ci", "code", "outcome"),
    [
        ("", SKIPS, "1 skipped"),
        ("true", SKIPS, "1 failed"),
        ("true", f"@pytest.mark.gpu\n{SKIPS}", "1 skipped"),
        ("true", "pytest.importorskip('absent')", "1 error"),
    ],
    ids=["outside CI", "in a test", "marked gpu", "at import"],
)
def test_a_skip_fails_in_ci_unless_it_is_marked_gpu(tmp_path, ci, code, outcome):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{code}\n")
    environment = {"CI": ci, "PYTHONPATH": str(Path(__file__).parent)}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "conftest"],
        cwd=tmp_path,
        env={**os.environ, **environment, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert outcome in result.stdout.splitlines()[-1]
    assert (result.returncode == 0) == (outcome == "1 skipped")
