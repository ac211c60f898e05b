"""The checks that a rank runs when rank 0 asks."""

import contextlib
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np

import accl
from accl import _core, launcher
from accl.doctor import calls, checks, facts, orders
from accl.doctor.control import Message, Seal

_FIRST_BYTES = 64 << 10
_MOST_BYTES = 32 << 20
_MOST_PINGS = 200


def serve(connection: socket.socket, seal: Seal, timeout: float | None) -> int | None:
    """Returns the exit status that rank 0 gives, or None if that rank is lost."""
    connection.settimeout(timeout)
    not_a_doctor = (ValueError, LookupError, TypeError, RecursionError)
    with (
        contextlib.suppress(OSError, *not_a_doctor),
        connection,
        connection.makefile("rb") as lines,
    ):
        for task in filter(None, map(seal.read, lines)):
            if task["do"] == "exit":
                return int(task["status"])
            answer = _perform(task)
            with contextlib.suppress(OSError):  # If it has given up on us, its status is to come.
                connection.sendall(seal.write(answer))
    return None


def _perform(task: Message) -> Message:
    answer: Message = {"warnings": []}
    try:
        with _warnings_into(answer["warnings"]):
            if (step := task.pop("do")) in _TRIALS:
                task["id"] = bytes.fromhex(task["id"])
                # One by one, so that the rows before a failure are kept.
                answer.setdefault("rows", []).extend(_TRIALS[step](**task))
            else:
                answer.update(_TASKS[step](**task))
    except Exception as error:  # Whatever is wrong with this host belongs in the report.
        known = isinstance(error, accl.Error)
        answer.update(error=str(error) if known else repr(error), ranks=getattr(error, "ranks", ()))
    return answer


@contextlib.contextmanager
def _warnings_into(lines: list[str]) -> Iterator[None]:
    with os.fdopen(os.memfd_create("accl-doctor"), "w+b") as log:
        original = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            log.seek(0)
            for line in log.read(1 << 16).decode(errors="replace").splitlines():
                if line.startswith("ACCL warning: "):
                    lines.append(line.removeprefix("ACCL warning: "))


def _gather(with_torch: bool) -> Message:
    return {"facts": facts.gather(with_torch)}


def _adopt(settings: dict[str, str]) -> Message:
    """Only those that shape a group: whoever answered as rank 0 must not choose what we run."""
    shared = checks.shared_names(_core.host_info())
    os.environ.update({name: value for name, value in settings.items() if name in shared})
    return {}


def _create_id() -> Message:
    launch = launcher.detect()
    is_one_host = launch is not None and launch.local_size == launch.size
    return {"id": (_core.create_local_id(False) if is_one_host else accl.unique_id()).hex()}


def _form_group(id: str, rank: int, size: int, timeout: float) -> Message:
    start = time.monotonic()
    with accl.Communicator(bytes.fromhex(id), rank, size, name="doctor", timeout=timeout) as comm:
        seconds = time.monotonic() - start
        ramp = np.arange(1 << 14, dtype=np.int64)
        values = ramp * (rank + 1)
        comm.all_reduce(values)
        right = np.array_equal(values, ramp * (size * (size + 1) // 2))
        return {"start_seconds": seconds, "right": right, "rules": len(comm.rules())}


def _check_gpus(id: str, rank: int, size: int, timeout: float, device: int) -> Message:
    # Otherwise ranks that share a GPU skip the check, since they would not use what it finds.
    before = accl.setting("ACCL_ALGO")
    os.environ["ACCL_ALGO"] = "direct"
    try:
        return {"peers": _core.check_peer_access(bytes.fromhex(id), rank, size, device, timeout)}
    finally:
        os.environ["ACCL_ALGO"] = before


def _measure_link(id: str, rank: int, size: int, timeout: float, seconds: float) -> Message:
    """Each of two ranks in turn measures the way to the other."""
    with accl.Communicator(bytes.fromhex(id), rank, size, name="link", timeout=timeout) as comm:
        # Random, or compression would flatter the link.
        data = np.resize(np.random.default_rng(0).integers(0, 256, 1 << 16, np.uint8), _MOST_BYTES)
        if rank == 1:
            _echo(comm, data)
        answer = _probe(comm, data, seconds)
        if rank == 0:
            _echo(comm, data)
        return answer


def _probe(comm: accl.Communicator, data: np.ndarray, seconds: float) -> Message:
    peer, header = 1 - comm.rank, np.zeros(1, np.int64)

    def round_trip(size: int) -> float:
        header[0] = size
        start = time.perf_counter()
        comm.send(header, peer)
        if size:
            comm.send(data[:size], peer)
        comm.recv(header, peer)
        return time.perf_counter() - start

    round_trip(0)  # Connects.
    pings = [round_trip(0)]
    while len(pings) < _MOST_PINGS and sum(pings) < seconds / 4:
        pings.append(round_trip(0))
    # Messages grow until they outlast any burst that the link allows, and only the last count.
    size, spent, rates = _FIRST_BYTES, 0.0, list[float]()
    while spent < seconds or len(rates) < 3:
        taken = round_trip(size)
        spent += taken
        if taken < seconds / 12 and size < _MOST_BYTES:
            size *= 2
            rates.clear()
        else:
            rates.append(size / taken)
    header[0] = -1
    comm.send(header, peer)
    return {"bytes_per_second": statistics.median(rates[-5:]), "latency": min(pings) / 2}


def _echo(comm: accl.Communicator, data: np.ndarray) -> None:
    peer, header = 1 - comm.rank, np.zeros(1, np.int64)
    while True:
        comm.recv(header, peer)
        if header[0] < 0:
            return
        if header[0]:
            comm.recv(data[: header[0]], peer)
        comm.send(header, peer)


_TASKS: dict[str, Callable[..., Message]] = {
    "facts": _gather,
    "adopt": _adopt,
    "open": _create_id,
    "group": _form_group,
    "gpus": _check_gpus,
    "link": _measure_link,
}
_TRIALS: dict[str, Callable[..., Iterator[Message]]] = {
    "call": calls.check_call,
    "order": orders.check_order,
}
