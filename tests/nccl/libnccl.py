"""The drop-in through ctypes, with the numbers that nccl.h gives."""

import contextlib
import ctypes
import functools
import time
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

import numpy as np

from accl import _paths

PATH = _paths.lib_dir() / "libnccl.so.2"
SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR = range(4)
INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = range(4, 8)
TYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
TYPES += ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
INT32, FLOAT32 = TYPES.index("int32"), TYPES.index("float32")
OPS = ["sum", "prod", "max", "min", "avg"]
SUM = 0
ON_DEVICE, IMMEDIATE = 0, 1
NO_COLOR = -1
SHRINK_ABORT = 1
WITHOUT_GPUS = {"CUDA_VISIBLE_DEVICES": ""}


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("tuning", c_int * 3),
        ("network", c_char_p),
        ("more_tuning", c_int * 2),
        ("name", c_char_p),
    )


def config(**fields):
    defaults = {"size": ctypes.sizeof(Config), "magic": 0xCAFEBEEF, "blocking": -(2**31)}
    return byref(Config(version=22809, **{**defaults, **fields}))


class NcclError(Exception):
    pass


@functools.cache
def library():
    loaded = ctypes.CDLL(str(PATH))
    loaded.ncclGetLastError.restype = loaded.ncclGetErrorString.restype = c_char_p
    return loaded


def last_error():
    return library().ncclGetLastError(None).decode()


def _argument(value):
    if isinstance(value, np.ndarray):
        return c_void_p(value.ctypes.data)
    if hasattr(value, "__cuda_array_interface__"):
        return c_void_p(value.data.ptr)
    # Integers go in whole registers, so one type serves for int and size_t.
    return ctypes.c_int64(value) if isinstance(value, int | np.integer) else value


def attempt(name, *arguments):
    """Calls nccl`name`, and returns its code."""
    return getattr(library(), f"nccl{name}")(*map(_argument, arguments))


def call(name, *arguments):
    if code := attempt(name, *arguments):
        raise NcclError(f"code {code}: {last_error()}")


def assert_fails(code, cause, name, *arguments):
    assert (attempt(name, *arguments), name) == (code, name), last_error()
    assert last_error().startswith(f"nccl{name}: ")
    assert cause in last_error(), last_error()


@contextlib.contextmanager
def group():
    call("GroupStart")
    yield
    call("GroupEnd")


def ask(name, comm):
    answer = c_int(-99)
    call(f"Comm{name}", comm, byref(answer))
    return answer.value


def settle(comm):
    """Polls until the communicator is no longer in progress, and returns its state."""
    while (state := ask("GetAsyncError", comm)) == IN_PROGRESS:
        time.sleep(0.002)
    return state


def unique_id(me=None):
    made = Id()
    call("GetUniqueId", byref(made))
    return bytes(made)


def init_rank(size, unique, rank):
    comm = c_void_p()
    call("CommInitRank", byref(comm), size, Id.from_buffer_copy(unique), rank)
    return comm


def init_all(size, device=None):
    comms = (c_void_p * size)()
    call("CommInitAll", comms, size, None if device is None else (c_int * size)(*[device] * size))
    return [c_void_p(comm) for comm in comms]


def _join(me, unique):
    if "comm" in me.state:
        call("CommDestroy", me.state.pop("comm"))
    me.state["comm"] = init_rank(me.size, unique, me.rank)


def join(ranks):
    """Gives each rank a new me.state["comm"]."""
    ranks.run(_join, *ranks.run(unique_id, on=[0]))
    return ranks


def total(comm, value):
    """The sum of the ranks' values, through host memory."""
    array = np.array([value], np.int32)
    call("AllReduce", array, array, 1, INT32, SUM, comm, None)
    return int(array[0])


def totals(comms, values):
    """As total(), for ranks that are all this thread's."""
    arrays = [np.array([value], np.int32) for value in values]
    with group():
        for comm, array in zip(comms, arrays, strict=True):
            call("AllReduce", array, array, 1, INT32, SUM, comm, None)
    return [int(array[0]) for array in arrays]


def sum_of_ranks(me):
    return total(me.state["comm"], me.rank)
