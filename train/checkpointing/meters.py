"""Count the bytes that tensors hold on a device."""

import functools
import re
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from accl.train import _models

MARGIN = 0.1  # For the allocator's fragments, and for libraries that allocate around it.
MEMINFO = Path("/proc/meminfo")


class Meter(Protocol):
    def live(self) -> int: ...

    def take_peak(self) -> int:
        """The most since the last call."""


class AllocatorMeter:
    """For a GPU."""

    def __init__(self, device: torch.device):
        self._device = device

    def live(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def take_peak(self) -> int:
        peak = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak


class TensorMeter(TorchDispatchMode):
    """The CPU's allocator keeps no count, so this follows the tensors that operations touch."""

    supports_higher_order_operators = True

    def __init__(self, model: nn.Module):
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
        self._live = self._peak = 0
        self._note([_models.local(each) for each in (*model.parameters(), *model.buffers())])

    def live(self) -> int:
        for reference, _ in list(self._storages.values()):  # FSDP frees weights by resizing them.
            if (storage := reference()) is not None:
                self._count(storage)
        return self._live

    def take_peak(self) -> int:
        peak, self._peak = self._peak, self.live()
        return max(peak, self._peak)

    def __torch_dispatch__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(map(_models.is_sharded, _models.tensors_in(args))):
            return NotImplemented  # It comes back as operations on the shards.
        result = function(*args, **kwargs or {})
        self._note(_models.tensors_in((args, result)))
        return result

    def _note(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if tensor.layout == torch.strided and tensor.device.type == "cpu":
                self._count(tensor.untyped_storage())
        self._peak = max(self._peak, self._live)

    def _count(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        reference, before = self._storages.get(key) or (
            weakref.ref(storage, functools.partial(self._forget, key)),
            0,
        )
        self._storages[key] = reference, storage.nbytes()
        self._live += storage.nbytes() - before

    def _forget(self, key: int, _: object) -> None:
        self._live -= self._storages.pop(key)[1]


def available(device: torch.device, held: int) -> int:
    """What this process's tensors may take in all, of which they hold `held` now."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        room = min(free + torch.cuda.memory_reserved(device), allowed)
    else:
        # Not MemFree, which is near 0 once reading data has filled the page cache.
        room = held + 1024 * int(re.findall(r"MemAvailable: *(\d+) kB", MEMINFO.read_text())[0])
    return int(room * (1 - MARGIN))
