"""ACCL moves and reduces tensors between the ranks of a training job."""

from accl._core import setting
from accl.errors import (
    AbortedError,
    Error,
    InternalError,
    InvalidArgumentError,
    MismatchError,
    PeerLostError,
    SystemCallError,
    TimedOutError,
    UnsupportedError,
)

__all__ = [
    "AbortedError",
    "Error",
    "InternalError",
    "InvalidArgumentError",
    "MismatchError",
    "PeerLostError",
    "SystemCallError",
    "TimedOutError",
    "UnsupportedError",
    "setting",
]
