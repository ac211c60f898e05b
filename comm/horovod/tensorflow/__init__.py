"""Horovod's API for TensorFlow, eager and within `tf.function`."""

from accl.horovod.common.basics import *
from accl.horovod.tensorflow.compression import Compression
from accl.horovod.tensorflow.functions import *
from accl.horovod.tensorflow.mpi_ops import *
from accl.horovod.tensorflow.optimizer import DistributedOptimizer
from accl.horovod.tensorflow.sync_batch_norm import SyncBatchNormalization
from accl.horovod.tensorflow.tape import DistributedGradientTape, PartialDistributedGradientTape
