from accl.horovod._unsupported import LAUNCHERS, MissingModuleError

raise MissingModuleError(
    "ACCL has no horovod.spark. On Spark, use pyspark.ml.torch.distributor.TorchDistributor, and "
    f"import accl.horovod.torch in the function that it runs. Otherwise: {LAUNCHERS}"
)
