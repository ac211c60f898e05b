"""Has the core round a torch collective's float32 sums for the network, and keeps their error."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from accl import ErrorFeedback
from accl.torch import build

CASTS = ("fp16", "bf16")
FORMS = (*CASTS, "int8")
_SAVED_RUN = 1024  # Elements.


def takes(form: str, dtype: torch.dtype) -> bool:
    """int8 shrinks 16-bit gradients too, which are widened for the call."""
    return dtype == torch.float32 or (form == "int8" and dtype in (torch.bfloat16, torch.float16))


def crosses_hosts(backend: Any) -> bool:
    return bool(backend.size() > 1 and backend.cluster_shape()["transport"] != "shm")


@contextlib.contextmanager
def sending(form: str, feedback: ErrorFeedback | None = None) -> Iterator[None]:
    """For this thread's all_reduces and reduce_scatters, so it must hold no code of the user's."""
    adapter = build.load()
    handle = None if feedback is None else feedback._core_handle()
    try:
        adapter.ask_for_compression(getattr(adapter.Compression, form), handle)
        yield
    finally:
        adapter.ask_for_compression(adapter.Compression.none, None)


class Errors:
    """The carried error of each of a model's reductions, by name."""

    def __init__(self) -> None:
        self._by_name: dict[str, tuple[list[int], ErrorFeedback]] = {}

    def of(self, name: str, parameters: list[int], count: int) -> ErrorFeedback:
        """It starts afresh if the reduction now holds other `parameters`."""
        held, feedback = self._by_name.get(name, (None, None))
        if feedback is None or held != parameters or len(feedback.values) != count:
            feedback = ErrorFeedback(count)
            self._by_name[name] = parameters, feedback
        return feedback

    def keep_only(self, names: set[str]) -> None:
        self._by_name = {name: held for name, held in self._by_name.items() if name in names}

    def state_dict(self) -> dict[str, Any]:
        """It leaves out the zeros: a rank rounds only its share of what its host sends."""
        state = {}
        for name, (parameters, feedback) in self._by_name.items():
            values = feedback.values
            runs = np.logical_or.reduceat(values != 0, np.arange(0, len(values), _SAVED_RUN))
            state[name] = {
                "parameters": list(parameters),
                "count": len(values),
                "runs": torch.from_numpy(runs),
                "values": torch.from_numpy(values[_elements_of(runs, len(values))]),
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        by_name = {}
        for name, saved in state.items():
            feedback = ErrorFeedback(saved["count"])
            where = _elements_of(saved["runs"].cpu().numpy(), saved["count"])
            feedback.values[where] = saved["values"].cpu().numpy()
            by_name[name] = list(saved["parameters"]), feedback
        self._by_name = by_name


def _elements_of(runs: Any, count: int) -> Any:
    return np.repeat(runs, _SAVED_RUN)[:count]
