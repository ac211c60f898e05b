"""The `accl` command."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from accl.errors import Error

# Each module has `add_parser(subparsers)`, which adds its parser and calls
# `set_defaults(run=function)`. The function takes the parsed arguments and returns the exit status
# or None. All are imported on every run, so they leave heavy imports to that function.
SUBCOMMANDS: list[str] = [
    "accl.bench.command",
    "accl.bench.tune_command",
    "accl.build_torch",
    "accl.doctor.command",
    "accl.info",
    "accl.plan_command",
    "accl.run",
    "accl.topo.command",
    "accl.trace",
    "accl.verdict",
]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="accl", description="Collective communication for training on CPUs and GPUs."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in SUBCOMMANDS:
        importlib.import_module(module).add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        status: int | None = arguments.run(arguments)
        sys.stdout.flush()
    except Error as error:
        print(f"accl: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status or 0
