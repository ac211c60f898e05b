"""One Python rank of a sweep."""

import contextlib
from pathlib import Path

from accl._spawn.processes import Send
from accl.bench.libraries import Library
from accl.bench.options import Options
from accl.bench.rank import Rank
from accl.launcher import Launch


def run_rank(
    options: Options,
    name: str,
    store_file: Path | None,
    launch: Launch,
    send: Send,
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
