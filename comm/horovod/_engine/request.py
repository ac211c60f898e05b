"""What a rank asks for, and the part of that on which all ranks must agree."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from accl.errors import Error


class ReduceOp(enum.IntEnum):
    """The numbers are Horovod's."""

    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


Kind = Literal[
    "allreduce",
    "allgather",
    "broadcast",
    "alltoall",
    "reducescatter",
    "barrier",
    "join",
    "add_process_set",
    "remove_process_set",
]
# Ranks may differ in the first axis of these. Its lengths are exchanged when the call runs, so that
# they do not spoil the cache.
UNEVEN = ("allgather", "alltoall")


class Call(NamedTuple):
    """A call's arguments, but for its tensors."""

    kind: Kind
    op: ReduceOp = ReduceOp.Sum
    prescale: float = 1.0
    postscale: float = 1.0
    ranks: tuple[int, ...] = ()  # In the job: a broadcast's root, or a process set's members.


class Signature(NamedTuple):
    call: Call
    memory: str = "numpy"
    tensors: tuple[tuple[str, tuple[int, ...]], ...] = ()  # Types and shapes. -1 is any length.
    rejection: str = ""  # Why this rank refused its own arguments.

    def __str__(self) -> str:
        if self.rejection:
            return f"rejected the call ({self.rejection})"
        call = self.call
        words = [f"{dtype}{list(shape)}".replace("-1", "*") for dtype, shape in self.tensors]
        if call.kind in ("allreduce", "reducescatter"):
            words.append(f"op={call.op.name}")
        if (call.prescale, call.postscale) != (1, 1):
            words.append(f"prescale_factor={call.prescale}, postscale_factor={call.postscale}")
        if call.kind == "broadcast":
            words.append(f"root_rank={call.ranks[0]}")
        elif call.ranks:
            words.append(f"ranks {list(call.ranks)}")
        if self.memory == "cuda":
            words.append("on a GPU")
        return f"passed {', '.join(words)}"


class Key(NamedTuple):
    """What requests are matched by.

    Those with the same name, or with none, wait in a queue. All ranks take a request out of it in
    the same round, so its position there means the same on each, and recurs from step to step.
    """

    kind: Kind
    name: str
    position: int

    def __str__(self) -> str:
        return describe(self.kind, self.name)


def describe(kind: Kind, name: str) -> str:
    if name:
        return f"{kind} of {name!r}"
    return kind if kind in ("barrier", "join") or "_" in kind else f"{kind} without a name"


@dataclass(eq=False, slots=True)
class Request:
    signature: Signature
    name: str = ""
    inputs: Sequence[Any] = ()
    in_place: bool = False
    is_neutral: bool = False  # A joined rank's values, which no factor may change.
    nbytes: int = 0
    splits: Sequence[int] = ()  # The rows that an alltoall sends to each rank.
    event: Any = None  # On a GPU: first the inputs' event, then the outputs'.
    on_done: Callable[[], object] | None = None  # It must neither block nor raise.

    submitted_at: float = 0.0
    is_queued: bool = False
    is_done: bool = False
    serial: int = -1  # How many requests the ranks had matched before it.
    error: Error | None = None
    outputs: list[Any] = field(default_factory=list)
    # Of an uneven call: for each output, the row at which each rank's part begins, and the end.
    bounds: Any = None

    def __str__(self) -> str:
        return describe(self.signature.call.kind, self.name)
