"""The backend behind `torch.distributed.init_process_group(backend="accl")`, and calls for DDP.

`import torch` registers the backend. Where that has been turned off, with
TORCH_DEVICE_BACKEND_AUTOLOAD=0, importing this package does.
"""

from accl.torch.autotuner import AutotuneStatus
from accl.torch.ddp import autotune, autotune_status, compress
from accl.torch.growth import count_newcomers, grow, join
from accl.torch.recovery import parent_ranks, ranks_at_fault, shrink
from accl_torch_autoload import register

__all__ = [
    "AutotuneStatus",
    "autotune",
    "autotune_status",
    "compress",
    "count_newcomers",
    "grow",
    "join",
    "parent_ranks",
    "ranks_at_fault",
    "shrink",
]

register()
