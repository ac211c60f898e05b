"""The scale of each loss."""

import math
from typing import Any

from accl.errors import InvalidArgumentError

FIRST_SCALE = 2.0**16
GROWTH_STEPS = 2000  # Without an overflow, after which a dynamic scale doubles.
VERSION = 1


class Scaler:
    def __init__(self, scale: float | str, losses: int, least: float | None, most: float):
        self.dynamic = scale == "dynamic"
        if not self.dynamic:
            _check_positive('loss_scale must be "dynamic" or', scale)
        if not isinstance(losses, int) or losses < 1:
            raise InvalidArgumentError(f"num_losses must be a whole number from 1, not {losses!r}")
        _check_positive("max_loss_scale must be", most)
        if least is not None:
            _check_positive("min_loss_scale must be", least)
            if least > most:
                raise InvalidArgumentError(
                    f"min_loss_scale, {least}, is above max_loss_scale, {most}"
                )
        # A scale of 0 could never grow again.
        self._least, self._most = least or min(2.0**-24, most), most
        self._scales = [self._bounded(FIRST_SCALE) if self.dynamic else float(scale)] * losses
        self._good_steps = [0] * losses

    def scale(self, loss: int) -> float:
        if not isinstance(loss, int) or not 0 <= loss < len(self._scales):
            raise InvalidArgumentError(
                f"loss_id is {loss!r}, and num_losses is {len(self._scales)}"
            )
        return self._scales[loss]

    def update(self, loss: int, overflowed: bool) -> None:
        if not self.dynamic:
            return
        self._good_steps[loss] += 1
        if overflowed or self._good_steps[loss] == GROWTH_STEPS:
            self._scales[loss] = self._bounded(self._scales[loss] * (0.5 if overflowed else 2))
            self._good_steps[loss] = 0

    def state(self) -> dict[str, Any]:
        return {"version": VERSION, "scales": [*self._scales], "good_steps": [*self._good_steps]}

    def load(self, state: Any) -> None:
        """State that does not suit this job is passed over: a scale soon finds its level again."""
        suits = isinstance(state, dict) and state.get("version") == VERSION
        if self.dynamic and suits and len(state["scales"]) == len(self._scales):
            self._scales = [self._bounded(scale) for scale in state["scales"]]
            self._good_steps = [*state["good_steps"]]

    def _bounded(self, scale: float) -> float:
        return float(min(max(scale, self._least), self._most))


def _check_positive(demand: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InvalidArgumentError(f"{demand} a number above 0, not {value!r}")
