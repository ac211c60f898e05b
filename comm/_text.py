"""Words for messages and tables."""

import os
import sys
from collections.abc import Collection, Sequence


def printable(text: str) -> str:
    """Without what would steer a terminal, or is not allowed in XML."""
    return "".join(character if character.isprintable() else "?" for character in text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """A table's lines. `right` are the columns that hold figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if column in right else str.ljust for column in range(len(widths))]
    return [
        "  ".join(
            pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def log(message: str, level: str = "warning") -> None:
    """As the core does. A Python warning could be turned into an error, and stop a job."""
    if os.environ.get("ACCL_LOG", "").strip().lower() != "none":
        sys.stderr.write(f"ACCL {level}: {printable(message)}\n")
