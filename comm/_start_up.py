"""What the ways of starting a group share: who is on rank 0's host, and how to back out."""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator

from accl import _core


@contextlib.contextmanager
def beacon() -> Iterator[str]:
    """A name that `is_nearby` finds while the block runs, but only on this host."""
    name = secrets.token_hex(16)
    with contextlib.ExitStack() as stack:
        # Without it this rank passes for a remote one, and start-up reports what is wrong.
        with contextlib.suppress(OSError):
            stack.enter_context(_datagram_socket()).bind(_address(name))
        yield name


def is_nearby(name: str) -> bool:
    """Whether a beacon is this user's, and within reach of this process's Unix sockets."""
    try:
        with _datagram_socket() as probe:
            return probe.connect_ex(_address(name)) == 0
    except OSError:
        return False


def decline(
    id: bytes, rank: int, size: int, error: Exception, timeout: float | None = None
) -> None:
    """Tells the group's other ranks why this one will not join."""
    _core.decline(id, rank, size, describe(error), timeout)


def describe(error: Exception) -> bytes:
    return (str(error) or repr(error)).encode(errors="backslashreplace")


def _datagram_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


def _address(name: str) -> str:
    return f"\0accl-beacon-{os.geteuid()}-{name}"
