"""Times and checks calls under given rules. Every method that says so is a collective."""

import contextlib
import ctypes
import gc
import importlib
import importlib.util
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from accl.communicator import Communicator
from accl.errors import InternalError, SystemCallError
from accl.sizes import format_bytes
from accl.tuning import Candidate, Rule

ITEM_BYTES = 4
PERIOD = 251  # A prime, so that a misplaced chunk shows. Sums of 4,096 ranks stay exact.
WHOLE_MESSAGE = ("all_reduce", "broadcast", "reduce")  # The others have a block for each rank.


class Case(NamedTuple):
    collective: str
    nbytes: int  # Of a block.


class Stopwatch(Protocol):
    """What a search needs of a group. All ranks get the same answers."""

    @property
    def cuda(self) -> bool: ...
    @property
    def size(self) -> int: ...
    @property
    def now(self) -> float:
        """Seconds since tuning began, as of the last measurement."""

    def candidates(self, case: Case) -> list[Candidate]: ...
    def time(self, case: Case, rules: Sequence[Rule], calls: int, warm_ups: int) -> float: ...
    def check(self, case: Case, rules: Sequence[Rule]) -> None: ...


class Memory(NamedTuple):
    device: int | None
    put: Callable[[Any], Any]  # Makes an array there from a NumPy array.


HOST = Memory(None, lambda array: array)


def find_gpu(local_rank: int) -> Memory | None:
    """This rank's GPU, if there is one and CuPy or torch can reach it."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return None
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return None
    device = local_rank % count.value
    # First, since it starts much sooner. One that is built for another CUDA fails in either way.
    with contextlib.suppress(ImportError, RuntimeError):
        cupy = importlib.import_module("cupy")
        cupy.cuda.Device(device).use()
        return Memory(device, cupy.asarray)
    if (
        importlib.util.find_spec("torch")
        and (torch := importlib.import_module("torch")).version.cuda
    ):
        torch.cuda.set_device(device)
        return Memory(device, lambda array: torch.from_numpy(array).cuda())
    return None


class Probe:
    """A Stopwatch for float32 messages of up to `most_bytes`. `began` is by time.monotonic()."""

    def __init__(self, comm: Communicator, memory: Memory, most_bytes: int, began: float):
        self.comm = comm
        self.cuda = memory.device is not None
        self.size = comm.size
        self.now = 0.0
        self._began = began
        self._checks = 0
        count = max(most_bytes // ITEM_BYTES, comm.size)
        try:
            self._pattern = memory.put(np.resize(np.arange(PERIOD, dtype=np.float32), count))
            self._source = memory.put(np.ones(count, np.float32))
            self._target = memory.put(np.ones(count, np.float32))
        except (MemoryError, RuntimeError) as error:  # The second is torch's.
            raise SystemCallError(
                f"rank {comm.rank} cannot make three buffers of {format_bytes(most_bytes)}, so "
                f"lower -e: {error}"
            ) from None
        self._agree(0)

    def candidates(self, case: Case) -> list[Candidate]:
        return self.comm.candidates(case.collective, case.nbytes, self.cuda)

    def time(self, case: Case, rules: Sequence[Rule], calls: int, warm_ups: int = 1) -> float:
        """A collective. The slowest rank's seconds for each of `calls` calls in a row."""
        call = self._bind(case)
        self.comm.set_rules(rules)
        collects = gc.isenabled()
        gc.disable()
        try:
            self._run(call, warm_ups)
            self.comm.barrier()
            start = time.perf_counter()
            self._run(call, calls)
            elapsed = time.perf_counter() - start
        finally:
            if collects:
                gc.enable()
        return self._agree(elapsed) / calls

    def check(self, case: Case, rules: Sequence[Rule]) -> None:
        """A collective, which raises on all ranks unless the call gives the right result."""
        # Each check has other data, so what an earlier call left in staging is no right answer.
        self._checks += 1
        shift, count = self._checks % 97, case.nbytes // ITEM_BYTES
        whole = count if case.collective in WHOLE_MESSAGE else count * self.size
        self._target[:whole] = -1
        filled = self._target if case.collective in WHOLE_MESSAGE else self._source
        filled[:whole] = self._pattern[:whole] + float(self.comm.rank + shift)
        self.comm.set_rules(rules)
        self._run(self._bind(case), 1)
        right = all(
            bool((self._target[at:][:count] == self._pattern[start:][:count] * times + plus).all())
            for at, start, times, plus in self._expected(case.collective, count, shift)
        )
        if self._agree(not right):
            raise InternalError(
                f"{case.collective} of {case.nbytes} bytes gave a wrong result under "
                f"{rules[0] if rules else 'no rule'}; nothing was saved"
            )

    def _expected(self, name: str, count: int, shift: int) -> list[tuple[int, int, float, float]]:
        """Each output block: its offset, and its place in the pattern, factor and addend."""
        rank, size = self.comm.rank, self.size
        total = float(size * (size - 1) // 2 + size * shift)
        if rank != 0 and name in ("reduce", "gather"):
            return []
        if name in ("all_reduce", "reduce", "reduce_scatter"):
            return [(0, rank * count if name == "reduce_scatter" else 0, size, total)]
        if name in ("broadcast", "scatter"):
            return [(0, rank * count if name == "scatter" else 0, 1, shift)]
        start = rank * count if name == "all_to_all" else 0
        return [(peer * count, start, 1, peer + shift) for peer in range(size)]

    def _bind(self, case: Case) -> Callable[[], object]:
        comm, count, is_root = self.comm, case.nbytes // ITEM_BYTES, self.comm.rank == 0
        source, sources = self._source[:count], self._source[: count * comm.size]
        target, targets = self._target[:count], self._target[: count * comm.size]
        match case.collective:
            case "all_reduce":
                return partial(comm.all_reduce, target)
            case "broadcast":
                return partial(comm.broadcast, target, 0)
            case "reduce":
                return partial(comm.reduce, target, 0)
            case "all_gather":
                return partial(comm.all_gather, source, targets)
            case "reduce_scatter":
                return partial(comm.reduce_scatter, sources, target)
            case "gather":
                return partial(comm.gather, source, targets if is_root else None, 0, even=True)
            case "scatter":
                return partial(comm.scatter, sources if is_root else None, target, 0, even=True)
        return partial(comm.all_to_all, sources, targets)

    def _run(self, call: Callable[[], object], times: int) -> None:
        for _ in range(times):
            call()
        if self.cuda:
            self.comm.synchronize()

    def _agree(self, value: float) -> float:
        """The largest of the ranks' values. It also sets the clock that they all go by."""
        both = np.array([value, time.monotonic() - self._began], np.float64)
        self.comm.all_reduce(both, "max")
        self.now = float(both[1])
        return float(both[0])
