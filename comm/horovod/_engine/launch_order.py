"""Makes all ranks launch the CUDA calls of their process sets in one order.

A collective's kernel stays on the GPU until its peers have launched theirs, and `cudaFree` or a
kernel's first launch waits for it and can hold up other threads' launches. Two ranks that launched
two sets' calls in opposite orders could thus wait for each other for ever.

A set launches only after a vote at which every member held its process's lock, and each holds that
until it has launched. So every rank launches in the order of the votes, and the earliest unfinished
call has no later one ahead of it on any GPU.
"""

import contextlib
import random
import threading
import time
from collections.abc import Iterator

import numpy as np

from accl.communicator import Communicator

_MOST_BACKOFF_SECONDS = 0.002

_lock = threading.Lock()
_random = random.SystemRandom()  # Ranks that a script has seeded alike must not retry in step.


@contextlib.contextmanager
def turn(comm: Communicator) -> Iterator[None]:
    """A collective on the host. Within it, no other set launches on any rank of `comm`."""
    while True:
        # Not without a limit, since another rank may have given its lock to the other set.
        is_held = _lock.acquire(timeout=_random.uniform(0, _MOST_BACKOFF_SECONDS))
        try:
            vote = np.array([is_held], np.uint8)
            comm.all_reduce(vote, "min")
            if vote[0]:
                yield
                return
        finally:
            if is_held:
                _lock.release()
        time.sleep(_random.uniform(0, _MOST_BACKOFF_SECONDS))
