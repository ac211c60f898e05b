"""What to use in place of the parts of Horovod that ACCL does not have."""

from typing import NoReturn

from accl.errors import UnsupportedError

LAUNCHERS = (
    "Start the script with mpirun, srun or torchrun, as in `mpirun -np 4 accl run python train.py` "
    "or `accl run torchrun --nproc-per-node 4 train.py`"
)
HOROVODRUN = f"ACCL has no horovodrun. {LAUNCHERS}"


class MissingModuleError(UnsupportedError, ImportError):
    """An ImportError too, so that a library which merely looks for the module goes on."""


def no_global_variables(*args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedError(
        "only a TensorFlow 1 graph has global variables. Use "
        "hvd.broadcast_variables(model.variables, root_rank), or in Keras "
        "hvd.callbacks.BroadcastGlobalVariablesCallback"
    )
