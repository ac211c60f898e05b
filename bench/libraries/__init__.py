"""The libraries that a Python rank can time, behind one interface."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from accl.bench.collectives import Layout, Trial

Bytes = NDArray[np.uint8]
Call = Callable[[], object]


@dataclass(frozen=True)
class Arguments:
    """One rank's buffers. One that the rank has no use for is empty."""

    trial: Trial
    layout: Layout
    input: Bytes
    output: Bytes


def then_copy(call: Call, target: Bytes, source: Bytes) -> Call:
    """For a call that cannot itself leave its result where the trial wants it."""

    def both() -> None:
        call()
        np.copyto(target, source)

    return both


class Library(Protocol):
    version: str

    def supports(self, trial: Trial) -> bool:
        """All ranks give the same answer."""

    def bind(self, arguments: Arguments) -> Call:
        """Prepares all that a careful user would, and returns what makes the call once."""

    def barrier(self) -> None: ...

    def exchange(self, value: float) -> Sequence[float]:
        """Every rank's value."""

    def close(self) -> None: ...
