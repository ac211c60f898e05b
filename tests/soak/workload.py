"""A seeded stream of operations on overlapping groups. Every rank draws the same one."""

import collections
import os
import random
from collections.abc import Callable, Sequence
from typing import Any

import accl
import reference
from places import Place
from soak import values
from soak.calls import KINDS, Call
from soak.values import RANKS

LAYOUTS = ("one host", "TCP", "three hosts", "TCP with TLS")
MIX = [*KINDS, "all_reduce", "all_reduce"]
GROUP_SIZES = (2, 2, 3, 4, 5)
MOST_PENDING = 8
REGROUP_ODDS = 1 / 500


def layout_of(seed: int) -> str:
    return LAYOUTS[seed % len(LAYOUTS)]


def groups_of(seed: int) -> list[tuple[int, ...]]:
    """The world comes first."""
    draw = random.Random(f"groups {seed}")
    return [tuple(range(RANKS)), *(tuple(draw.sample(range(RANKS), n)) for n in GROUP_SIZES)]


def new_id(me) -> bytes:
    return accl.unique_id()


class Workload:
    """With `on_error`, a failed group is reported to it and left, and the others go on."""

    def __init__(
        self,
        id: bytes,
        rank: int,
        seed: int,
        device: str,
        timeout: float,
        call_timeout: float | None = None,
        regroups: bool = True,
        on_error: Callable[[accl.Error], None] | None = None,
    ):
        self.rank = rank
        self.groups = groups_of(seed)
        self.current = self.groups[0]  # The members of the group that is being called.
        self._place = Place(device)
        self._dtypes = reference.NUMPY_TYPES if self._place.on_gpu else values.HOST_TYPES
        self._random = random.Random(seed).random
        self._call_timeout = call_timeout
        self._regroups = regroups
        self._on_error = on_error
        self._number = 0
        self._pending: collections.deque[tuple[Call, accl.Work]] = collections.deque()
        self._failed: set[accl.Communicator] = set()

        layout = layout_of(seed)
        os.environ["ACCL_TRANSPORT"] = "tcp" if layout.startswith("TCP") else "auto"
        os.environ["ACCL_ENCRYPT"] = "1" if layout.endswith("TLS") else "auto"
        os.environ["NCCL_HOSTID"] = "abacba"[rank] if layout == "three hosts" else "a"
        self._comms: list[Any] = [
            accl.Communicator(id, rank, RANKS, timeout=timeout, hold_streams=False)
        ]
        self._attach(self._comms[0])
        self._comms += [self._split(index) for index in range(1, len(self.groups))]

    def run(self, operations: int) -> None:
        draw, pick = self._random, self._pick
        for _ in range(operations):
            self._number += 1
            index = int(draw() * len(self.groups))
            if draw() < REGROUP_ODDS and self._regroups:
                self._regroup(max(index, 1))
                continue
            members, dtype = self.groups[index], pick(self._dtypes)
            kind, op, root = pick(MIX), pick(values.OPS[dtype]), int(draw() * len(members))
            count, start = self._bytes() // values.ITEM_BYTES[dtype], int(draw() * values.PERIOD)
            variant = draw() < 0.5
            # Ranks need not agree on whether to block.
            is_async = int(draw() * 4**RANKS) >> 2 * self.rank & 3 == 0
            comm = self._comms[index]
            if comm is not None:
                arguments = members, dtype, op, count, start, root, variant, self._place
                self._start(Call(self._number, kind, comm, *arguments), is_async)

    def meet(self) -> None:
        """Finishes what is pending, and then a barrier in every group."""
        self._finish(leaving=0)
        for comm, members in reversed(list(zip(self._comms, self.groups, strict=True))):
            if comm is not None:
                self._attempt(
                    comm, members, lambda comm=comm: comm.barrier(timeout=self._call_timeout)
                )

    def close(self, error: BaseException | None = None) -> None:
        """As when `error` leaves a `with` block for each group."""
        for comm in filter(None, reversed(self._comms)):
            comm.__exit__(type(error), error, None)
        self._pending.clear()

    def _pick(self, choices: Sequence[Any]) -> Any:
        return choices[int(self._random() * len(choices))]

    def _bytes(self) -> int:
        """Mostly small, to make many calls. The largest take several slices and connections."""
        odds = self._random()
        low, high = (0, 11) if odds < 0.9 else (11, 17) if odds < 0.997 else (17, 22)
        return int(2 ** (low + (high - low) * self._random())) - 1

    def _start(self, call: Call, is_async: bool) -> None:
        def make() -> None:
            # A CUDA call never blocks, and only its Work tells of a failure.
            blocks = not (is_async or self._place.on_gpu)
            work = call.make(async_op=not blocks, timeout=self._call_timeout)
            if is_async and work is not None:
                self._pending.append((call, work))
            else:
                self._complete(call, None if blocks else work)

        self._attempt(call.comm, call.members, make)
        self._finish(leaving=MOST_PENDING if self._number % 16 else 0)

    def _finish(self, leaving: int) -> None:
        while len(self._pending) > leaving:
            call, work = self._pending.popleft()
            self._attempt(call.comm, call.members, self._complete, call, work)

    @staticmethod
    def _complete(call: Call, work: accl.Work | None) -> None:
        if work is not None:
            work.wait()
        call.check()

    def _attempt(self, comm, members, action: Callable[..., Any], *arguments: Any) -> None:
        if comm in self._failed:
            return
        self.current = members
        try:
            action(*arguments)
        except accl.Error as error:
            if self._on_error is None:
                raise
            self._failed.add(comm)
            self._on_error(error)

    def _regroup(self, index: int) -> None:
        self._finish(leaving=0)
        if self._comms[index] is not None:
            self._comms[index].close()
        self._comms[index] = self._split(index)

    def _split(self, index: int) -> accl.Communicator | None:
        members, world = self.groups[index], self._comms[0]
        self.current = ()  # An error may come from the world, or from the new group.
        if self.rank not in members:
            return world.split(None)
        return self._attach(world.split(0, members.index(self.rank), name=f"group {index}"))

    def _attach(self, comm: accl.Communicator) -> accl.Communicator:
        if self._place.on_gpu:
            cuda = self._place.cupy.cuda
            device = self.rank % cuda.runtime.getDeviceCount()
            cuda.Device(device).use()
            comm.attach_device(device)
        return comm
