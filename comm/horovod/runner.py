from accl.horovod._unsupported import LAUNCHERS, MissingModuleError

raise MissingModuleError(f"ACCL has no horovod.runner. {LAUNCHERS}")
