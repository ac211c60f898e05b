"""One rank, as a scenario sees it, through accl.Communicator or through the drop-in.

A group's calls block until they are over and raise their error, unless they are made inside
`with me.started():`, after which `group.finish()` does so. Buffers come from `me.put`.
"""

import contextlib
import os
import time
from ctypes import byref, c_void_p
from dataclasses import dataclass
from typing import Any
from unittest import mock

import libnccl
import ml_dtypes  # noqa: F401 (it teaches NumPy the narrow floats)
import numpy as np

import accl
import reference

LONG = 60  # A timeout that no scenario means to reach.


class Rank:
    """What the front ends share. A subclass has `ticket`, `form` and `divide`."""

    def __init__(self, rank, size, on_gpu):
        self.rank, self.size, self.on_gpu = rank, size, on_gpu
        self.groups = {}
        self.state = {}
        self.blocking = True

    @property
    def world(self):
        return self.groups["world"]

    def join(self, ticket, rank, size, timeout=LONG):
        self.groups["world"] = self.form(ticket, rank, size, timeout)

    def split(self, name, members, timeout=None):
        """Every rank of the world calls it. The timeout does not count during set-up."""
        group = self.divide(name, members, timeout)
        if group is not None:
            self.groups[name] = group
            self.check_sum(name)
            group.limit(timeout)

    def close(self, name):
        self.groups.pop(name).close()

    def leave(self):
        for name in reversed(list(self.groups)):
            self.close(name)

    def full(self, count, value, dtype="float32"):
        return self.put(np.full(count, value, dtype))

    def check(self, buffer, wanted, context=""):
        reference.assert_same(self.get(buffer), wanted, context)

    def check_sum(self, name="world", count=10):
        group = self.groups[name]
        buffer = self.full(count, group.rank + 1)
        group.all_reduce(buffer)
        self.check(buffer, np.full(count, group.size * (group.size + 1) / 2, "float32"))

    @contextlib.contextmanager
    def started(self):
        self.blocking = False
        try:
            yield
        finally:
            self.blocking = True

    # NumPy or CuPy memory.

    def new_stream(self):
        import cupy

        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.stream.use()

    def put(self, array):
        if not self.on_gpu:
            return array.copy()
        import cupy

        return cupy.asarray(array)

    def get(self, buffer):
        return buffer.get() if self.on_gpu else buffer

    def drain(self):
        """Blocks until the stream has run all that it holds."""
        if self.on_gpu:
            self.stream.synchronize()


class CommunicatorRank(Rank):
    @property
    def dtypes(self):
        return reference.NUMPY_TYPES if self.on_gpu else reference.ALL_TYPES

    def ticket(self):
        return accl.unique_id()

    def form(self, ticket, rank, size, timeout):
        # Most scenarios check every call, and go on using the stream after a failure.
        holds = "HOLD_STREAMS" in os.environ
        comm = accl.Communicator(ticket, rank, size, timeout=timeout, hold_streams=holds)
        return CommunicatorGroup(self, comm)

    def divide(self, name, members, timeout):
        comm = self.world.comm.split(0 if self.rank in members else None, name=name)
        return comm and CommunicatorGroup(self, comm)


class CommunicatorGroup:
    def __init__(self, me, comm):
        self.me, self.comm, self.rank, self.size = me, comm, comm.rank, comm.size
        self.timeout = None
        self.abort, self.close, self.finish = comm.abort, comm.close, comm.synchronize

    def limit(self, timeout):
        self.timeout = timeout

    def _call(self, method, *arguments):
        method(*arguments, async_op=not self.me.blocking, timeout=self.timeout)
        if self.me.blocking and self.me.on_gpu:
            self.finish()

    def all_reduce(self, buffer, op="sum"):
        self._call(self.comm.all_reduce, buffer, op)

    def broadcast(self, buffer, root):
        self._call(self.comm.broadcast, buffer, root)

    def all_gather(self, buffer, out):
        self._call(self.comm.all_gather, buffer, out)

    def all_to_all(self, blocks, out_blocks):
        self._call(self.comm.all_to_all, blocks, out_blocks)

    def receive_from_any(self, buffer):
        self._call(self.comm.recv, buffer)

    def batch(self, transfers):
        kinds = {"send": accl.Send, "recv": accl.Recv}
        self._call(self.comm.batch, [kinds[kind](*rest) for kind, *rest in transfers])


