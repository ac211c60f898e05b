"""What users install from, made from this checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD_SECONDS = 3600


def build(kind, source, folder):
    """Returns the "sdist" or the "wheel" of `source`."""
    command = [sys.executable, "-m", "build", f"--{kind}", "--no-isolation", "--outdir", folder]
    subprocess.run([*command, source], check=True, timeout=BUILD_SECONDS)
    (built,) = folder.glob({"sdist": "*.tar.gz", "wheel": "*.whl"}[kind])
    return built


def url_of_last_commit():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    return f"git+{ROOT.as_uri()}@{commit}"
