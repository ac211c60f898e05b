"""ACCL moves and reduces tensors between the ranks of a training job."""

from accl._core import (
    VERSION,
    ErrorFeedback,
    Work,
    build_info,
    list_settings,
    reduce_local,
    setting,
    wait_all,
    wait_any,
)
from accl._enable import enable, in_use
from accl.communicator import Communicator, id_at, unique_id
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
from accl.monitor import dump, stats
from accl.transfers import Recv, Send, Status

__version__ = VERSION

__all__ = [
    "AbortedError",
    "Communicator",
    "Error",
    "ErrorFeedback",
    "InternalError",
    "InvalidArgumentError",
    "MismatchError",
    "PeerLostError",
    "Recv",
    "Send",
    "Status",
    "SystemCallError",
    "TimedOutError",
    "UnsupportedError",
    "Work",
    "build_info",
    "dump",
    "enable",
    "id_at",
    "in_use",
    "list_settings",
    "reduce_local",
    "setting",
    "stats",
    "unique_id",
    "wait_all",
    "wait_any",
]
