"""The backend behind `torch.distributed.init_process_group(backend="accl")`, and calls for models.

`import torch` registers the backend. Where that has been turned off, with
TORCH_DEVICE_BACKEND_AUTOLOAD=0, importing this package does.
"""

from accl.torch.autotuner import AutotuneStatus
from accl.torch.compression_state import compression_state_dict, load_compression_state_dict
from accl.torch.counted import all_to_all_counted
from accl.torch.ddp import autotune, autotune_status, compress
from accl.torch.growth import count_newcomers, grow, join
from accl.torch.recovery import parent_ranks, ranks_at_fault, shrink
from accl_torch_autoload import register

__all__ = [
    "AutotuneStatus",
    "all_to_all_counted",
    "autotune",
    "autotune_status",
    "compress",
    "compression_state_dict",
    "count_newcomers",
    "grow",
    "join",
    "load_compression_state_dict",
    "parent_ranks",
    "ranks_at_fault",
    "shrink",
]

register()
