"""Says so when a job ends without having used ACCL.

`accl run` becomes the job, which may be any program, so a detached process watches it. A process
that starts to use ACCL connects to the watcher (csrc/transport/socket/announce.cpp), which then
leaves.
"""

import contextlib
import os
import secrets
import select
import socket
import time
from pathlib import Path

VARIABLE = "_ACCL_RUN"  # The watcher's name. Rank 0 prints its line if this is set at all.
LINGERING = 1.0  # Seconds. A process of the job that outlives it by more is taken for a daemon.
LOOKS = 3  # In a row that must find no process, since one that is in exec shows no environment.


def watch(environment: dict[str, str], notice: str | None) -> None:
    """Marks the job's environment, and starts a watcher unless there is no `notice` to print."""
    dismiss(environment)  # This run takes over from an outer one.
    name = environment[VARIABLE] = f"{secrets.randbits(64):x}"
    # When a container's first process ends, all the others do.
    if notice is None or os.getpid() == 1:
        return
    # Before Linux 5.3 there are no such descriptors, and no job should fail for a notice.
    with contextlib.suppress(AttributeError, OSError), contextlib.ExitStack() as stack:
        job = os.pidfd_open(os.getpid())
        stack.callback(os.close, job)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(_address(name))
        listener.listen()
        if child := os.fork():
            os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if os.fork() == 0:  # Not the job's child, for which it might wait.
                _serve(listener.fileno(), job, name, notice)
        finally:
            os._exit(0)


def dismiss(environment: dict[str, str]) -> None:
    if name := environment.get(VARIABLE):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as caller:
            caller.setblocking(False)
            caller.connect(_address(name))


def _address(name: str) -> str:
    return f"\0accl-{name}"


def _serve(listener: int, job: int, name: str, notice: str) -> None:
    os.chdir("/")
    for descriptor in [int(entry.name) for entry in Path("/proc/self/fd").iterdir()]:
        if descriptor not in (2, listener, job):  # A launcher may wait for the others to close.
            with contextlib.suppress(OSError):
                os.close(descriptor)
    events = select.poll()
    events.register(listener, select.POLLIN)
    events.register(job, select.POLLIN)
    events.poll()
    events.unregister(job)
    deadline = time.monotonic() + LINGERING
    misses = 0
    while (misses := 0 if _has_processes(name) else misses + 1) < LOOKS:
        if events.poll(20) or time.monotonic() > deadline:
            return
    if not events.poll(0):
        os.write(2, f"accl: warning: {notice}\n".encode())


def _has_processes(name: str) -> bool:
    """Whether the job has left any that may yet use ACCL, as `ray start` does."""
    for file in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"{VARIABLE}={name}\0".encode() in file.read_bytes():
                return True
    return False
