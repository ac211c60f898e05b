"""Sweeps on host memory whose ranks are Python processes."""

import faulthandler
import functools
import os
import uuid
from collections.abc import Callable
from pathlib import Path

from accl._spawn import netns, ranks
from accl._spawn.processes import Command, Record, Send, supervise
from accl.bench import mpi_runs
from accl.bench.options import Options
from accl.bench.results import Run
from accl.bench.worker import run_rank
from accl.launcher import Launch


class PythonRuns:
    def __init__(self, options: Options, scratch: Path):
        self.options = options
        self.scratch = scratch
        for name in options.netns:
            netns.probe(name)  # Refuses a missing one before anything is printed.

    def plan(self) -> list[Run]:
        options, runs = self.options, [Run("accl")]
        for peer in options.against:
            if peer == "mpi":
                runs += mpi_runs.plan(options)
            else:
                runs += [Run(peer, setting) for setting in options.settings_of(peer, [{}])]
        return runs

    def execute(self, run: Run, on_record: Callable[[Record], None]) -> None:
        if self.options.launch:
            self._execute_here(run, on_record)
            return
        options, store_file = self.options, self.scratch / uuid.uuid4().hex
        rank = functools.partial(_run_child, options, run.library, store_file)
        words = ranks.as_program(rank, options.netns, self.scratch)
        environment = ranks.ONE_THREAD | os.environ | run.setting
        if run.library == "mpi":
            commands = [mpi_runs.command(run, options.ranks, words, environment)]
        else:
            environments = ranks.local_environments(environment, options.ranks, options.netns)
            commands = [Command(words, own) for own in environments]
        run.failure = supervise(commands, on_record, options.timeout)

    def _execute_here(self, run: Run, on_record: Callable[[Record], None]) -> None:
        """This process is a launcher's rank, and MPI can be started only once in it."""
        options = self.options
        assert options.launch
        if not options.launch.host:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

        def alive(record: Record) -> None:
            faulthandler.dump_traceback_later(options.timeout, exit=True)
            on_record(record)

        try:
            alive({})
            run_rank(options, run.library, None, options.launch, alive)
        except Exception as error:  # Whatever a peer raises, the other results still stand.
            if run.library == "accl":
                raise
            run.failure = f"{type(error).__name__}: {error}"
        finally:
            faulthandler.cancel_dump_traceback_later()


def _run_child(
    options: Options, library: str, store_file: Path, launch: Launch, send: Send
) -> None:
    """mpirun joins all its ranks' output, so only rank 0 may send."""
    run_rank(options, library, store_file, launch, (lambda _: None) if launch.rank else send)
