"""One rank's part in `accl tune`, from joining the group to saving the profile."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from accl._ranks import check_alike
from accl.communicator import Communicator
from accl.errors import Error, InvalidArgumentError, UnsupportedError
from accl.launcher import Launch
from accl.tune import profile
from accl.tune.cells import USUAL_BYTES, Cell, capacity_for, list_cells
from accl.tune.probe import HOST, Case, Memory, Probe, find_gpu
from accl.tune.search import Search
from accl.tuning import COLLECTIVES, Rule

Record = dict[str, Any]

CLOSING_SECONDS = 0.4  # Kept back for saving and leaving.
REPORT_SECONDS = 0.25
FLAGS_BYTES = 256  # Room for Request.flags.
# From here up a call is one long pipeline, so its rule serves any larger one.
STEADY_BYTES = 16 << 20
# A profile serves jobs under any of these, so it is made under none.
CLEARED = ("ACCL_ALGO", "ACCL_DETERMINISTIC")


@dataclass(frozen=True)
class Request:
    path: Path
    on_every_host: bool  # Any of them may hold rank 0 in a later job.
    budget: float
    began: float  # By time.monotonic().
    collectives: Sequence[str] = COLLECTIVES
    least_bytes: int = USUAL_BYTES[0]
    most_bytes: int = USUAL_BYTES[1]
    device: str | None = None  # "cpu" or "cuda". None: both, if every rank has a GPU.

    @property
    def flags(self) -> str:
        """Those on which the ranks must agree, since they search in step."""
        return (
            f"--budget {self.budget:.15g} --collectives {','.join(self.collectives)} "
            f"-b {self.least_bytes} -e {self.most_bytes}"
        ) + (f" --device {self.device}" if self.device else "")


def run_rank(request: Request, launch: Launch, send: Callable[[Record], None]) -> None:
    """Rank 0 sends records of progress, and at last one with "results"."""
    for name in CLEARED:
        os.environ.pop(name, None)
    os.environ["ACCL_PROFILE"] = "none"
    os.environ["ACCL_LOSSLESS"] = "0"  # The trials' data shrinks far more than a job's.
    with Communicator.from_env(name="tune", timeout=120) as comm:
        _check_flags(comm, request)
        _together(comm, lambda: profile.check_writable(request.path) if launch.rank == 0 else None)
        gpu = None if request.device == "cpu" else find_gpu(launch.local_rank)
        if _on_any_rank(comm, gpu is None):
            if request.device == "cuda":
                raise UnsupportedError(
                    "--device cuda needs a GPU, and CuPy or torch, on every rank"
                )
            gpu = None
        memories = [HOST] * (request.device != "cuda") + ([gpu] if gpu else [])
        clusters, outcome = tune(
            comm, memories, request, send if comm.rank == 0 else lambda _: None
        )
        if not any(row["before"] for row in outcome["results"]):
            raise InvalidArgumentError(
                f"a budget of {request.budget:g} s left no time to measure; nothing was saved"
            )
        save = partial(profile.save, request.path, clusters, not outcome["tried_socket_buffers"])
        aside = _together(comm, lambda: save() if comm.rank == 0 else None)
    if launch.rank != 0 and launch.local_rank == 0 and request.on_every_host:
        try:
            save()
        except Error as error:
            print(
                f"accl tune: the host of rank {launch.rank} keeps no copy: {error}", file=sys.stderr
            )
    if launch.rank == 0:
        send({**outcome, "kept_as": aside and str(aside)})


def tune(
    comm: Communicator, memories: Sequence[Memory], request: Request, send: Callable[[Record], None]
) -> tuple[list[profile.Cluster], Record]:
    """A collective. Returns a cluster for each memory, and what was measured."""
    clusters: list[profile.Cluster] = []
    outcome: Record = {"results": [], "socket_buffer": None, "tried_socket_buffers": False}
    end = request.budget - CLOSING_SECONDS
    buffer_bytes, last_report = None, 0.0

    def report(case: Case) -> None:
        nonlocal last_report
        if (now := time.monotonic()) - last_report > REPORT_SECONDS:
            last_report = now
            send({"at": now - request.began, "cuda": probe.cuda, **case._asdict()})

    for memory in memories:
        shape = comm.cluster_shape(memory.device)
        nbytes = capacity_for(request.collectives, request.most_bytes, comm.size)
        probe = Probe(comm, memory, nbytes, request.began)
        cells = list_cells(probe, request.collectives, request.least_bytes, request.most_bytes)
        # Where there are GPUs, their calls matter more.
        deadline = end if memory is memories[-1] else probe.now + (end - probe.now) / 3
        search = Search(probe, cells, deadline, report)
        if memory is memories[0] and (chosen := search.choose_socket_buffer()):
            buffer_bytes = chosen[0]
            outcome["socket_buffer"] = {"bytes": buffer_bytes, **asdict(chosen[1])}
        outcome["tried_socket_buffers"] |= search.tried_socket_buffers
        for cell in cells:
            cell.default = cell.best = replace(cell.default, socket_buffer_bytes=buffer_bytes)
        search.run()

        rules = [_rule_of(cell, cells) for cell in cells if cell.verdict]
        clusters.append(profile.Cluster(shape, rules))
        outcome["results"] += map(_row_of, cells)
    outcome["shapes"] = [cluster.shape for cluster in clusters]
    return clusters, outcome


def _rule_of(cell: Cell, cells: Sequence[Cell]) -> Rule:
    rule = cell.best
    top = max(one.default.min_bytes for one in cells if one.default.collective == rule.collective)
    is_steady = top >= STEADY_BYTES and (rule.slice_bytes or 0) * 4 <= top
    return replace(rule, max_bytes=None) if rule.min_bytes == top and is_steady else rule


def _row_of(cell: Cell) -> Record:
    verdict = cell.verdict
    return {
        **asdict(cell.best),
        "nbytes": cell.cases[0].nbytes,
        "before": verdict and verdict.before,
        "after": verdict and verdict.after,
    }


def _check_flags(comm: Communicator, request: Request) -> None:
    own = np.frombuffer(request.flags.encode().ljust(FLAGS_BYTES), np.uint8)
    every = np.empty((comm.size, FLAGS_BYTES), np.uint8)
    comm.all_gather(own, every)
    check_alike(f"got `{row.tobytes().decode().strip()}`" for row in every)


def _on_any_rank(comm: Communicator, condition: bool) -> bool:
    flag = np.array([condition])
    comm.all_reduce(flag, "max")
    return bool(flag[0])


def _together(comm: Communicator, action: Callable[[], Path | None]) -> Path | None:
    """Runs `action`. If it raises on a rank, the others end quietly, and leave the word to it."""
    try:
        result = action()
    except Error:
        _on_any_rank(comm, True)
        raise
    if _on_any_rank(comm, False):
        time.sleep(1)  # A launcher ends all ranks as soon as one has failed.
        raise SystemExit(1)
    return result