@dataclass
class Typed:
    """CuPy lacks some of NCCL's types, so the elements are held as unsigned integers."""

    bits: Any
    dtype: np.dtype

    def __getitem__(self, index):
        return Typed(self.bits[index], self.dtype)

    @property
    def extent(self):
        return self.bits.size, libnccl.TYPES.index(self.dtype.name)


class DropInRank(Rank):
    dtypes = libnccl.TYPES

    def put(self, array):
        return Typed(super().put(array.view(f"u{array.itemsize}")), array.dtype)

    def get(self, buffer):
        return super().get(buffer.bits).view(buffer.dtype)

    def ticket(self):
        return libnccl.unique_id()

    @staticmethod
    def _limited(timeout):
        """NCCL's API has no timeout, so only the setting gives one."""
        return mock.patch.dict(
            os.environ, {} if timeout in (None, LONG) else {"ACCL_TIMEOUT": str(timeout)}
        )

    def form(self, ticket, rank, size, timeout):
        with self._limited(timeout):
            return DropInGroup(self, libnccl.init_rank(size, ticket, rank))

    def divide(self, name, members, timeout):
        child, config = c_void_p(), libnccl.config(name=name.encode())
        color = 0 if self.rank in members else libnccl.NO_COLOR
        with self._limited(timeout):
            libnccl.call("CommSplit", self.world.comm, color, 0, byref(child), config)
        return DropInGroup(self, child) if child else None

    @contextlib.contextmanager
    def started(self):
        """Host calls have ended by the group's end."""
        with super().started(), libnccl.group():
            yield


class DropInGroup:
    def __init__(self, me, comm):
        self.me, self.comm = me, comm
        self.rank, self.size = libnccl.ask("UserRank", comm), libnccl.ask("Count", comm)

    def limit(self, timeout):
        """It was made with its timeout."""

    def _start(self, name, *arguments):
        stream = c_void_p(self.me.stream.ptr) if self.me.on_gpu else None
        libnccl.call(name, *arguments, self.comm, stream)

    def _call(self, name, *arguments):
        self._start(name, *arguments)
        if self.me.blocking:
            self.finish()

    def finish(self):
        """As NCCL's manual has it: poll the stream and the error, and abort to free the stream."""
        start, comm = time.monotonic(), self.comm
        while self.me.on_gpu and not self.me.stream.done:
            if code := libnccl.ask("GetAsyncError", comm):
                error = libnccl.NcclError(f"code {code}: {libnccl.last_error()}")
                self.abort()
                raise error
            time.sleep(min((time.monotonic() - start) / 8, 0.05))
        if self.comm is None:
            raise libnccl.NcclError("the communicator was aborted")

    def all_reduce(self, buffer, op="sum"):
        # An op that NCCL lacks gets a number that it does not define.
        number = libnccl.OPS.index(op) if op in libnccl.OPS else 99
        self._call("AllReduce", buffer.bits, buffer.bits, *buffer.extent, number)

    def broadcast(self, buffer, root):
        self._call("Broadcast", buffer.bits, buffer.bits, *buffer.extent, root)

    def all_gather(self, buffer, out):
        self._call("AllGather", buffer.bits, out.bits, *buffer.extent)

    def all_to_all(self, blocks, out_blocks):
        """NCCL's own has only equal blocks."""
        sides = ("send", blocks), ("recv", out_blocks)
        self.batch([(kind, one, peer) for kind, side in sides for peer, one in enumerate(side)])

    def batch(self, transfers):
        with libnccl.group():
            for kind, buffer, peer in transfers:
                self._start(kind.title(), buffer.bits, *buffer.extent, peer)
        if self.me.blocking:
            self.finish()

    def _end(self, name):
        comm, self.comm = self.comm, None
        libnccl.call(name, comm)

    def abort(self):
        self._end("CommAbort")

    def close(self):
        self._end("CommDestroy")
