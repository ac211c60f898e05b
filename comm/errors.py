"""One exception class for each of the core's error codes."""


class Error(RuntimeError):
    """The base of every error that ACCL raises.

    `ranks` are the group's ranks that are at fault, sorted: those that died, froze, never called,
    aborted, or differ from the majority. It is empty if no rank is known to be.
    `global_ranks` are the same ranks as the job numbers them, and as the message names them.
    """

    ranks: tuple[int, ...] = ()
    global_ranks: tuple[int, ...] = ()


class InvalidArgumentError(Error, ValueError):
    """This rank's call or setting is wrong. No data has moved."""


class UnsupportedError(Error):
    """The build or the machine lacks what the call needs."""


class MismatchError(Error):
    """Ranks disagree about a call, or about the job at start-up."""


class PeerLostError(Error):
    """A rank died, left or cannot be reached."""


class TimedOutError(Error):
    """Start-up or a call went too long without progress."""


class AbortedError(Error):
    """A rank aborted the group."""


class SystemCallError(Error):
    """The operating system or the CUDA driver refused something."""


class InternalError(Error):
    """A broken invariant: a bug in ACCL."""


# In the order of accl::ErrorCode.
BY_CODE: tuple[type[Error], ...] = (
    InvalidArgumentError,
    UnsupportedError,
    MismatchError,
    PeerLostError,
    TimedOutError,
    AbortedError,
    SystemCallError,
    InternalError,
)
