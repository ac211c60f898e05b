"""Holds the figures of `accl bench report` against the speeds that ACCL aims for.

    python benchmarks/aims.py FOLDER [FOLDER ...]

It lists the figures that miss an aim, the furthest first.
"""

import argparse
import fnmatch
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accl.bench.report.markdown import plain, table
from accl.bench.table import text_of
from accl.sizes import format_bytes

MIB = 1 << 20


@dataclass(frozen=True)
class Aim:
    """From `size` on, ACCL should reach `ratio` to the best peer, or `share` of the limit."""

    ratio: float | None = None
    share: float | None = None
    size: int = 0

    def reached(self, figure: dict[str, Any]) -> float | None:
        """1 or more if it is met. None if it does not apply, or there is nothing to judge by."""
        pairs = ((figure["ratio"], self.ratio), (figure["share"], self.share))
        parts = [value / wanted for value, wanted in pairs if value is not None and wanted]
        return max(parts) if parts and figure["size"] >= self.size else None


NEVER_SLOWER = Aim(ratio=1)
FILLS_THE_WIRE = Aim(share=0.95, size=32 * MIB)
# By testbed. The first pattern that matches counts.
AIMS = {
    "host-8": (Aim(ratio=2), Aim(ratio=3, size=32 * MIB)),
    "tcp": (NEVER_SLOWER, FILLS_THE_WIRE),
    "compression": (Aim(ratio=1.8, size=32 * MIB),),
    "pcie-8": (NEVER_SLOWER, Aim(ratio=2, share=0.95, size=4 * MIB)),
    "cloud-100": (NEVER_SLOWER, Aim(share=0.7, size=32 * MIB)),
    "cloud-100-1": (NEVER_SLOWER, Aim(ratio=1.3, size=32 * MIB)),
    "cloud-*": (NEVER_SLOWER, FILLS_THE_WIRE),
    "train-cpu": (Aim(ratio=1.5),),
    "train-gpu": (Aim(ratio=1.3),),
    "*": (NEVER_SLOWER,),
}


def reached(figure: dict[str, Any]) -> float:
    """How much of its hardest aim a figure reaches, up to 1. A wrong result reaches nothing."""
    if figure["seconds"] is None:
        return 0
    aims = next(aims for name, aims in AIMS.items() if fnmatch.fnmatch(figure["bed"], name))
    return min([1, *(part for aim in aims if (part := aim.reached(figure)) is not None)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    figures = []
    for folder in parser.parse_args().folders:
        if not (folder / "report.json").is_file():
            raise SystemExit(f"{folder} holds no report: `accl bench report -o FOLDER` writes one")
        figures += json.loads((folder / "report.json").read_bytes())["figures"]
    misses = sorted((figure for figure in figures if reached(figure) < 1), key=reached)
    rows = [
        [
            figure["bed"],
            plain(figure["work"]),
            format_bytes(figure["size"]) if figure["size"] else "-",
            text_of(figure["ratio"], "{:.2f}"),
            text_of(figure["share"], "{:.0%}"),
            f"{reached(figure):.0%}" if figure["seconds"] else "wrong",
        ]
        for figure in misses
    ]
    print(f"{len(misses)} of {len(figures)} figures miss their aim")
    if rows:
        print(table(["testbed", "work", "size", "ratio", "of the limit", "of the aim"], rows, 2))


if __name__ == "__main__":
    main()
