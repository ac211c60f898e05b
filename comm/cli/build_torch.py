"""`accl build-torch`: compiles the torch adapter ahead of time."""

import argparse
import importlib.util
import sys
from typing import Any

from accl._torch_modules import REDUCER
from accl.errors import UnsupportedError


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "build-torch",
        help="compile the torch adapter now, not on first use",
        description="Compiles the adapter for the installed torch into ACCL_CACHE_DIR, unless it "
        "is there already or came with the wheel, and prints its path.",
    )
    parser.add_argument("--force", action="store_true", help="compile even if it is cached")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError("torch is not installed")
    from accl.torch import build

    path = build.build(force=arguments.force)
    build.load()  # Better to fail here than in the job.
    try:
        build.build(REDUCER, force=arguments.force)
        build.load_reducer()
    except UnsupportedError as error:
        print(f"ACCL: the backend works without this part, but {error}", file=sys.stderr)
    print(path)
