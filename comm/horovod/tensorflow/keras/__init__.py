"""`tf.keras` is Keras 3, so this is accl.horovod.keras."""

from accl.horovod.keras import *
