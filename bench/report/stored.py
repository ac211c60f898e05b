"""Reads back what a report's folder holds. Folders from several machines can be copied together."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accl import _files
from accl._text import printable
from accl.bench.report import shapes
from accl.bench.report.testbeds import BY_NAME, COLLECTIVES, Testbed, find
from accl.errors import InvalidArgumentError

FORMAT, VERSION = "accl bench report", 1

Entry = dict[str, Any]  # A job: its command, where it ran, and the JSON or text that it wrote.


def job_names(testbed: Testbed) -> list[str]:
    return (
        [f"{testbed.name}.{name}" for name in COLLECTIVES]
        if testbed.kind == "sweep"
        else [testbed.name]
    )


def load(folder: Path) -> dict[str, Entry]:
    """By the jobs' names. A file that cannot be used is left where it is, with a warning."""
    entries = {}
    for file in sorted((folder / "jobs").glob("[!.]*.json")):
        try:
            entries[file.stem] = _load_job(file)
        except InvalidArgumentError as error:
            _ignoring(file, error)
    return entries


def earlier_skipped(folder: Path, testbeds: Sequence[str]) -> dict[str, str]:
    """What earlier runs skipped on testbeds other than these. Refuses a newer ACCL's folder."""
    file, report = folder / "report.json", {}
    if not file.exists():
        return {}
    try:
        report = _read(file)
        _files.check_version(report.get("version"), VERSION)
    except InvalidArgumentError as error:
        if _files.is_newer(report.get("version"), VERSION):
            raise InvalidArgumentError(f"{file}: {error}. Name another folder with -o") from None
        _ignoring(file, error)
        return {}
    skipped, others = report.get("skipped"), set(BY_NAME) - set(testbeds)
    pairs = skipped.items() if isinstance(skipped, dict) else ()
    return {what: str(why) for what, why in pairs if re.split("[ .]", what)[0] in others}


def _load_job(file: Path) -> Entry:
    job = _read(file)
    _files.check_version(job.get("version"), VERSION)
    entry = shapes.checked_job(job)
    if not (testbed := find(entry["bed"], job.get("result"))):
        raise InvalidArgumentError(f"there is no testbed {entry['bed']!r:.40}")
    if file.stem not in job_names(testbed):
        raise InvalidArgumentError(
            f"a job of {testbed.name} is named like {job_names(testbed)[0]}.json"
        )
    return entry | {"result": shapes.checked_result(testbed, job.get("result"))}


def _read(file: Path) -> dict[str, Any]:
    value = _files.parse_json(_files.read_text(file))
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        raise InvalidArgumentError("`accl bench report` did not write it")
    return value


def _ignoring(file: Path, error: Exception) -> None:
    print(printable(f"accl bench report: ignoring {file}: {error}"), file=sys.stderr)
