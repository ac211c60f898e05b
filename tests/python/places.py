"""Lets one test body run on host and on CUDA buffers, and holds what rank functions share."""

import time
from typing import NamedTuple

import numpy as np
import pytest

import accl
import reference

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Place:
    """NumPy or CuPy. Only transfers are used, so CuPy has no kernels to compile."""

    def __init__(self, device):
        self.on_gpu = device == "cuda"
        self.dtypes = reference.NUMPY_TYPES if self.on_gpu else reference.ALL_TYPES
        if self.on_gpu:
            import cupy

            self.cupy = cupy

    def put(self, array):
        return self.cupy.asarray(array) if self.on_gpu else array.copy()

    def get(self, array):
        return array.get() if self.on_gpu else array

    def full(self, count, value, dtype="float32"):
        return self.put(np.full(count, value, dtype))

    def check(self, array, wanted, context=""):
        reference.assert_same(self.get(array), wanted, context)


class Exported:
    """A tensor of a library that ACCL knows only through DLPack."""

    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


def world(me):
    """A group that a rank's functions share. Tests that fail a group make their own."""
    if "world" not in me.state:
        me.state["world"] = accl.Communicator.from_env()
    return me.state["world"]


class Failure(NamedTuple):
    kind: type
    message: str
    seconds: float


def failure_of(action):
    """The error that `action` raises, as a value, so that the ranks can be used again."""
    start = time.monotonic()
    try:
        action()
    except accl.Error as error:
        return Failure(type(error), str(error), time.monotonic() - start)
    raise AssertionError("the call succeeded")


def assert_works(comm, place):
    array = place.full(10, comm.rank + 1)
    comm.all_reduce(array)
    place.check(array, np.full(10, comm.size * (comm.size + 1) / 2, "float32"))
