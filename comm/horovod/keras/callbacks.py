"""Callbacks for `fit`."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from accl.errors import InvalidArgumentError
from accl.horovod import _calls
from accl.horovod._engine.request import Call, ReduceOp
from accl.horovod._reduction import identity
from accl.horovod.common.basics import ProcessSet, global_process_set, rank, size
from accl.horovod.keras.functions import broadcast_variables
from accl.horovod.keras.optimizer import innermost, state_of

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

Logs = dict[str, Any] | None


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Gives all ranks the root's weights and optimizer state after the first batch.

    Only then are both sure to be built. Each rank keeps its own `local_variables` and random seeds.
    """

    def __init__(
        self,
        root_rank: int,
        device: str = "",
        local_variables: Any = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__()
        self.root_rank, self.process_set = root_rank, process_set
        self.broadcast_done = False
        self._local: dict[int, Any] = {}
        is_one = hasattr(local_variables, "assign")
        for variable in [local_variables] if is_one else local_variables or ():
            self.register_local_var(variable)

    def register_local_var(self, variable: Any) -> None:
        if not hasattr(variable, "assign"):
            raise InvalidArgumentError(f"a {type(variable).__name__} is not a variable")
        self._local[identity(variable)] = variable

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self.broadcast_done:
            return
        model = self.model
        shared = [one for one in model.weights if identity(one) not in self._local]
        broadcast_variables([*shared, *state_of(model.optimizer)], self.root_rank, self.process_set)
        self.broadcast_done = True


class MetricAverageCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Averages each epoch's metrics over the ranks. List it before the callbacks that read them."""

    def __init__(self, device: str = "", process_set: ProcessSet = global_process_set) -> None:
        super().__init__()
        self.process_set = process_set

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if not logs:
            return
        call, pending = Call("allreduce", ReduceOp.Average), {}
        for name, value in logs.items():
            array = np.asarray(
                keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else value
            )
            if array.dtype.kind not in "OSU":
                arrays = [array.astype(np.float64)]
                pending[name] = _calls.start(call, arrays, f"metric {name}", self.process_set)
        for name, one in pending.items():
            (mean,) = one.wait()
            logs[name] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """From `start_epoch` until `end_epoch`, sets the rate to `initial_lr * multiplier(epoch)`.

    A number for `multiplier` is a factor for each epoch since `start_epoch`. Without `staircase`,
    the rate is set for every batch, and the epoch has a fraction.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise InvalidArgumentError("initial_lr must be a number")
        self.initial_lr, self.multiplier = initial_lr, multiplier
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._steps = self.steps_per_epoch or self.params.get("steps")
        if not (self.staircase or self._steps):
            raise InvalidArgumentError(
                f"the data's length is unknown: pass steps_per_epoch to {type(self).__name__}"
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(epoch + batch / self._steps)
        elif batch == 0:
            self._set_rate(epoch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = logs["learning_rate"] = self._rate()

    def _rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self.model.optimizer.learning_rate))

    def _set_rate(self, epoch: float) -> None:
        multiplier = self.multiplier
        factor = (
            multiplier(epoch) if callable(multiplier) else multiplier ** (epoch - self.start_epoch)
        )
        old, new = self._rate(), float(self.initial_lr * factor)
        optimizer = innermost(self.model.optimizer)
        optimizer.learning_rate = new
        if self.momentum_correction and getattr(optimizer, "momentum", None) and old:
            # The velocities of SGD and RMSprop hold the old rate as a factor. Scaling them is the
            # same as scaling the momentum for one step, which a compiled step would not see.
            velocities = getattr(optimizer, "momentums", None) or getattr(
                optimizer, "_momentums", ()
            )
            for velocity in velocities:
                if velocity is not None:
                    velocity.assign(velocity * (new / old))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate evenly from `initial_lr / size()` to `initial_lr`, batch by batch."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # Counting the batch that begins, so that the last one has the full rate.
            done = min(1.0, (epoch + 1 / self._steps) / warmup_epochs)
            return float(done + (1 - done) / size())

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")
