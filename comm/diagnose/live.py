"""Asks the running ranks of this user for their records."""

import contextlib
import os
import re
import selectors
import socket
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from accl import _files
from accl.diagnose import records
from accl.diagnose.jobs import Job, sort_into_jobs
from accl.diagnose.records import Record
from accl.errors import InvalidArgumentError, SystemCallError

# As in the core's StatusServer.
_NAME = re.compile(r" @(accl-acc170b0[0-9a-f]{8})$", re.MULTILINE)
_OWN, _WHOLE_JOB = b"o", b"j"
ANSWER_SECONDS = 1.5  # A rank that takes longer is frozen or cut off.

Answers = list[tuple[str, bytes]]  # A socket's name, and a record that came through it.


def find_jobs() -> list[Job]:
    """Those with a rank on this host. That rank asks the ones on other hosts."""
    answers = _ask(dict.fromkeys(_socket_names(), _OWN), lambda got: True)
    names = {record: name for name, record in _parsed(answers)}
    jobs = sort_into_jobs(names)
    gateways = {
        names[next(iter(job.processes.values())).record]: _WHOLE_JOB for job in jobs if _absent(job)
    }
    if not gateways:
        return jobs
    # All are asked again, so that the records are of one moment.
    wishes = dict.fromkeys(names.values(), _OWN) | gateways
    expected = len(wishes) + sum(len(_absent(job)) for job in jobs)
    # A rank in another container of this machine may answer twice, so the count is not enough.
    answers = _ask(wishes, lambda got: len(got) >= expected and not any(map(_absent, _jobs(got))))
    return _jobs(answers)


def _jobs(answers: Answers) -> list[Job]:
    return sort_into_jobs(record for _, record in _parsed(answers))


def _absent(job: Job) -> set[int]:
    members = (member for process in job.processes.values() for member in process.members)
    return job.ranks - job.processes.keys() - {rank for one in members for rank in one.dead}


def _socket_names() -> set[str]:
    try:
        return set(_NAME.findall(Path("/proc/net/unix").read_text(errors="replace")))
    except OSError as error:
        raise SystemCallError(f"cannot list this host's Unix sockets: {error}") from None


def _parsed(answers: Answers) -> Iterator[tuple[str, Record]]:
    for name, line in answers:
        with contextlib.suppress(InvalidArgumentError):  # As from a newer ACCL.
            yield name, records.parse(_files.parse_json(line.decode(errors="replace")))


def _ask(wishes: Mapping[str, bytes], is_enough: Callable[[Answers], bool]) -> Answers:
    """Waits until each socket has answered or closed, and the answers are enough."""
    answers: Answers = []
    silent: set[str] = set()
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for name, wish in wishes.items():
            rank = stack.enter_context(socket.socket(socket.AF_UNIX))
            rank.setblocking(False)
            with contextlib.suppress(OSError):  # It has ended since.
                rank.connect(f"\0{name}")
                if _user_of(rank) == os.geteuid():
                    rank.send(wish)
                    selector.register(rank, selectors.EVENT_READ, (name, rank, bytearray()))
                    silent.add(name)
        deadline = time.monotonic() + ANSWER_SECONDS
        while selector.get_map() and (silent or not is_enough(answers)):
            if not (ready := selector.select(deadline - time.monotonic())):
                break
            for key, _ in ready:
                name, rank, unread = key.data
                data = b""
                with contextlib.suppress(OSError):
                    data = rank.recv(1 << 20)
                if not data:
                    selector.unregister(rank)
                *lines, unread[:] = (unread + data).split(b"\n")
                answers += ((name, bytes(line)) for line in lines)
                if lines or not data:
                    silent.discard(name)
    return answers


def _user_of(peer: socket.socket) -> int:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return int(struct.unpack("iII", credentials)[1])
