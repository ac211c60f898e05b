"""Runs a function as the ranks of a job, in processes on this machine."""

import json
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from accl._exit_status import exit_status
from accl._spawn import netns
from accl._spawn.processes import (
    ONE_THREAD,
    Command,
    Record,
    end_with_parent,
    scratch_folder,
    supervise,
)
from accl.errors import Error
from accl.launcher import Launch, detect

Send = Callable[[Record], None]


def start_ranks(
    rank: Callable[[Launch, Send], None],
    count: int,
    namespaces: Sequence[str],
    on_record: Send,
    timeout: float,
) -> None:
    """Runs `rank`, which must pickle, in local processes, and passes on what rank 0 sends."""
    environment = ONE_THREAD | dict(os.environ)
    if namespaces:
        netns.forget_real_host(environment)
    hosts = netns.deal(count, namespaces)
    places = netns.as_torchrun(namespaces, hosts, uuid.uuid4().hex)
    with scratch_folder() as scratch:
        task = scratch / "task"
        task.write_bytes(pickle.dumps(rank))
        commands = [
            Command(
                [sys.executable, "-m", __name__, task, *namespaces[host:][:1]], environment | place
            )
            for host, place in zip(hosts, places, strict=True)
        ]
        if failure := supervise(commands, on_record, timeout, hint=""):
            raise Error(failure)


def _serve(task: str, namespace: str | None = None) -> None:
    end_with_parent()
    if namespace:
        netns.enter(namespace)
    rank = pickle.loads(Path(task).read_bytes())
    rank(detect(), lambda record: print(json.dumps(record), flush=True))


if __name__ == "__main__":
    sys.exit(exit_status(lambda: _serve(*sys.argv[1:])))
