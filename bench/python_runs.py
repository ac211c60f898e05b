"""Sweeps on host memory whose ranks are Python processes."""

import faulthandler
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path

from accl._spawn import netns
from accl._spawn.processes import ONE_THREAD, Command, Record, supervise
from accl.bench.options import Options
from accl.bench.results import Run
from accl.bench.worker import run_rank

# Open MPI's quickest way between the ranks of one host, with no network but loopback. As
# variables, not flags, because other MPIs then ignore them.
LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_oob_tcp_if_include": "lo",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
BOUND_TO_CORES = {"OMPI_MCA_hwloc_base_binding_policy": "core:overload-allowed"}


class PythonRuns:
    def __init__(self, options: Options, scratch: Path):
        self.options = options
        self.scratch = scratch
        for name in options.netns:
            netns.survey(name)  # Refuses a missing one before anything is printed.

    def plan(self) -> list[Run]:
        options, runs = self.options, [Run("accl")]
        for peer in options.against:
            built_in: list[dict[str, str]] = [{}]
            # Left alone, Open MPI gives ranks cores of their own only if there are at most two.
            if peer == "mpi" and not options.launch and 2 < options.ranks <= _cores():
                built_in.append(BOUND_TO_CORES)
            runs += [Run(peer, setting) for setting in options.settings_of(peer, built_in)]
        return runs

    def execute(self, run: Run, on_record: Callable[[Record], None]) -> None:
        if self.options.launch:
            self._execute_here(run, on_record)
            return
        task = self.scratch / uuid.uuid4().hex
        task.write_bytes(pickle.dumps((self.options, run.library)))
        words = [sys.executable, "-m", "accl.bench.worker", str(task)]
        environment = ONE_THREAD | dict(os.environ) | run.setting
        if run.library == "mpi":
            crowded = {"OMPI_MCA_mpi_yield_when_idle": "1"} if self.options.ranks > _cores() else {}
            words = ["mpirun", "-n", str(self.options.ranks), *words]
            commands = [Command(words, LOCAL_MPI | crowded | environment)]
        else:
            if self.options.netns:
                netns.forget_real_host(environment)
            places = netns.as_torchrun(self.options.netns, self.options.hosts, task.name)
            commands = [Command(words, environment | place) for place in places]
        run.failure = supervise(commands, on_record, self.options.timeout)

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
            run_rank(options, run.library, options.launch, None, alive)
        except Exception as error:  # Whatever a peer raises, the other results still stand.
            if run.library == "accl":
                raise
            run.failure = f"{type(error).__name__}: {error}"
        finally:
            faulthandler.cancel_dump_traceback_later()


def _cores() -> int:
    return len(os.sched_getaffinity(0))
