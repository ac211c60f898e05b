"""Signals that arrive while a rank is inside a call."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

import pytest


class HandlerError(Exception):
    pass


@contextlib.contextmanager
def signalled(number: int, handler: Callable, *delays: float) -> Iterator[None]:
    previous = signal.signal(number, handler)
    timers = [threading.Timer(delay, os.kill, (os.getpid(), number)) for delay in delays]
    for timer in timers:
        timer.start()
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
        signal.signal(number, previous)


def seen_by_handler(rank: int, number: int, call: Callable, look: Callable) -> list:
    """Rank 0 gets the signal while its call waits for the others. The handler looks, and raises."""
    if rank != 0:
        time.sleep(0.4)
        call()
        return [look()]
    seen = []

    def handler(*_: object) -> None:
        seen.append(look())
        raise HandlerError

    with pytest.raises(HandlerError), signalled(number, handler, 0.1):
        call()
    return seen
