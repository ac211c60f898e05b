"""Runs child processes, passes on what they report, and leaves none behind."""

import contextlib
import ctypes
import gc
import json
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

Record = dict[str, Any]  # A line of JSON from rank 0. An empty one only says that it is alive.
Send = Callable[[Record], None]

PR_SET_PDEATHSIG = 1
TIMEOUT_HINT = " (-T sets the limit)"
GRACE = 3.0  # Seconds for mpirun to end its ranks and remove their files.


class Command(NamedTuple):
    """A program's words, or a function for a fork of this process, which then keeps its imports."""

    program: Sequence[str | os.PathLike[str]] | Callable[[], int]
    environment: Mapping[str, str]


class _Fork:
    """With as much of Popen's interface as is used here."""

    def __init__(self, function: Callable[[], int], environment: Mapping[str, str], output: int):
        def run() -> None:
            os.setpgid(0, 0)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            gc.freeze()  # Or each collection would walk, and so copy, all that the imports made.
            os.dup2(output, 1)
            os.environ.clear()
            os.environ.update(environment)
            sys.exit(function())

        self._process = multiprocessing.get_context("fork").Process(target=run)
        self._process.start()
        self.pid = self._process.pid or 0
        os.setpgid(self.pid, 0)  # Here too, so that the group exists before any signal is sent.

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float) -> None:
        self._process.join(max(timeout, 0))


Child = subprocess.Popen[bytes] | _Fork


@contextlib.contextmanager
def running(
    commands: Sequence[Command], output: int | None = None, log: IO[bytes] | None = None
) -> Iterator[list[Child]]:
    """Ends the processes on leaving. Only the first has standard output: `output`, if given."""
    children: list[Child] = []
    try:
        with Path(os.devnull).open("wb") as nowhere:
            for program, environment in commands:
                own = nowhere.fileno() if children or output is None else output
                children.append(
                    _Fork(program, environment, own)
                    if callable(program)
                    else subprocess.Popen(
                        program,
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=own,
                        stderr=log,
                        start_new_session=True,
                        preexec_fn=end_with_parent,
                    )
                )
        yield children
    finally:
        end_all(children)


def supervise(
    commands: Sequence[Command],
    on_record: Send,
    timeout: float,
    log: IO[bytes] | None = None,
    *,
    hint: str = TIMEOUT_HINT,
    first: int = 0,
    elsewhere: Callable[[], str | None] = lambda: None,
) -> str | None:
    """Passes on the first process's records until all have ended. Returns what failed, if any.

    Messages number the processes from `first`. While they are silent, `elsewhere` is asked whether
    a rank that was not started here has failed.
    """
    read_end, write_end = os.pipe()
    with (
        os.fdopen(read_end, "rb"),
        os.fdopen(write_end, "wb") as writer,
        running(commands, write_end, log) as children,
    ):
        writer.close()
        pipes, unread, heard = [read_end], b"", time.monotonic()
        while (silence := time.monotonic() - heard) < timeout:
            codes = [child.poll() for child in children]  # First, or a record could be missed.
            # Rarely awake: this process must not take a core from a rank that is being timed.
            if select.select(pipes, [], [], 0.25 if pipes else 0.01)[0]:
                data = os.read(read_end, 1 << 16)
                pipes = pipes if data else []
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"{"):  # mpirun prints here too.
                        on_record(json.loads(line))
                        heard = time.monotonic()
            elif any(codes):
                return ", ".join(_fate(i, code) for i, code in enumerate(codes, first) if code)
            elif None not in codes:
                return None
            elif silence > 1 and (failure := elsewhere()):
                return failure
    return f"no progress for {timeout:g} s{hint}"


@contextlib.contextmanager
def scratch_folder(unwind: bool = True) -> Iterator[Path]:
    """With `unwind`, SIGTERM raises SystemExit, which ends the children and removes the folder."""
    previous = signal.getsignal(signal.SIGTERM)
    if unwind:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="accl-bench-") as scratch:
            yield Path(scratch)
    finally:
        signal.signal(signal.SIGTERM, previous)


def end_with_parent() -> None:
    """Covers a parent that is killed before it can end its children."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def _fate(index: int, code: int) -> str:
    how = f"exited with status {code}" if code > 0 else f"ended: {signal.strsignal(-code)}"
    return f"process {index} {how}"


def end_all(children: Sequence[Child], grace: float = GRACE) -> None:
    """Each must lead a process group."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        alive = [child for child in children if child.poll() is None]
        for child in alive:
            os.killpg(child.pid, number)
        deadline = time.monotonic() + grace
        for child in alive:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(deadline - time.monotonic())
