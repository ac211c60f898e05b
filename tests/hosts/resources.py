"""What a rank's process holds."""

import contextlib
import resource
import time
from pathlib import Path

NOBODY = 65534


def has_rendezvous():
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if (thread / "comm").read_text() == "accl-bootstrap\n":
                return True
    return False


def held():
    deadline = time.monotonic() + 5
    while has_rendezvous() and time.monotonic() < deadline:  # It ends just after it answers.
        time.sleep(0.01)
    count = {name: len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task")}
    return {**count, "memfd": Path("/proc/self/maps").read_text().count("memfd:")}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
