"""The ranks of a benchmark on torch meet through a store, which no backend's fault can bend."""

import itertools
import json
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from accl.launcher import Launch


class TorchJob:
    def __init__(self, store: Store, launch: Launch):
        self._store, self._launch = store, launch
        self._exchanges = itertools.count()

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value."""
        number = next(self._exchanges)
        keys = [f"exchange/{number}/{rank}" for rank in range(self._launch.size)]
        self._store.set(keys[self._launch.rank], json.dumps(value))
        return [json.loads(self._store.get(key)) for key in keys]

    def count_sharing(self, device: torch.device) -> int:
        """A collective. The most ranks on any one GPU, or 0 on the CPU."""
        gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        gpus = self.exchange(gpu and str(gpu.uuid))
        return max(map(gpus.count, gpus)) if gpu else 0

    def init_process_group(self, backend: str, sharing: int, timeout: timedelta) -> None:
        if backend == "nccl" and sharing > 1:
            # NCCL refuses two ranks of a host on one GPU.
            os.environ["NCCL_HOSTID"] = f"rank{self._launch.rank}"
            os.environ.setdefault("NCCL_RAS_ENABLE", "0")
        dist.init_process_group(
            backend,
            store=PrefixStore("group", self._store),
            rank=self._launch.rank,
            world_size=self._launch.size,
            timeout=timeout,
        )
