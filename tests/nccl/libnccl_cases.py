"""Seeded collectives, with the results that NumPy expects of them."""

import functools
import itertools
from ctypes import byref, c_int, c_void_p
from dataclasses import dataclass

import ml_dtypes  # noqa: F401 (it teaches NumPy the narrow floats)
import numpy as np
from libnccl import IMMEDIATE, OPS, TYPES, call

import reference

REDUCTIONS = ["AllReduce", "Reduce", "ReduceScatter"]
MOVEMENTS = ["AllGather", "AlltoAll", "Broadcast", "Bcast", "Gather", "Scatter"]
ROOTED = ["Reduce", "Broadcast", "Bcast", "Gather", "Scatter"]
FACTORS = [2, -1, 1, 0, -2]


class Host:
    stream = None

    def put(self, array):
        return array.view(np.uint8).copy()

    def get(self, array):
        return array


class Gpu:
    def __init__(self):
        import cupy

        self.cupy = cupy
        self.own_stream = cupy.cuda.Stream(non_blocking=True)
        self.stream = c_void_p(self.own_stream.ptr)

    def put(self, array):
        with self.own_stream:
            copy = self.cupy.asarray(array.view(np.uint8))
        self.own_stream.synchronize()
        return copy

    def get(self, array):
        self.own_stream.synchronize()
        return array.get(self.own_stream)


@dataclass
class Case:
    name: str
    dtype: str
    op: str | None
    count: int
    root: int
    in_place: bool
    seed: int

    def inputs(self, size):
        blocks = size if self.name in ("ReduceScatter", "AlltoAll", "Scatter") else 1
        random = np.random.default_rng(self.seed)
        return [
            reference.exact_values(random, self.count * blocks, self.dtype) for _ in range(size)
        ]

    def expected(self, inputs, rank):
        """None where the rank gets nothing."""
        size, own = len(inputs), slice(rank * self.count, (rank + 1) * self.count)
        if self.name in ("Reduce", "Gather") and rank != self.root:
            return None
        if self.name in REDUCTIONS:
            if self.op == "avg" and self.dtype in reference.INTEGERS:
                wrapped = functools.reduce(np.add, inputs)  # NCCL divides what has overflowed.
                result = (wrapped - np.fmod(wrapped, size)) // size
            else:
                result = reference.reduce(inputs, self.op, FACTORS[:size])
            return result[own] if self.name == "ReduceScatter" else result
        if self.name == "AlltoAll":
            return np.concatenate([array[own] for array in inputs])
        if self.name in ("AllGather", "Gather"):
            return np.concatenate(inputs)
        return inputs[self.root][own] if self.name == "Scatter" else inputs[self.root]

    def prepare(self, size, rank, memory):
        """Returns a function that makes the call, and one that checks its result."""
        inputs = self.inputs(size)
        wanted = self.expected(inputs, rank)
        source, target = self._buffers(inputs[rank], wanted, rank, memory)

        def start(comm):
            dtype, op = TYPES.index(self.dtype), c_int()
            if self.op == "premul_sum":
                scalar = np.array([FACTORS[rank]]).astype(self.dtype)
                call("RedOpCreatePreMulSum", byref(op), scalar, dtype, IMMEDIATE, comm)
            elif self.op:
                op.value = OPS.index(self.op)
            buffers = [target] if self.name == "Bcast" else [source, target]
            extras = ([op] if self.op else []) + ([self.root] if self.name in ROOTED else [])
            call(self.name, *buffers, self.count, dtype, *extras, comm, memory.stream)
            if self.op == "premul_sum":
                call("RedOpDestroy", op, comm)

        def check():
            if wanted is not None:
                reference.assert_same(memory.get(target).view(self.dtype), wanted, self)
            elif source is not None:
                memory.get(source)  # Keeps it alive until the call is over.

        return start, check

    def _buffers(self, given, wanted, rank, memory):
        """What a rank does not use is a null pointer."""
        if wanted is None:
            return memory.put(given), None
        if self.name in ("Broadcast", "Scatter") and rank != self.root:
            return None, memory.put(np.zeros_like(wanted))
        if not self.in_place and self.name != "Bcast":
            return memory.put(given), memory.put(np.zeros_like(wanted))
        whole = np.zeros(max(given.size, wanted.size), given.dtype)
        source, target = (
            slice(0, None) if part.size == whole.size else slice(rank * part.nbytes, None)
            for part in (given, wanted)
        )
        whole.view(np.uint8)[source][: given.nbytes] = given.view(np.uint8)
        placed = memory.put(whole)
        return placed[source][: given.nbytes], placed[target][: wanted.nbytes]


def cases(size, exact_floats=True):
    """Every collective, type and op. Without `exact_floats`, no narrow float is reduced."""
    random = np.random.default_rng(size)
    kinds = itertools.chain(
        itertools.product(REDUCTIONS, TYPES, [*OPS, "premul_sum"]),
        itertools.product(MOVEMENTS, TYPES, [None]),
    )
    for seed, (name, dtype, op) in enumerate(kinds):
        rounds = op and "float" in dtype and np.dtype(dtype).itemsize < 4
        count = random.choice([0, 1, 7, 1000, 70001], p=[0.1, 0.2, 0.3, 0.35, 0.05])
        root, in_place = int(random.integers(size)), bool(random.integers(2))
        if exact_floats or not rounds:
            yield Case(name, dtype, op, int(count), root, in_place, seed)
