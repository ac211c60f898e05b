"""Runs each example in the docs that follows `<!-- run -->` or `<!-- run: 2 ranks -->`."""

import os
import re
import runpy
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from ranks import Ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(
    r"^<!-- run(?:: (\d+) ranks)? -->\n```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE
)
LAUNCHERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass
class Example:
    ranks: int  # 0 if no launcher starts it.
    language: str
    text: str


def examples_in(text):
    return [Example(int(ranks or 0), *rest) for ranks, *rest in EXAMPLE.findall(text)]


def run_rank(me, example, script):
    os.chdir(script.parent)
    if not example.ranks:
        for name in LAUNCHERS:
            del os.environ[name]
    if example.language == "sh":
        subprocess.run(["bash", "-euo", "pipefail", script], check=True)
    else:
        runpy.run_path(str(script), run_name="__main__")


def failures_of(example, folder):
    script = folder / f"example.{example.language[:2]}"
    script.write_text(example.text, "utf-8")
    with Ranks(example.ranks or 1) as ranks:
        outcomes = ranks.attempt(run_rank, example, script, timeout=300)
    return "\n".join(str(one) for one in outcomes if not one.ok and one.exit_code != 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "example",
    [
        pytest.param(example, id=f"{page.name}-{number}")
        for page in PAGES
        for number, example in enumerate(examples_in(page.read_text("utf-8")), 1)
    ],
)
def test_the_example_runs(example, tmp_path):
    failures = failures_of(example, tmp_path)
    assert not failures, failures


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_marker_has_an_example(page):
    text = page.read_text("utf-8")
    assert len(re.findall(r"^\s*<!-- *run", text, re.MULTILINE)) == len(examples_in(text))


@pytest.mark.parametrize(
    "text",
    [
        "<!-- run -->\n```sh\nfalse\ntrue\n```",
        "<!-- run: 2 ranks -->\n```python\nimport os\nassert os.environ['RANK'] == '0'\n```",
    ],
)
def test_an_example_that_fails_is_noticed(text, tmp_path):
    (example,) = examples_in(text)
    assert "Error" in failures_of(example, tmp_path)
