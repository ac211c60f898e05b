"""Reduces a DDP model's buckets as int8, each with its own carried error."""

from typing import Any

import torch.distributed as dist

from accl.torch import narrowing
from accl.torch.bucket import Bucket


class Int8:
    def __init__(self, model: Any) -> None:
        self._group = model.process_group
        self._errors = narrowing.Errors()

    def takes(self, bucket: Bucket) -> bool:
        buffer = bucket.buffer()
        return not buffer.is_sparse and narrowing.takes("int8", buffer.dtype)

    def average(self, bucket: Bucket, divisor: int) -> Any:
        """Returns a future, so the backward pass goes on meanwhile."""
        index, buffer = bucket.index(), bucket.buffer()
        if bucket.is_last():  # DDP or the autotuner may have made fewer buckets.
            self._errors.keep_only({str(earlier) for earlier in range(index + 1)})
        wide = buffer.float().mul_(1 / divisor)
        with narrowing.sending("int8", self._errors.of(str(index), bucket.places, wide.numel())):
            work = dist.all_reduce(wide, group=self._group, async_op=True)
        return work.get_future().then(lambda done: buffer.copy_(done.value()[0]))

    def state_dict(self) -> dict[str, Any]:
        return {"errors": self._errors.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._errors.load_state_dict(state["errors"])
