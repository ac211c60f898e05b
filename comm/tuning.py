"""Rules that overrule the cost model while a group runs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from accl import _core

COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "all_to_all",
)
LEAST_SLICE_BYTES = 4096
MOST_SLICE_BYTES = 16 << 20  # No slot gains from more.
CONNECTIONS = (1, 2, 4, 8, 16, 32)
SOCKET_BUFFER_BYTES = (256 << 10, 1 << 20, 4 << 20)


@dataclass(frozen=True)
class Rule:
    """How to run some calls. A call follows the first rule that covers it and that it may.

    Sizes are a rank's block where there is one for each rank, and otherwise the message. The range
    is widened to whole doublings. None leaves a knob at its default.
    """

    collective: str = "all_reduce"
    cuda: bool = False
    min_bytes: int = 0
    max_bytes: int | None = None
    algorithm: str | None = None
    slice_bytes: int | None = None
    channels: int | None = None  # Slices in flight, or thread blocks if one kernel runs the call.
    connections: int | None = None
    socket_buffer_bytes: int | None = None


@dataclass(frozen=True)
class Candidate:
    """An algorithm that may serve a call, and how it would run under no rule."""

    algorithm: str
    seconds: float  # Modelled.
    slice_bytes: int
    channels: int
    most_channels: int
    in_kernel: bool  # One kernel runs the call, so its channels are thread blocks.
    uses_tcp: bool


class Tunable:
    """The methods that `accl.Communicator` and the torch backend share."""

    def candidates(
        self,
        collective: str,
        nbytes: int,
        cuda: bool = False,
        dtype: str = "float32",
        op: str = "sum",
    ) -> list[Candidate]:
        """What may serve a call: the default first, then the rest by modelled time.

        It is local, and the same on all ranks. With `cuda`, the group must have been attached to
        its GPUs, as it is by its first CUDA collective.
        """
        found = _core.candidates(self._core_handle(), collective, nbytes, cuda, dtype, op)
        return [Candidate(**fields) for fields in found]

    def rules(self) -> list[Rule]:
        """Those in force: at first the profile's, and its CUDA ones once the group is attached."""
        return [Rule(**fields) for fields in _core.rules(self._core_handle())]

    def set_rules(self, rules: Iterable[Rule]) -> None:
        """A collective, which replaces `rules()`. Calls made or captured before it do not change.

        If ranks pass different rules, all get a MismatchError and go on with the old ones.
        """
        _core.set_rules(self._core_handle(), rules)

    def cluster_shape(self, device: int | None = None) -> dict[str, str]:
        """What a profile knows this group by. With a CUDA `device` it is a collective."""
        return _core.cluster_shape(self._core_handle(), device)

    def _core_handle(self) -> Any:
        return self


def lend_methods(backend: type) -> None:
    """Gives Tunable's methods to a class that cannot inherit them, and has `_core_handle`."""
    for name, method in vars(Tunable).items():
        if not name.startswith("_"):
            setattr(backend, name, method)


def neighbours(rule: Rule, candidates: Sequence[Candidate], algorithms: int = 3) -> list[Rule]:
    """The rules that differ from `rule` by one step of one knob.

    `candidates` are those for the calls that it covers, and the first few are its rivals.
    """
    own = next((one for one in candidates if one.algorithm == rule.algorithm), candidates[0])
    # Those that the model cannot tell apart are mostly one plan, as all are between two hosts.
    times = [one.seconds for one in candidates]
    rivals = sorted(candidates, key=lambda one: candidates[times.index(one.seconds)] is not one)
    steps = [
        replace(rule, algorithm=one.algorithm, slice_bytes=None, channels=None)
        for one in rivals[: algorithms + 1]
        if one is not own
    ]
    size = 1 << round(math.log2(rule.slice_bytes or own.slice_bytes))
    channels = rule.channels or own.channels
    steps += [
        replace(rule, slice_bytes=step)
        for step in (size // 2, size * 2)
        if LEAST_SLICE_BYTES <= step <= MOST_SLICE_BYTES
    ]
    steps += [
        replace(rule, channels=step)
        for step in (channels // 2, min(channels * 2, own.most_channels))
        if step not in (0, channels)
    ]
    if own.uses_tcp:
        count, held = rule.connections, rule.socket_buffer_bytes
        counts = (2, 8) if count is None else (count // 2, count * 2)
        steps += [replace(rule, connections=step) for step in counts if step in CONNECTIONS]
        sizes = SOCKET_BUFFER_BYTES[-1:] if held is None else (held // 4, held * 4)
        steps += [
            replace(rule, socket_buffer_bytes=step) for step in sizes if step in SOCKET_BUFFER_BYTES
        ]
    return steps
