"""The backend behind `torch.distributed.init_process_group(backend="accl")`.

`import torch` registers it. Import this package only where that has been turned off, with
TORCH_DEVICE_BACKEND_AUTOLOAD=0.
"""

from accl.torch.recovery import parent_ranks, ranks_at_fault, shrink
from accl_torch_autoload import register

__all__ = ["parent_ranks", "ranks_at_fault", "shrink"]

register()
