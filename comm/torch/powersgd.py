"""Runs torch's PowerSGD hooks, in surroundings that make them safe for any DDP model.

The hooks' code is torch's. It is given other globals, and a stand-in for each bucket, which mend:
collectives started from callbacks, in an order that differs between ranks; a CUDA synchronize that
fails for CPU models; a reseeding of the GPU's generator; and state that one zero or infinite
gradient would spoil for good.
"""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as theirs

# In float16, the sums of the low-rank factors overflow where the gradients' would not.
DTYPES = (torch.float32, torch.bfloat16, torch.float64)
EPSILON = 1e-20


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: Any, **names: Any) -> None:
        self.__dict__.update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@dataclass
class _Finished:
    """Stands for a finished call and for its future, so that callbacks run at once, in order."""

    result: Any

    def get_future(self) -> "_Finished":
        return self

    def value(self) -> Any:
        return self.result

    wait = value

    def then(self, callback: Callable[["_Finished"], Any]) -> "_Finished":
        return _Finished(callback(self))


def _all_reduce(tensor: torch.Tensor, group: dist.ProcessGroup, async_op: bool) -> _Finished:
    if tensor.numel() > 0:
        dist.all_reduce(tensor, group=group)
    return _Finished([tensor])


@functools.cache
def _spare_columns(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=dtype, device="cpu").to(device)


def _orthogonalize(matrices: torch.Tensor, epsilon: float = 0) -> None:
    """First replaces zero and non-finite columns, which a warm start would hand on for ever."""
    if matrices.dim() == 2:  # As the batched hook passes it, though torch's function refuses it.
        matrices = matrices.unsqueeze(0)
    norms = torch.linalg.vector_norm(matrices, dim=1, keepdim=True)
    spare = _spare_columns(matrices.shape, matrices.dtype, matrices.device)
    torch.where((norms > 0) & norms.isfinite(), matrices, spare, out=matrices)
    theirs._orthogonalize(matrices, max(epsilon, EPSILON))  # type: ignore[no-untyped-call]


def _rehoused(hook: Any) -> Callable[..., Any]:
    surroundings = {
        **hook.__globals__,
        "dist": _Overlay(dist, all_reduce=_all_reduce),
        # Everything runs on the current stream, so there is nothing to synchronize.
        "torch": _Overlay(
            torch,
            cuda=_Overlay(torch.cuda, synchronize=lambda device: None),
            manual_seed=lambda seed: torch.default_generator.manual_seed(int(seed)),
        ),
        "_orthogonalize": _orthogonalize,
    }
    return types.FunctionType(hook.__code__, surroundings)


class _Bucket(_Overlay):
    def gradients(self) -> list[torch.Tensor]:
        """Torch's hook cannot make a matrix of a scalar, or of an empty tensor."""
        return [part.view(part.shape or 1) for part in self._module.gradients() if part.numel() > 0]


class PowerSgd:
    """One model's compressor. Torch's state is kept by bucket, from the step when it starts."""

    def __init__(self, group: dist.ProcessGroup, batched: bool, rank: int, start: int) -> None:
        self._hook = _rehoused(theirs.batched_powerSGD_hook if batched else theirs.powerSGD_hook)
        self._state: Any = theirs.PowerSGDState(group, rank, start)
        # Torch would count steps only in the buckets that it sees.
        self._state.iter = start
        self._start = start
        self._step = 0
        self._last_index = -1
        self._shapes: dict[int, list[torch.Size]] = {}
        # Below this, the batched hook's factors would be no smaller than the bucket.
        self._fewest = 4 * rank * rank + 1 if batched else 1

    def takes(self, bucket: GradBucket) -> bool:
        """Whether to compress this bucket. It must be asked of every bucket, to count steps."""
        self._step += bucket.index() <= self._last_index
        self._last_index = bucket.index()
        buffer = bucket.buffer()
        return (
            self._step >= self._start
            and not buffer.is_sparse
            and buffer.dtype in DTYPES
            and buffer.numel() >= self._fewest
            and not bucket.parameters()[0].is_complex()
        )

    def average(self, bucket: GradBucket) -> torch.Tensor:
        """Blocks for CPU buckets; CUDA buckets are done in the current stream's order."""
        index, state = bucket.index(), self._state
        shapes = [gradient.shape for gradient in bucket.gradients()]
        if self._shapes.get(index) != shapes:  # DDP has rebuilt its buckets.
            self._shapes[index] = shapes
            for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                memory.pop(index, None)
        with torch.no_grad(), torch.autocast(bucket.buffer().device.type, enabled=False):
            result: torch.Tensor = self._hook(state, _Bucket(bucket)).wait()
            # GradScaler skips a step that overflowed, and the next one must start clean.
            state.error_dict[index].masked_fill_(~result.sum().isfinite(), 0)
        return result
