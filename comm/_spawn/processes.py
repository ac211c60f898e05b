"""Runs one library's ranks as child processes, so that its crash or hang costs only its results."""

import contextlib
import ctypes
import json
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

PR_SET_PDEATHSIG = 1
TIMEOUT_HINT = " (-T sets the limit)"
GRACE = 3.0  # Seconds for mpirun to end its ranks and remove their files.
# Idle pools of these would compete with the ranks for cores. torchrun sets the first too.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Command(NamedTuple):
    words: Sequence[str | os.PathLike[str]]
    environment: Mapping[str, str]


def supervise(
    commands: Sequence[Command],
    on_record: Callable[[Record], None],
    timeout: float,
    log: IO[bytes] | None = None,
    hint: str = TIMEOUT_HINT,
) -> str | None:
    """Passes on the first process's records until all have ended. Returns what failed, if any."""
    children: list[subprocess.Popen[bytes]] = []
    try:
        for command in commands:
            children.append(
                subprocess.Popen(
                    command.words,
                    env=command.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL if children else subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,
                    preexec_fn=end_with_parent,
                )
            )
        return _follow(children, on_record, timeout, hint)
    finally:
        end_all(children)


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


def _follow(
    children: list[subprocess.Popen[bytes]],
    on_record: Callable[[Record], None],
    timeout: float,
    hint: str,
) -> str | None:
    assert children[0].stdout
    pipes, unread = [children[0].stdout.fileno()], b""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        codes = [child.poll() for child in children]  # First, or a last record could be missed.
        # Rarely awake: this process must not take a core from a rank that is being timed.
        if select.select(pipes, [], [], 0.25 if pipes else 0.01)[0]:
            data = os.read(pipes[0], 1 << 16)
            pipes = pipes if data else []
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                if line.startswith(b"{"):  # mpirun prints here too.
                    on_record(json.loads(line))
                    deadline = time.monotonic() + timeout
        elif any(codes):
            return ", ".join(fate(index, code) for index, code in enumerate(codes) if code)
        elif None not in codes:
            return None
    return f"no progress for {timeout:g} s{hint}"


def fate(index: int, code: int) -> str:
    how = f"exited with status {code}" if code > 0 else f"ended: {signal.strsignal(-code)}"
    return f"process {index} {how}"


def end_all(children: list[subprocess.Popen[bytes]], grace: float = GRACE) -> None:
    """Each must lead a process group."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        running = [child for child in children if child.poll() is None]
        for child in running:
            os.killpg(child.pid, number)
        deadline = time.monotonic() + grace
        for child in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(deadline - time.monotonic())
    for child in children:
        if child.stdout:
            child.stdout.close()
