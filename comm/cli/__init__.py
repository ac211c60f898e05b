"""The `accl` command."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from typing import Any

from accl import __version__
from accl._exit_status import exit_status

# Each of these modules has `add_parser(subparsers)`, which adds its parser and calls
# `set_defaults(run=function)`. The function takes the parsed arguments and returns the exit status
# or None. All are imported on every run, so they leave heavy imports to that function.
SUBCOMMANDS = (
    "bench",
    "tune",
    "build_torch",
    "doctor",
    "info",
    "plan",
    "run",
    "top",
    "topo",
    "trace",
    "verdict",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="accl",
        description="Collective communication for training on CPUs and GPUs.",
        allow_abbrev=False,  # Or an argument of `accl run`'s job could be read as one of ours.
    )
    parser.add_argument("--version", action="version", version=f"accl {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in SUBCOMMANDS:
        importlib.import_module(f"{__name__}.{module}").add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    # A name that the terminal's encoding lacks must not cost a command its output.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")

    def run() -> Any:
        arguments = build_parser().parse_args(argv)
        return arguments.run(arguments)

    return exit_status(run)
