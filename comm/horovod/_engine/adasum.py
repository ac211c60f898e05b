"""Adaptive summation: orthogonal vectors add up, and parallel ones are averaged.

Neighbours in rank order are combined, then neighbouring pairs, and so on, each tensor by itself:

    a (1 - a.b / 2 a.a) + b (1 - a.b / 2 b.b)

Each rank gets one slice of every rank's tensors, and only the dot products are summed between
levels. So the bytes on the wire are those of an allreduce, and any number of ranks will do.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from accl._core import Work
from accl.communicator import Communicator
from accl.horovod._engine.memory import Memory


def adasum(
    comm: Communicator, memory: Memory, tensors: Sequence[Any], dtype: str
) -> tuple[Work, Iterator[Any]]:
    """Returns the last call, and the flat results, which may be taken once it is done."""
    size = comm.size
    flat = [tensor.reshape(-1) for tensor in tensors]
    ends = [0, *itertools.accumulate(-(-len(tensor) // size) for tensor in flat)]
    columns = [slice(start, end) for start, end in itertools.pairwise(ends)]
    table = memory.empty((size, ends[-1]), dtype)
    for tensor, own in zip(flat, columns, strict=True):
        width = own.stop - own.start
        padded = memory.full((size * width,), dtype, 0)
        padded[: len(tensor)] = tensor
        table[:, own] = padded.reshape(size, width)
    comm.all_to_all(table)

    rows = memory.cast(table, "float64")  # Squares of narrower types overflow and vanish.
    while len(rows) > 1:
        pairs = len(rows) // 2
        left, right = rows[0 : 2 * pairs : 2], rows[1 : 2 * pairs : 2]
        dots = memory.empty((len(columns), 3, pairs, 1), "float64")
        for products, own in zip(dots, columns, strict=True):
            a, b = left[:, own], right[:, own]
            for which, (x, y) in enumerate([(a, b), (a, a), (b, b)]):
                products[which, :, 0] = (x * y).sum(1)
        comm.all_reduce(dots)
        norms = dots[:, 1:]
        factors = 1 - dots[:, :1] / (2 * norms + (norms == 0))
        for (of_left, of_right), own in zip(factors, columns, strict=True):
            left[:, own] = left[:, own] * of_left + right[:, own] * of_right
        rows = rows[::2]  # An odd last row goes up a level as it is.

    work = comm.all_gather(memory.cast(rows[0], dtype), table, async_op=True)
    pieces = zip(flat, columns, strict=True)
    return work, (table[:, own].reshape(-1)[: len(tensor)] for tensor, own in pieces)
