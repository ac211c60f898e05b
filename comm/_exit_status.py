"""Turns what a command or one of its ranks raises into a message and an exit status."""

import os
import signal
import sys
from collections.abc import Callable

from accl.errors import Error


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
