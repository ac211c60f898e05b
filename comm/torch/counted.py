"""An all-to-all whose counts are tensors, for a mixture of experts."""

from typing import Any

import torch
import torch.distributed as dist

from accl import InvalidArgumentError
from accl.torch.recovery import our_backends


def all_to_all_counted(
    output: torch.Tensor,
    input: torch.Tensor,
    output_counts: torch.Tensor,
    input_counts: torch.Tensor,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> Any:
    """Sends rank r the next `input_counts[r]` rows of `input`, and fills in `output_counts`.

    The rows that arrive are packed at the start of `output`. With CUDA tensors it does not wait for
    the GPU, so a CUDA graph can hold it. Returns a Work if `async_op`.
    """
    backend = our_backends(group).get(torch.device(input.device.type))
    if backend is None:
        raise InvalidArgumentError(f"the group does not use ACCL for {input.device.type} tensors")
    work = backend.all_to_all_counted(output, input, output_counts, input_counts, async_op)
    return work if async_op else None
