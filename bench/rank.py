"""The timing loop and the checks of a Python rank, which are the same for every library."""

import gc
import math
import time
from collections.abc import Callable

from accl._spawn import netns
from accl._spawn.processes import Record
from accl.bench.collectives import Trial
from accl.bench.libraries import Call, Library
from accl.bench.options import Options
from accl.bench.workspace import Workspace


class Rank:
    def __init__(
        self, options: Options, library: Library, rank: int, send: Callable[[Record], None]
    ):
        self.options = options
        self.library = library
        self.rank = rank
        self.send = send
        self.workspace = Workspace(options.trials, rank)

    def measure(self, trial: Trial) -> Record:
        options = self.options
        call = self.library.bind(self.workspace.arguments(trial))
        self.workspace.fill(trial)
        self._time(call, options.warmups)
        iterations = self._choose_iterations(call)

        seconds = []
        sent_before = self._bytes_sent_by_hosts()
        for _ in range(options.repeats):
            seconds.append(self._time(call, iterations) / iterations)
            self.send({})
        sent = (self._bytes_sent_by_hosts() - sent_before) / (iterations * options.repeats)

        wrong = 0
        for _ in range(options.checks):
            self.workspace.fill(trial)
            call()
            wrong += self.workspace.count_wrong(trial)
            self.send({})
        # The counts travel by the library under test, which must not be able to hide our own.
        wrong = max(wrong, int(sum(self.library.exchange(wrong))))
        return {"seconds": seconds, "iterations": iterations, "wrong": wrong, "sent": sent}

    def _time(self, call: Call, times: int) -> float:
        """The slowest rank's seconds for `times` calls."""
        gc.disable()
        try:
            self.library.barrier()
            start = time.perf_counter()
            for _ in range(times):
                call()
            elapsed = time.perf_counter() - start
        finally:
            gc.enable()
        return max(self.library.exchange(elapsed))

    def _choose_iterations(self, call: Call) -> int:
        wanted, most = self.options.seconds, self.options.iterations
        if not wanted:
            return most
        tried = 1
        while (seconds := self._time(call, tried)) < wanted / 8 and tried * 4 <= most:
            tried *= 4
        return min(math.ceil(tried * wanted / seconds), most)

    def _bytes_sent_by_hosts(self) -> float:
        if not self.options.netns:
            return 0
        own = netns.bytes_sent() if self.options.counts_bytes(self.rank) else 0
        return sum(self.library.exchange(own))
