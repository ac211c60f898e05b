"""Starts rank processes once, and runs many functions in them.

    def add(me, offset):          # At the top level of a module, so that it can be pickled.
        return me.rank + offset

    with Ranks(2) as ranks:
        assert ranks.run(add, 10) == [10, 11]

Each rank gets torchrun's environment, on loopback. `run` expects success; `attempt` returns an
Outcome for each rank whatever happened; `start` and `collect` let a test act in between.

To spare the imports, a rank is forked from a server, unless it has a prefix or a variable that an
import could read. `prefix=lambda rank: ["env"]` asks for a new interpreter.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import fork_server

TIMEOUT = 120.0
Environment = Mapping[str, str] | Callable[[int], Mapping[str, str]]


@dataclass
class Outcome:
    """What became of one function on one rank."""

    rank: int
    value: Any = None
    error_type: str | None = None  # The name of the exception's class.
    error: str = ""  # Its message.
    traceback: str = ""
    exit_code: int | None = None  # Set if the process ended; minus the signal if one killed it.
    timed_out: bool = False
    ended_at: float = 0.0  # By time.monotonic(), which all ranks share.
    stderr: str = ""  # Both output streams, since the last outcome.

    @property
    def ok(self) -> bool:
        return self.error_type is None and self.exit_code is None and not self.timed_out

    def __str__(self) -> str:
        if self.timed_out:
            state = "timed out"
        elif self.exit_code is not None:
            state = f"exited with {self.exit_code}"
        else:
            state = self.traceback or "succeeded"
        return f"--- rank {self.rank}: {state}\n{self.stderr}"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Process:
    def __init__(self, rank: int, environment: Mapping[str, str], prefix: Sequence[str]):
        self.rank = rank
        self.started_with = environment, prefix
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by end())
        self.log_read = 0
        ours, theirs = socket.socketpair()
        with theirs:
            if not prefix and (server := fork_server.suiting(environment)):
                self.popen = server.fork(environment, theirs.fileno(), self.log.fileno())
            else:
                self.popen = subprocess.Popen(
                    [*prefix, sys.executable, "-u", fork_server.WORKER, str(theirs.fileno())],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=self.log,
                    stderr=self.log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # So that end() reaches whatever the rank forks.
                )
        self.channel = Connection(ours.detach())

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # A dead rank shows in its outcome.
            self.channel.send(message)

    def poll(self) -> Outcome | None:
        exit_code = self.popen.poll()  # First, or a last reply could be missed.
        with contextlib.suppress(EOFError, OSError):
            if self.channel.poll():
                return self.outcome(**self.channel.recv())
        if exit_code is None:
            return None
        return self.outcome(exit_code=exit_code, ended_at=time.monotonic())

    def outcome(self, **fields: Any) -> Outcome:
        text = os.pread(self.log.fileno(), 1 << 24, self.log_read)
        self.log_read += len(text)
        return Outcome(self.rank, stderr=text.decode(errors="replace"), **fields)

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()
        self.channel.close()
        self.log.close()


class Ranks:
    """`size` processes. `env` adds variables, and `prefix` goes before each rank's command."""

    def __init__(
        self,
        size: int,
        env: Environment | None = None,
        prefix: Callable[[int], Sequence[str]] | None = None,
    ):
        self.size = size
        self.sound = True  # False once a function has failed: the ranks may then be out of step.
        self._processes: list[_Process] = []
        common = {
            **os.environ,
            "WORLD_SIZE": str(size),
            "LOCAL_WORLD_SIZE": str(size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        try:
            for rank in range(size):
                own = env(rank) if callable(env) else env or {}
                environment = {**common, "RANK": str(rank), "LOCAL_RANK": str(rank), **own}
                self._processes.append(_Process(rank, environment, prefix(rank) if prefix else []))
        except BaseException:
            self.close()
            raise

    def run(self, function: Callable[..., Any], *args: Any, **options: Any) -> list[Any]:
        """As attempt(), but returns the values, and fails the test unless all ranks succeed."""
        __tracebackhide__ = True
        outcomes = self.attempt(function, *args, **options)
        if not all(outcome.ok for outcome in outcomes):
            raise AssertionError("\n".join(["a rank failed", *map(str, outcomes)]))
        return [outcome.value for outcome in outcomes]

    def attempt(
        self,
        function: Callable[..., Any],
        *args: Any,
        on: Sequence[int] | None = None,
        timeout: float = TIMEOUT,
        **kwargs: Any,
    ) -> list[Outcome]:
        """Calls `function(me, *args, **kwargs)` on the ranks in `on`, or on all."""
        self.start(function, *args, on=on, **kwargs)
        return self.collect(on, timeout)

    def start(
        self,
        function: Callable[..., Any],
        *args: Any,
        on: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        call = pickle.dumps((function, args, kwargs))
        for process in self._chosen(on):
            process.send((sys.path, call))

    def collect(self, on: Sequence[int] | None = None, timeout: float = TIMEOUT) -> list[Outcome]:
        """Waits until each rank has answered or died. One that times out is left running."""
        deadline = time.monotonic() + timeout
        chosen = self._chosen(on)
        outcomes: dict[int, Outcome] = {}
        while waiting := [process for process in chosen if process.rank not in outcomes]:
            if wait([process.channel for process in waiting], 0.05):
                time.sleep(0.001)  # An exiting rank's channel stays readable.
            for process in waiting:
                if outcome := process.poll():
                    outcomes[process.rank] = outcome
                elif time.monotonic() > deadline:
                    outcomes[process.rank] = process.outcome(timed_out=True)
        self.sound &= all(outcome.ok for outcome in outcomes.values())
        return [outcomes[process.rank] for process in chosen]

    def ready(self, on: Sequence[int], timeout: float) -> list[int]:
        """Those of the ranks that have answered or died, as soon as one has."""
        channels = wait([process.channel for process in self._chosen(on)], timeout)
        return [
            process.rank
            for process in self._chosen(on)
            if process.channel in channels or process.popen.poll() is not None
        ]

    def exit(self, on: Sequence[int] | None = None, timeout: float = TIMEOUT) -> list[Outcome]:
        """Lets the ranks' scripts end, with the interpreter's usual clean-up."""
        for process in self._chosen(on):
            process.send(None)
        return self.collect(on, timeout)

    def pid(self, rank: int) -> int:
        return self._processes[rank].popen.pid

    def signal(self, rank: int, number: int) -> None:
        self._processes[rank].popen.send_signal(number)

    def replace(self, rank: int) -> None:
        """Kills one rank if it still lives, and starts a new process in its place."""
        old = self._processes[rank]
        self._processes[rank] = _Process(rank, *old.started_with)
        old.end()

    def close(self) -> None:
        """Kills the ranks and their children, stopped ones too."""
        self.sound = False
        while self._processes:
            self._processes.pop().end()

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _chosen(self, on: Iterable[int] | None) -> list[_Process]:
        return list(self._processes) if on is None else [self._processes[rank] for rank in on]
