"""One rank's part in a random call: its arguments, and what its arrays must hold afterwards."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

import accl
import reference
from places import Place
from soak import values


@dataclass(slots=True)
class Call:
    """Ranks are numbered within the group, except in `members`."""

    number: int
    kind: str
    comm: accl.Communicator
    members: tuple[int, ...]
    dtype: str
    op: str
    count: int  # Elements in a block.
    start: int  # Where the ranks' values begin.
    root: int
    variant: bool  # In place, uneven or from any source: whichever the kind has.
    place: Place
    expected: list[tuple[Any, np.ndarray]] = field(default_factory=list)

    def __str__(self) -> str:
        return (
            f"operation {self.number}, {self.kind} on ranks {self.members}: {self.count} "
            f"{self.dtype}, op {self.op}, root {self.root}, variant {self.variant}"
        )

    def make(self, **options: Any) -> Any:
        return KINDS[self.kind](self, self.comm.rank, len(self.members), options)

    def check(self) -> None:
        for array, wanted in self.expected:
            got = self.place.get(array)
            if got.tobytes() != wanted.tobytes():
                reference.assert_same(got, wanted, f"wrong result in {self}")

    def given(self, rank: int, block: int = 0, blocks: int = 1) -> np.ndarray:
        start = self.start + block * self.count
        return values.given(self.members[rank], self.dtype, start, blocks * self.count)

    def reduced(self, block: int = 0) -> np.ndarray:
        start = self.start + block * self.count
        return values.reduced(self.members, self.dtype, self.op, start, self.count)

    def array(self, before: np.ndarray, after: np.ndarray | None = None) -> Any:
        """An argument that must end as `after`, or unchanged."""
        array = self.place.put(before)
        self.expected.append((array, before if after is None else after))
        return array

    def output(self, after: np.ndarray) -> Any:
        return self.array(np.zeros(len(after), after.dtype), after)

    def reduction(self, rank: int) -> dict[str, Any]:
        if self.op == "premul_sum":
            return {"op": self.op, "factor": values.factor(self.members[rank])}
        return {"op": self.op}


def all_reduce(call, rank, size, options):
    array = call.array(call.given(rank), call.reduced() if call.variant else None)
    out = None if call.variant else call.output(call.reduced())
    return call.comm.all_reduce(array, out=out, **call.reduction(rank), **options)


def reduce(call, rank, size, options):
    is_root = rank == call.root
    array = call.array(call.given(rank), call.reduced() if is_root and call.variant else None)
    out = call.output(call.reduced()) if is_root and not call.variant else None
    return call.comm.reduce(array, call.root, out=out, **call.reduction(rank), **options)


def reduce_scatter(call, rank, size, options):
    array, out = call.array(call.given(rank, 0, size)), call.output(call.reduced(rank))
    return call.comm.reduce_scatter(array, out, **call.reduction(rank), **options)


def broadcast(call, rank, size, options):
    array = call.array(call.given(rank), call.given(call.root))
    return call.comm.broadcast(array, call.root, **options)


def all_gather(call, rank, size, options):
    blocks = [call.given(each) for each in range(size)]
    out = list(map(call.output, blocks)) if call.variant else call.output(np.concatenate(blocks))
    return call.comm.all_gather(call.array(blocks[rank]), out, **options)


def gather(call, rank, size, options):
    out = None
    if rank == call.root:
        out = call.output(np.concatenate([call.given(each) for each in range(size)]))
    return call.comm.gather(call.array(call.given(rank)), out, call.root, **options)


def scatter(call, rank, size, options):
    array = call.array(call.given(rank, 0, size)) if rank == call.root else None
    return call.comm.scatter(array, call.output(call.given(call.root, rank)), call.root, **options)


def all_to_all(call, rank, size, options):
    wanted = np.concatenate([call.given(each, rank) for each in range(size)])
    array = call.array(call.given(rank, 0, size), wanted if call.variant else None)
    return call.comm.all_to_all(array, None if call.variant else call.output(wanted), **options)


def uneven_all_to_all(call, rank, size, options):
    def block(sender, receiver):
        thirds = (call.start + sender + 3 * receiver) % 4
        return call.given(sender, receiver)[: call.count * thirds // 3]

    sent = [call.array(block(rank, each)) for each in range(size)]
    received = [call.output(block(each, rank)) for each in range(size)]
    return call.comm.all_to_all(sent, received, **options)


def barrier(call, rank, size, options):
    return call.comm.barrier(**options)


def send_and_receive(call, rank, size, options):
    receiver = (call.root + 1 + call.start % (size - 1)) % size
    if rank == call.root:
        return call.comm.send(call.array(call.given(rank)), receiver, call.number, **options)
    if rank != receiver:
        return None
    sender = None if call.variant and not call.place.on_gpu else call.root
    return call.comm.recv(call.output(call.given(call.root)), sender, call.number, **options)


def shift(call, rank, size, options):
    """A batch in which each rank sends to the one that is `root` ahead, which may be itself."""
    sender = (rank - call.root) % size
    transfers = [
        accl.Send(call.array(call.given(rank)), (rank + call.root) % size, call.number),
        accl.Recv(call.output(call.given(sender)), sender, call.number),
    ]
    return call.comm.batch(transfers[::-1] if call.variant else transfers, **options)


KINDS = {
    kind.__name__: kind
    for kind in (
        *(all_reduce, reduce, reduce_scatter, broadcast, all_gather, gather, scatter),
        *(all_to_all, uneven_all_to_all, barrier, send_and_receive, shift),
    )
}
