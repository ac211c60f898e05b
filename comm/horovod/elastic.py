"""The names of elastic mode. Each raises when it is used."""

from accl.errors import UnsupportedError


class _Elastic:
    def __init__(self, *args: object, **kwargs: object) -> None:
        raise UnsupportedError(
            "ACCL has no elastic mode for Horovod. Save checkpoints, load the last one at "
            "start-up, and let the launcher restart the job, as in "
            "`accl run torchrun --nnodes 2:8 --max-restarts 3 ... train.py`"
        )


run = State = ObjectState = _Elastic
TorchState = ElasticSampler = _Elastic
TensorFlowState = TensorFlowKerasState = KerasState = _Elastic
CommitStateCallback = UpdateBatchStateCallback = UpdateEpochStateCallback = _Elastic
