"""A rank's part in checking and timing one kind of call, at each size and with each algorithm."""

import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np

import accl
from accl.doctor import patterns
from accl.doctor.control import Message
from accl.doctor.memory import Memory, memory_of
from accl.tuning import COLLECTIVES, Rule

SIZES = (1 << 10, 64 << 10, 4 << 20, 64 << 20)  # The last is more than any staging holds.
_LEAST_REPEATS, _MOST_REPEATS = 2, 200
_TRIALS_IN_BUDGET = 100


def check_call(
    id: bytes, rank: int, size: int, timeout: float, device: int | None, name: str, seconds: float
) -> Iterator[Message]:
    """A row for each trial. Sizes that would not end within `seconds` are left out."""
    with (
        memory_of(device) as memory,
        accl.Communicator(id, rank, size, name=name, timeout=timeout, hold_streams=False) as comm,
    ):
        if device is not None:
            comm.attach_device(device)
        trials = _Trials(comm, memory, name, seconds / _TRIALS_IN_BUDGET)
        start = time.monotonic()
        times: list[float] = []  # For each size, of one call in each trial.
        for nbytes, following in itertools.pairwise((*SIZES, 0)):
            times.append(0.0)
            for row in trials.at(nbytes):
                times[-1] += row["seconds"]
                yield row
            # Only what the last step in size added grows with the size. The rest is latency.
            growing = max(times[-1] - times[-2:][0], 0)
            # Two checked calls, one to find how many to time, and the timed ones.
            ahead = (3 + _LEAST_REPEATS) * (times[-1] + growing * following / nbytes)
            if _slowest(comm, time.monotonic() - start) + ahead > seconds:
                return


def _slowest(comm: accl.Communicator, seconds: float) -> float:
    """The same on every rank, so that all take the same turns."""
    times = np.array([seconds])
    comm.all_reduce(times, "max")
    return float(times[0])


class _Trials:
    def __init__(self, comm: accl.Communicator, memory: Memory, name: str, seconds: float) -> None:
        self._comm, self._memory, self._name, self._seconds = comm, memory, name, seconds
        self._stream = memory.new_stream()
        self._seeds = itertools.count()  # So that what an earlier call left behind is wrong.
        self._rules = comm.rules()

    def at(self, nbytes: int) -> Iterator[Message]:
        comm, name, cuda = self._comm, self._name, self._memory.device is not None
        blocks = comm.size if name in patterns.BLOCKED else 1
        count = max(nbytes // 4 // blocks, 1)
        # First as a job would run it, by the cost model and the profile.
        yield {"bytes": nbytes, "algorithm": "auto", **self._trial(count)}
        if name not in COLLECTIVES:
            return
        candidates = comm.candidates(name, 4 * count, cuda)
        for algorithm in dict.fromkeys(one.algorithm for one in candidates):
            comm.set_rules([Rule(name, cuda, algorithm=algorithm)])
            yield {"bytes": nbytes, "algorithm": algorithm, **self._trial(count)}
        comm.set_rules(self._rules)

    def _trial(self, count: int) -> Message:
        # An odd count of narrow elements leaves blocks unaligned, and slices with a tail.
        _, wrong = self._checked(patterns.Data(next(self._seeds), 2 * count + 1, "float16", "max"))
        start, also_wrong = self._checked(patterns.Data(next(self._seeds), count))
        once = self._time(start, 1)
        repeats = min(max(int(self._seconds / once), _LEAST_REPEATS), _MOST_REPEATS)
        return {"seconds": self._time(start, repeats), "wrong": wrong + also_wrong}

    def _checked(self, data: patterns.Data) -> tuple[Callable[[], object], int]:
        """What starts the call again, and how many elements it got wrong."""
        comm, memory = self._comm, self._memory
        memory.free()
        call = patterns.call_of(self._name, data, comm.rank, comm.size)
        given, out = memory.put(call.given), memory.put(call.before)

        def start() -> object:
            return call.start(comm, given, out, self._stream)

        start()
        comm.synchronize()
        pairs = ((memory.get(out), call.expected), (memory.get(given), call.given))
        # By their bits, which for float16 is many times quicker.
        bits = f"u{call.given.itemsize}"
        return start, sum(int(np.count_nonzero(a.view(bits) != b.view(bits))) for a, b in pairs)

    def _time(self, start: Callable[[], object], repeats: int) -> float:
        self._comm.barrier()
        began = time.perf_counter()
        for _ in range(repeats):
            start()
        self._comm.synchronize()
        return _slowest(self._comm, (time.perf_counter() - began) / repeats)
