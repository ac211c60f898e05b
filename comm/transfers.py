"""The entries of Communicator.batch."""

from typing import Any, NamedTuple


class Send(NamedTuple):
    array: Any
    peer: int
    tag: int = 0


class Recv(NamedTuple):
    array: Any
    peer: int | None = None  # None takes a host message from any rank.
    tag: int = 0
