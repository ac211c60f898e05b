"""GPU memory that is registered with a group, so that peers' kernels use it in place."""

import threading
from typing import Any

import torch

from accl import InvalidArgumentError


class Memory:
    """A backend's, which keeps it. So the methods are given the backend, and it holds none."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # Only one thread at a time may allocate from a pool.
        self._own_pools: dict[torch.device, Any] = {}
        # By pool, the id of each registered segment. Holding a pool keeps torch from freeing them.
        self._registered: dict[Any, dict[range, int]] = {}

    def allocate(self, backend: Any, count: int, like: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device(like.device), self._lock:
            if torch.cuda.is_current_stream_capturing():
                return like.new_empty(count)  # A graph must own the memory that it replays on.
            if like.device not in self._own_pools:
                self._own_pools[like.device] = torch.cuda.MemPool()
            pool = self._own_pools[like.device]
            with torch.cuda.use_mem_pool(pool):
                tensor = like.new_empty(count)
            if count and not any(tensor.data_ptr() in at for at in self._registered.get(pool, ())):
                self.register(backend, pool)
            return tensor

    def register(self, backend: Any, pool: Any) -> None:
        with self._lock:
            ids = self._registered.setdefault(pool, {})
            for segment in pool.snapshot():
                at = range(segment["address"], segment["address"] + segment["total_size"])
                # CUDA's IPC cannot share an expandable segment.
                if at not in ids and not segment["is_expandable"]:
                    ids[at] = backend._register_buffer(at.start, len(at), segment["device"])

    def register_again(self, backend: Any) -> None:
        """Once the backend has been reconfigured, and so has another group."""
        with self._lock:
            for pool, ids in self._registered.items():
                ids.clear()
                self.register(backend, pool)

    def deregister(self, backend: Any, pool: Any) -> None:
        with self._lock:
            if pool not in self._registered:
                raise InvalidArgumentError("this memory pool is not registered with the group")
            for registration in self._registered.pop(pool).values():
                backend._deregister_buffer(registration)
