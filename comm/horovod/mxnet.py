from accl.horovod._unsupported import MissingModuleError

raise MissingModuleError(
    "ACCL has no horovod.mxnet. Use horovod.torch, horovod.tensorflow or horovod.keras"
)
