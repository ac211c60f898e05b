from accl.horovod.keras.callbacks import *
