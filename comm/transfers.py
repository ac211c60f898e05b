"""The entries of Communicator.batch, and what a receive tells of its message."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Send(NamedTuple):
    array: Any
    peer: int
    tag: int = 0


class Recv(NamedTuple):
    array: Any
    peer: int | None = None  # None takes a host message from any rank.
    tag: int | None = 0  # And one with any tag.
    partial: bool = False  # Whether a host message may be shorter than the array.


@dataclass(slots=True)
class Status:
    """A host message. Probes return one, and a receive fills in the one that it is given."""

    source: int = -1
    tag: int = 0
    count: int = 0  # Of elements.
    nbytes: int = 0
    dtype: str = ""  # A number's name, "object" for send_object's, or "void" for any other.
