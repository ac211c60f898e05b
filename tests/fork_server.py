"""Forks ranks from a process that has done their imports, which for torch take seconds.

The server never imports accl, and never starts CUDA, which a forked child could not then use.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

WORKER = Path(__file__).with_name("rank_worker.py")
PR_SET_PDEATHSIG = 1
# The variables that no import reads, so that a rank may get them after the fork.
READ_LATE = (
    *("ACCL_DUMP_", "ACCL_METRICS", "ACCL_TRACE_DIR"),
    *("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TORCHELASTIC_", "GLOO_", "NCCL_", "PYTEST_"),
    *("ACCL_ALGO", "ACCL_DETERMINISTIC", "ACCL_PORT_RANGE", "ACCL_TIMEOUT", "ACCL_TRANSPORT"),
)

_modules: tuple[str, ...] = ()
_plain: dict[str, str] | None = None  # The environment before a test and its fixtures change it.
_servers: dict[object, "Server"] = {}
_starting = threading.Lock()


def expect(torch: bool) -> None:
    """Turns forking on, and says whether the next test's ranks will import torch."""
    global _modules, _plain
    _modules = ("numpy", "ml_dtypes", "pytest", *(["torch"] if torch else []))
    _plain = _read_early({**os.environ, "OMP_NUM_THREADS": "1"})


def suiting(environment: Mapping[str, str]) -> "Server | None":
    """None if imports might go differently in that environment."""
    if _read_early(environment) != _plain:
        return None
    key = (_modules, frozenset(_plain.items()))
    with _starting:
        if key not in _servers:
            _servers[key] = Server(_modules, _plain)
    return _servers[key]


def _read_early(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not name.startswith(READ_LATE)}


class Forked:
    """As much of Popen as a rank needs. Its parent reports its id, and later its exit code."""

    def __init__(self, reports: Connection):
        self._reports = reports
        self.pid: int = reports.recv()
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self.wait() if self.returncode is not None or self._reports.poll() else None

    def wait(self) -> int:
        if self.returncode is None:
            with self._reports:
                self.returncode = self._reports.recv()
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


class Server:
    def __init__(self, modules: Sequence[str], environment: dict[str, str]):
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", WORKER, str(theirs.fileno()), *modules],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        atexit.register(self._close)

    def fork(self, environment: Mapping[str, str], channel: int, log: int) -> Forked:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._requests, [b"+"], [theirs.fileno(), channel, log])
        reports = Connection(ours.detach())
        reports.send((dict(environment), Path.cwd()))
        return Forked(reports)

    def _close(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()


def serve(descriptor: int, modules: Sequence[str]) -> int:
    """The server's side. It returns only in a new rank, with that rank's channel."""
    for module in modules:
        importlib.import_module(module)
    if "torch" in modules and sys.modules["torch"].version.cuda is None:
        importlib.import_module("torch._dynamo")  # For DDP and optimizers. It could start CUDA.
    gc.freeze()  # Or each rank's first collection would copy every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=descriptor) as requests:
        while passed := socket.recv_fds(requests, 1, 3)[1]:
            if os.fork() == 0:
                break
            for each in passed:
                os.close(each)
        else:
            os._exit(0)
    reports, channel, log = passed
    _fork_rank(Connection(reports), channel, log)
    return channel


def _fork_rank(reports: Connection, channel: int, log: int) -> None:
    """Returns in the rank. This process stays as its parent, to report how it ends."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    environment, folder = reports.recv()
    if pid := os.fork():
        try:
            os.close(channel)
            reports.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    os.setsid()
    with reports:
        reports.send(os.getpid())
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # New interpreters would not draw the same numbers.
    if generator := sys.modules.get("numpy.random"):
        generator.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
