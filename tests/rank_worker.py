"""The script that each of ranks.Ranks' processes runs."""

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

PR_SET_PDEATHSIG = 1


@dataclass
class Me:
    """The first argument of every function that a rank runs."""

    rank: int
    size: int
    state: dict[str, Any] = field(default_factory=dict)  # Lasts from one function to the next.


def answer(me: Me, call: bytes) -> bytes:
    try:
        function, args, kwargs = pickle.loads(call)
        return pickle.dumps({"value": function(me, *args, **kwargs), "ended_at": time.monotonic()})
    except SystemExit:
        raise
    except BaseException as error:
        return pickle.dumps(
            {
                "ended_at": time.monotonic(),
                "error_type": type(error).__name__,
                "error": str(error),
                "traceback": traceback.format_exc(),
            }
        )


def serve(me: Me, channel: Connection) -> None:
    while (request := channel.recv()) is not None:
        path, call = request
        sys.path += [folder for folder in path if folder not in sys.path]
        channel.send_bytes(answer(me, call))


if __name__ == "__main__":
    CHANNEL = int(sys.argv[1])
    if modules := sys.argv[2:]:
        import fork_server

        CHANNEL = fork_server.serve(CHANNEL, modules)  # It returns in each new rank.
    # No rank outlives a test run that is itself killed.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable()
    # A global, so that what the functions left in it is still there when the interpreter exits.
    ME = Me(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    serve(ME, Connection(CHANNEL))
