"""What each rank gives to a call, and what it must get, worked out without any communication."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import accl
from accl.doctor.memory import Values

# A prime, so that a slice that lands in the wrong place differs from the one that belongs there.
_PERIOD = 8191
UNWRITTEN = -1  # No result holds it.


@dataclass(frozen=True)
class Data:
    """Whole numbers below 251, whose sums are exact in float32 in any order."""

    seed: int
    count: int  # Of a block.
    dtype: str = "float32"
    op: str = "sum"

    def block(self, rank: int, index: int = 0) -> Values:
        return np.resize(self._period(rank, index), self.count)

    def reduced(self, size: int, index: int = 0) -> Values:
        periods = [self._period(rank, index) for rank in range(size)]
        combine = {"sum": np.add, "max": np.maximum}[self.op]
        return np.resize(combine.reduce(periods), self.count)

    def _period(self, rank: int, index: int) -> Values:
        random = np.random.default_rng([self.seed, rank, index])
        return random.integers(251, size=min(_PERIOD, self.count)).astype(self.dtype)


@dataclass(frozen=True)
class Call:
    """One rank's part. `start` takes the communicator, the input, the output and the stream."""

    given: Values
    before: Values  # The output, before the call.
    expected: Values
    start: Callable[[accl.Communicator, Any, Any, int | None], object]


# Those with a block for each rank. Their size is that of all blocks, as in the benchmark.
BLOCKED = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
CALLS = ("all_reduce", *BLOCKED, "broadcast", "reduce", "sendrecv")


def call_of(name: str, data: Data, rank: int, size: int) -> Call:
    ranks, root, op = range(size), size - 1, data.op
    is_root, previous = rank == root, (rank - 1) % size
    own = data.block(rank)

    def call(
        given: Values,
        expected: Values | None,
        start: Callable[[accl.Communicator, Any, Any, int | None], object],
    ) -> Call:
        before = np.full_like(own if expected is None else expected, UNWRITTEN)
        return Call(given, before, before if expected is None else expected, start)

    def for_each_rank() -> Values:
        return np.concatenate([data.block(rank, target) for target in ranks])

    def from_each_rank(index: int = 0) -> Values:
        return np.concatenate([data.block(source, index) for source in ranks])

    match name:
        case "all_reduce":
            return call(
                own, data.reduced(size), lambda c, a, out, s: c.all_reduce(a, op, out, stream=s)
            )
        case "reduce":
            return call(
                own,
                data.reduced(size) if is_root else None,
                lambda c, a, out, s: c.reduce(a, root, op, out if is_root else None, stream=s),
            )
        case "reduce_scatter":
            return call(
                for_each_rank(),
                data.reduced(size, rank),
                lambda c, a, out, s: c.reduce_scatter(a, out, op, stream=s),
            )
        case "all_gather":
            return call(own, from_each_rank(), lambda c, a, out, s: c.all_gather(a, out, stream=s))
        case "gather":
            return call(
                own,
                from_each_rank() if is_root else None,
                lambda c, a, out, s: c.gather(a, out if is_root else None, root, stream=s),
            )
        case "scatter":
            return call(
                for_each_rank() if is_root else own,
                data.block(root, rank),
                lambda c, a, out, s: c.scatter(a if is_root else None, out, root, stream=s),
            )
        case "all_to_all":
            return call(
                for_each_rank(),
                from_each_rank(rank),
                lambda c, a, out, s: c.all_to_all(a, out, stream=s),
            )
        case "broadcast":
            return call(
                own,
                None if is_root else data.block(root),
                lambda c, a, out, s: c.broadcast(a if is_root else out, root, stream=s),
            )
        case "sendrecv":
            return call(
                own,
                data.block(previous),
                lambda c, a, out, s: c.batch(
                    [accl.Send(a, (rank + 1) % size), accl.Recv(out, previous)], stream=s
                ),
            )
    raise accl.InvalidArgumentError(f"{name!r:.40} is not a call")
