"""Horovod's API for torch."""

from accl.horovod.common.basics import *
from accl.horovod.torch.compression import Compression
from accl.horovod.torch.functions import (
    allgather_object,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from accl.horovod.torch.mpi_ops import *
from accl.horovod.torch.optimizer import DistributedOptimizer
from accl.horovod.torch.sync_batch_norm import SyncBatchNorm
