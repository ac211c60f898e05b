"""One Python rank of a sweep. `accl bench --np N` runs this module in each process."""

import contextlib
import json
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path

from accl._exit_status import exit_status
from accl._spawn import netns
from accl._spawn.processes import Record, end_with_parent
from accl.bench.libraries import Library
from accl.bench.options import Options
from accl.bench.rank import Rank
from accl.launcher import Launch, detect


def run_rank(
    options: Options,
    name: str,
    launch: Launch,
    store_file: Path | None,
    send: Callable[[Record], None],
) -> None:
    with contextlib.closing(_connect(options, name, launch, store_file)) as library:
        send({"version": library.version})
        rank = Rank(options, library, launch.rank, send)
        for index, trial in enumerate(options.trials):
            if library.supports(trial):
                send({"trial": index, **rank.measure(trial)})
        library.barrier()


def _connect(options: Options, name: str, launch: Launch, store_file: Path | None) -> Library:
    # Each is imported only if wanted: torch takes seconds, and mpi4py starts MPI.
    if name == "mpi":
        from accl.bench.libraries.mpi import Mpi

        return Mpi(launch)
    if name == "gloo" or options.api == "torch":
        from accl.bench.libraries.torch_distributed import TorchDistributed

        return TorchDistributed(name, launch, store_file)
    from accl.bench.libraries.communicator import Accl

    return Accl(options.compression if name == "accl" else None)


def main(task: Path) -> None:
    end_with_parent()  # Which may be mpirun.
    options, name = pickle.loads(task.read_bytes())
    launch = detect()
    assert launch
    if options.netns:
        netns.enter(options.netns[options.hosts[launch.rank]])
    # Standard output is for records alone.
    with os.fdopen(os.dup(1), "w") as records:
        os.dup2(2, 1)

        def send(record: Record) -> None:
            if launch.rank == 0:
                print(json.dumps(record), file=records, flush=True)

        run_rank(options, name, launch, task.with_suffix(".store"), send)


if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(Path(sys.argv[1]))))
