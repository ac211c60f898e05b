"""Keeps the collectives of torch's PowerSGD hooks in one order on every rank.

Those hooks start collectives from their futures' callbacks. On the CPU a callback runs on another
thread, where it would race with the next bucket's hook.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from accl_torch_autoload import NAME

MODULE = "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook"


@functools.cache
def install() -> None:
    ddp: Any = DistributedDataParallel
    register = ddp.register_comm_hook

    @functools.wraps(register)
    def register_comm_hook(self: Any, state: Any, hook: Any) -> None:
        if self.device_type == "cpu" and type(state).__module__ == MODULE:
            group = state.process_group or self.process_group
            if group._get_backend(self.device).name() == NAME:
                hook = _one_bucket_at_a_time(hook)
        register(self, state, hook)

    ddp.register_comm_hook = register_comm_hook


def _one_bucket_at_a_time(hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def run_to_the_end(state: Any, bucket: Any) -> Any:
        future = hook(state, bucket)
        future.wait()
        return future

    return run_to_the_end
