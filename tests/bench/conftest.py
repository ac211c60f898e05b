import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from accl.cli import main


@dataclass
class Report:
    status: int
    out: str
    err: str
    json: Any

    @property
    def rows(self) -> list[list[str]]:
        """What a parser of nccl-tests' output takes for results."""
        return [line.split() for line in self.out.splitlines() if not line.startswith("#")]

    @property
    def halves(self) -> list[Any]:
        rows = self.json["results"]
        return [row[half] for row in rows for half in ("out_of_place", "in_place") if row[half]]

    def assert_right(self, rows: int) -> None:
        __tracebackhide__ = True
        assert self.status == 0, self.out + self.err
        assert [(len(row), row[8], row[12]) for row in self.rows] == [(13, "0", "0")] * rows
        assert "# Out of bounds values : 0 OK" in self.out


@pytest.fixture
def bench(tmp_path: Path, capfd: pytest.CaptureFixture[str]) -> Callable[..., Report]:
    """Runs `accl bench WORDS`: in this process, or under the launcher command `under`."""

    def run(words: str, *more: str, under: tuple[str, ...] = ()) -> Report:
        file = tmp_path / "results.json"
        file.unlink(missing_ok=True)
        name, *flags = words.split()
        argv = ["bench", name, "-J", str(file), "--repeats", "1", "-T", "60", *flags, *more]
        if under:
            command = [*under, sys.executable, "-m", "accl", *argv]
            status = subprocess.run(command, env=os.environ, timeout=120).returncode
        else:
            try:
                status = main(argv)
            except SystemExit as stop:
                status = int(stop.code or 0)
        out, err = capfd.readouterr()
        return Report(status, out, err, json.loads(file.read_text()) if file.exists() else None)

    return run


@pytest.fixture
def in_workers(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Callable[[str], None]:
    """Makes each Python process started from now on run some code first."""

    def plant(code: str) -> None:
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return plant
