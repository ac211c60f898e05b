"""A process group for torchft, whose own groups name Gloo's or NCCL's class."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from accl import UnsupportedError
from accl.torch import backend
from accl.torch.names import Names

try:
    from torchft.process_group import ProcessGroupWrapper
except ModuleNotFoundError as error:
    raise UnsupportedError(f"accl.torch.ft needs torchft: {error}") from error

__all__ = ["ProcessGroupACCL"]


class ProcessGroupACCL(ProcessGroupWrapper):  # type: ignore[misc]
    """Takes the place of torchft's ProcessGroupGloo or ProcessGroupNCCL."""

    _pg: Any

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__(timeout)
        self._error: Exception | None = None
        backend.load_adapter()  # Now, since compiling it would outlast the first quorum.

    def getBackendName(self) -> str:
        return "torchft-accl"

    def abort(self, errored: bool = True) -> None:
        if errored:
            self.report_error(dist.DistBackendError("ACCL: the process group was aborted"))
        super().abort(errored=errored)

    def errored(self) -> Exception | None:
        """Torchft asks before it commits a step, when a CUDA call may still be running."""
        if (group := self._pg) is not None:
            try:
                group._wait_for_pending_works()
            except dist.DistBackendError as error:
                return error
        return self._error

    def report_error(self, error: Exception) -> None:
        self._error = self._error or error

    def allreduce(self, tensors: list[torch.Tensor], opts: object) -> Any:
        """As with NCCL, only `errored` tells of a failure: torchft's DDP survives no other way."""
        try:
            return _QuietWork(self, super().allreduce(tensors, opts), tensors)
        except RuntimeError as error:
            self.report_error(error)
            return _QuietWork(self, None, tensors)

    def _create_pg(self, store: Store, rank: int, world_size: int) -> dist.ProcessGroup:
        names = Names(
            f"torchft_quorum_{self._quorum_id}", list(range(world_size)), are_global=False
        )
        joined = backend.join_group(
            store, rank, names, self._timeout, like_gloo=False, outlives_failure=True
        )
        group: dist.ProcessGroup = dist.ProcessGroup(store, rank, world_size)
        kind = dist.ProcessGroup.BackendType.CUSTOM
        for device in ("cpu", "cuda"):
            group._register_backend(torch.device(device), kind, joined)
        group._set_default_backend(kind)
        self._error = None
        return group


class _QuietWork(dist.Work):
    """Gives its error to the group. There is no `work` if the call could not start."""

    def __init__(self, group: ProcessGroupACCL, work: Any, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._group, self._work, self._tensors = group, work, tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._work is not None:
            self._quietly(lambda: self._work.wait(timeout or timedelta(0)))
        return True

    def block_current_stream(self, timeout: timedelta | None = None) -> None:
        self.wait(timeout)

    def get_future(self) -> Any:
        if self._work is not None:
            return self._work.get_future().then(lambda done: self._quietly(done.value))
        future: Any = torch.futures.Future()
        future.set_result(self._tensors)
        return future

    def _quietly(self, action: Callable[[], object]) -> list[torch.Tensor]:
        try:
            action()
        except RuntimeError as error:
            self._group.report_error(error)
        return self._tensors
