"""Runs a function as the ranks of a job, in processes on this machine."""

import json
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from accl._exit_status import exit_status
from accl._spawn import netns
from accl._spawn.processes import Command, Send, end_with_parent, scratch_folder, supervise
from accl.errors import Error
from accl.launcher import Launch, detect

Rank = Callable[[Launch, Send], None]  # It must pickle, unless it is forked.

# Idle pools of these would compete with the ranks for cores. torchrun sets the first too.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def start_ranks(
    rank: Rank, count: int, namespaces: Sequence[str], on_record: Send, timeout: float
) -> None:
    """Passes on what rank 0 sends, and raises if a rank fails."""
    environments = local_environments(ONE_THREAD | os.environ, count, namespaces)
    with scratch_folder() as scratch:
        program = as_program(rank, namespaces, scratch)
        commands = [Command(program, environment) for environment in environments]
        if failure := supervise(commands, on_record, timeout, hint=""):
            raise Error(failure)


def local_environments(
    common: Mapping[str, str], count: int, namespaces: Sequence[str]
) -> list[dict[str, str]]:
    """Each rank's, as torchrun would make it."""
    environment = dict(common)
    if namespaces:
        netns.forget_real_host(environment)
    places = netns.as_torchrun(namespaces, netns.deal(count, namespaces), uuid.uuid4().hex)
    return [environment | place for place in places]


def as_program(rank: Rank, namespaces: Sequence[str], scratch: Path) -> list[str]:
    """The words that run `rank` in a new interpreter, under mpirun too."""
    task = scratch / uuid.uuid4().hex
    task.write_bytes(pickle.dumps(rank))
    return [sys.executable, "-m", __name__, str(task), *namespaces]


def as_fork(rank: Rank, namespaces: Sequence[str]) -> Callable[[], int]:
    return lambda: exit_status(lambda: _serve(rank, namespaces))


def _serve(rank: Rank, namespaces: Sequence[str]) -> None:
    end_with_parent()  # Which may be mpirun.
    launch = detect()
    assert launch
    if namespaces:
        netns.enter(namespaces[netns.deal(launch.size, namespaces)[launch.rank]])
    # Standard output is for records alone.
    with os.fdopen(os.dup(1), "w") as records:
        os.dup2(2, 1)
        rank(launch, lambda record: print(json.dumps(record), file=records, flush=True))


def _main(task: str, *namespaces: str) -> int:
    return exit_status(lambda: _serve(pickle.loads(Path(task).read_bytes()), namespaces))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
