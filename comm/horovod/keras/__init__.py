"""Horovod's API for Keras 3, on TensorFlow, torch or JAX."""

from accl.horovod._calls import barrier
from accl.horovod._objects import allgather_object, broadcast_object
from accl.horovod._unsupported import no_global_variables as broadcast_global_variables
from accl.horovod.common.basics import *
from accl.horovod.keras import callbacks
from accl.horovod.keras.compression import Compression
from accl.horovod.keras.functions import (
    allgather,
    allreduce,
    broadcast,
    broadcast_variables,
    reducescatter,
)
from accl.horovod.keras.optimizer import (
    DistributedOptimizer,
    PartialDistributedOptimizer,
    load_model,
)
