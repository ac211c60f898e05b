from accl.horovod._unsupported import LAUNCHERS, MissingModuleError

raise MissingModuleError(
    "ACCL has no horovod.ray. On Ray, use Ray Train's TorchTrainer, and call accl.enable(). "
    f"Otherwise: {LAUNCHERS}"
)
