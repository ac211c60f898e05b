"""The `accl` command."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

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
    # A name that the terminal's encoding lacks must not cost a command its output.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")

    def run() -> Any:
        arguments = build_parser().parse_args(argv)
        return arguments.run(arguments)

    return exit_status(run)


def exit_status(action: Callable[[], int | None]) -> int:
    """Runs `action`. What the user or the machine can cause gets a line, and not a traceback."""
    try:
        status = action()
        sys.stdout.flush()
        return status or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Error as error:
        cause = str(error)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError as error:
        cause = f"out of memory. {error}".strip()
    sys.stderr.write(f"accl: error: {cause}\n")
    return 1
