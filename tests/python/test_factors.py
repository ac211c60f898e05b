"""A premultiplied sum of integers is exact, or refused."""

from fractions import Fraction

import numpy as np
import pytest

import accl
from places import DEVICES, Place, world

EXACT = [2**53 + 1, np.int64(-(2**62) - 1), np.uint64(2**64 - 1), -(2**63), Fraction(2**60 + 3)]
REFUSED = [2**64, 2**64 + 1, -(2**63) - 1, 0.5, Fraction(2**60 + 1, 2), float("nan"), float("inf")]


def wrapped(number, dtype):
    return np.array([int(number) % 2**64], np.uint64).astype(dtype).tolist()


def multiply(me, device):
    comm, place = world(me), Place(device)
    for dtype in ("int64", "uint64", "int32", "uint8"):
        for factor in EXACT:
            array = place.full(1, me.rank + 1, dtype)
            comm.all_reduce(array, "premul_sum", factor=factor)
            assert place.get(array).tolist() == wrapped(3 * int(factor), dtype), (dtype, factor)
    for factor in REFUSED:
        with pytest.raises(accl.InvalidArgumentError, match="whole"):
            comm.all_reduce(place.full(1, 1, "int64"), "premul_sum", factor=factor)


@pytest.mark.parametrize("device", DEVICES)
def test_collectives(shared_ranks, device):
    shared_ranks(2).run(multiply, device)


def test_reduce_local():
    arrays, out = [np.array([1]), np.array([2])], np.array([0])
    for factor in EXACT:
        accl.reduce_local(arrays, out, "premul_sum", factor=factor)
        assert out.tolist() == wrapped(3 * int(factor), "int64")
    for factor in REFUSED:
        with pytest.raises(accl.InvalidArgumentError, match="whole"):
            accl.reduce_local(arrays, out, "premul_sum", factor=factor)
