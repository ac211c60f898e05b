"""Rank processes that serve one cell after another, since a CUDA context is slow to make."""

import os
import threading

import fork_server
from ranks import _Process


def new_process(**variables):
    # Each cell gives the process its own rank.
    launch = {"RANK": "0", "WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}
    return _Process(0, {**os.environ, **launch, **variables}, [])


class Pool:
    """Those with torch, which may bring NVIDIA's NCCL, and those with CUDA are kept apart."""

    def __init__(self):
        self._idle = {}
        self._lock = threading.Lock()

    def take(self, with_torch, memory):
        with self._lock:
            if idle := self._idle.setdefault((with_torch, memory), []):
                return idle.pop()
            fork_server.expect(torch=with_torch)
            return new_process()

    def give_back(self, with_torch, memory, process):
        with self._lock:
            self._idle[with_torch, memory].append(process)

    def close(self):
        for processes in self._idle.values():
            for process in processes:
                process.end()
