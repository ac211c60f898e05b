"""What a rank tells its peers when it closes a group, and what it does at exit."""

import reprlib
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress

from accl import _core


def describe_failure(error: BaseException | None) -> str:
    """Empty if the program is ending well. Otherwise peers may never match its pending calls."""
    is_success = isinstance(error, SystemExit) and error.code in (None, 0)
    if error is None or is_success or isinstance(error, GeneratorExit):
        return ""
    brief = reprlib.Repr()  # It drops the middle, and an error of ACCL's ends with the cause.
    brief.maxother = 1000
    return f"leaving after {brief.repr(error)}".encode(errors="replace").decode()


def current_failure() -> str:
    """For a close in an `except` or `finally` block."""
    return describe_failure(sys.exc_info()[1])


def close_at_exit(closers: Iterable[Callable[[str], object]]) -> None:
    """Calls each with the script's failure. An error that one raises makes the exit status 1."""
    for stream in (sys.stdout, sys.stderr):  # A failed CUDA call ends the process on the spot.
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for close in closers:
        try:
            close(describe_failure(uncaught))
        except Exception as error:
            print(f"ACCL: the program never saw this error: {error}", file=sys.stderr)
            _core.fail_at_exit()
