"""A rank's part in orders of calls that complete only if two groups advance independently.

No case sleeps. One that ACCL cannot run waits in a circle, and ends in the group's timeout.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import accl
from accl.doctor.control import Message
from accl.doctor.memory import Memory, Values, memory_of
from accl.doctor.patterns import UNWRITTEN, Data

SMALL_BYTES = 1 << 20
LARGE_BYTES = 64 << 20  # More than any buffer between two ranks holds.


@dataclass
class _Group:
    """With a stream of its own, as torch gives each."""

    comm: accl.Communicator
    stream: int | None

    def all_reduce(self, array: Any) -> accl.Work:
        return self.comm.all_reduce(array, stream=self.stream, async_op=True)

    def send(self, array: Any, peer: int) -> accl.Work:
        return self.comm.send(array, peer, stream=self.stream, async_op=True)

    def recv(self, array: Any, peer: int) -> accl.Work:
        return self.comm.recv(array, peer, stream=self.stream, async_op=True)


class _Stage:
    """Two groups of all ranks. Each rank of the first half has a partner in the second."""

    def __init__(self, world: accl.Communicator, groups: list[_Group], memory: Memory) -> None:
        self.world, self.groups, self._memory = world, groups, memory
        half = world.size // 2
        self.is_early = world.rank < half
        self.partner = (world.rank + half) % (2 * half) if world.rank < 2 * half else None
        self._expected: list[tuple[Any, Values]] = []

    def summand(self, seed: int) -> Any:
        data = Data(seed, SMALL_BYTES // 4)
        return self._expect(data.block(self.world.rank), data.reduced(self.world.size))

    def message(self, nbytes: int) -> Any:
        values = Data(0, nbytes // 4).block(self.world.rank)
        return self._expect(values, values)

    def inbox(self, nbytes: int, sender: int) -> Any:
        values = Data(0, nbytes // 4).block(sender)
        return self._expect(np.full_like(values, UNWRITTEN), values)

    def count_wrong(self) -> int:
        get = self._memory.get
        return sum(int(np.count_nonzero(get(array) != values)) for array, values in self._expected)

    def _expect(self, before: Values, after: Values) -> Any:
        self._expected.append((self._memory.put(before), after))
        return self._expected[-1][0]


# A case makes its arrays, and then yields. What follows is timed.
Case = Callable[[_Stage], Iterator[None]]


def _late_peer(stage: _Stage) -> Iterator[None]:
    slow, prompt = stage.groups
    waiting, small = stage.summand(1), stage.summand(2)
    yield
    work = slow.all_reduce(waiting) if stage.is_early else None
    prompt.all_reduce(small).wait()
    stage.world.barrier()  # The late ranks come only once every rank has ended the other call.
    (work or slow.all_reduce(waiting)).wait()


def _early_receive(stage: _Stage) -> Iterator[None]:
    transfers, sums = stage.groups
    summed, partner = stage.summand(1), stage.partner
    if partner is None:
        yield
        sums.all_reduce(summed).wait()
    elif stage.is_early:
        inbox = stage.inbox(SMALL_BYTES, partner)
        yield
        work = transfers.recv(inbox, partner)
        sums.all_reduce(summed).wait()
        work.wait()
    else:
        message = stage.message(SMALL_BYTES)
        yield
        sums.all_reduce(summed).wait()
        transfers.send(message, partner).wait()


def _crossed_transfers(stage: _Stage) -> Iterator[None]:
    if (partner := stage.partner) is None:
        yield
        return
    inward, outward = stage.groups if stage.is_early else stage.groups[::-1]
    inbox, message = stage.inbox(LARGE_BYTES, partner), stage.message(LARGE_BYTES)
    yield
    work = inward.recv(inbox, partner)
    outward.send(message, partner).wait()
    work.wait()


CASES: dict[str, Case] = {
    "a call beside one that waits for a late peer": _late_peer,
    "a receive posted before another group's call": _early_receive,
    "large transfers that cross in two groups": _crossed_transfers,
}


def check_order(
    id: bytes, rank: int, size: int, timeout: float, device: int | None, name: str
) -> Iterator[Message]:
    with contextlib.ExitStack() as stack:
        memory = stack.enter_context(memory_of(device))
        world = stack.enter_context(
            accl.Communicator(id, rank, size, name="doctor", timeout=timeout, hold_streams=False)
        )
        groups = []
        for group_name in ("first", "second"):
            comm = world.split(0, name=group_name)
            assert comm is not None
            groups.append(_Group(stack.enter_context(comm), memory.new_stream()))
        _warm_up(_Stage(world, groups, memory))
        stage = _Stage(world, groups, memory)
        steps = CASES[name](stage)
        next(steps)
        world.barrier()
        start = time.perf_counter()
        next(steps, None)
        seconds = time.perf_counter() - start
        world.barrier()
        yield {"seconds": seconds, "wrong": stage.count_wrong()}


def _warm_up(stage: _Stage) -> None:
    """A group's first call sets it up, and blocks until every rank has made it, as in NCCL."""
    for group in stage.groups:
        group.all_reduce(stage.summand(0)).wait()
        if (partner := stage.partner) is not None:
            send = accl.Send(stage.message(SMALL_BYTES), partner)
            recv = accl.Recv(stage.inbox(SMALL_BYTES, partner), partner)
            group.comm.batch([send, recv], stream=group.stream, async_op=True).wait()
