"""Reads back what a report's folder holds. Folders from several machines can be copied together."""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accl.bench.report.beds import BY_NAME
from accl.bench.report.figures import figures_of

FORMAT, VERSION = "accl bench report", 1
TEXTS = ("bed", "date", "command", "machine", "accl")

Entry = dict[str, Any]  # A job: its command, where it ran, and the JSON or text that it wrote.


def load(folder: Path) -> dict[str, Entry]:
    """By the jobs' names. A file that cannot be used is left where it is, with a warning."""
    entries = {}
    for file in sorted((folder / "jobs").glob("*.json")):
        try:
            entry = _read(file)
            if entry["bed"] not in BY_NAME:
                raise ValueError(f"there is no bed {entry['bed']!r}")
            if not all(isinstance(entry[name], str) for name in TEXTS) or "failure" not in entry:
                raise TypeError
            figures_of(entry)
            entries[file.stem] = entry
        except (OSError, ValueError, RecursionError) as error:
            print(f"accl bench report: ignoring {file}: {error}", file=sys.stderr)
        except (LookupError, TypeError, AttributeError, ArithmeticError):
            print(f"accl bench report: ignoring {file}: it is damaged", file=sys.stderr)
    return entries


def merge_skipped(folder: Path, beds: Sequence[str], skipped: dict[str, str]) -> dict[str, str]:
    """`skipped`, and what earlier runs skipped on beds other than these."""
    try:
        earlier = dict(_read(folder / "report.json")["skipped"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        earlier = {}
    others = set(BY_NAME) - set(beds)
    return {k: str(v) for k, v in earlier.items() if re.split("[ .]", k)[0] in others} | skipped


def _read(file: Path) -> Entry:
    value = json.loads(file.read_bytes())
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        raise ValueError("`accl bench report` did not write it")
    if value.get("version") != VERSION:
        raise ValueError(f"its version is {value.get('version')!r}, and this ACCL reads {VERSION}")
    return value
