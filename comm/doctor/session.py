"""One process of `accl doctor`: finds rank 0, and leads or serves."""

import argparse
import asyncio
import contextlib
import json
import os
import re
import resource
import socket
import sys
import threading
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import accl
from accl import _files, launcher
from accl._spawn import netns
from accl._spawn.processes import Command, running
from accl._text import printable
from accl.doctor import agent, checks, control, facts, summary_file
from accl.doctor.examination import Examination
from accl.doctor.report import Report
from accl.topo import discover

_SILENCE_SECONDS = 30  # Rank 0 speaks every second.


def run(arguments: argparse.Namespace) -> int:
    launch = launcher.detect()
    if launch is not None:
        if arguments.np is not None:
            raise accl.InvalidArgumentError(f"--np cannot be used under {launch.name}")
        return _take_part(launch, arguments)
    least = 2 if arguments.full else 1  # One rank alone would send nothing.
    with _local_ranks(arguments.np or max(len(discover().gpus), least), arguments) as launch:
        return _take_part(launch, arguments)


@contextlib.contextmanager
def _local_ranks(size: int, arguments: argparse.Namespace) -> Iterator[launcher.Launch]:
    """Makes this process rank 0, and starts the others."""
    own, *others = netns.rank_variables([0] * size, uuid.uuid4().hex)
    os.environ.update(own)
    words = [sys.executable, "-m", "accl", "doctor", f"--wait={arguments.wait}", "--no-torch"]
    with running([Command(words, os.environ | variables) for variables in others]):
        launch = launcher.detect()
        assert launch
        yield replace(launch, name="none")


def _find_rendezvous(launch: launcher.Launch) -> control.Rendezvous:
    # A job's name depends on whether all its ranks are local, about which they may disagree.
    as_if_spread = launcher.detect({**os.environ, "LOCAL_WORLD_SIZE": "0"}) or launch
    hosts = [launch.host] if launch.host else []
    if launch.local_size != launch.size and not hosts:
        hosts = _ask_mpi(launch)
    # The second is for a firewall that lets only the range through.
    first_of_range = re.match(r"\s*(\d{1,5})\s*[-:]", os.environ.get("ACCL_PORT_RANGE", ""))
    ports = [int(first_of_range[1])] if first_of_range else []
    return control.Rendezvous(
        as_if_spread.job, hosts, [p for p in (launch.port, *ports) if 0 < p < 65536]
    )


def _ask_mpi(launch: launcher.Launch) -> list[str]:
    try:
        if launch.name == "mpirun":
            from mpi4py import MPI

            return [MPI.COMM_WORLD.bcast(MPI.Get_processor_name())]
    except ImportError:
        pass
    raise accl.InvalidArgumentError(
        f"the job spans hosts, and {launch.name} does not say where rank 0 is: set MASTER_ADDR"
    )


def _take_part(launch: launcher.Launch, arguments: argparse.Namespace) -> int:
    rendezvous = _find_rendezvous(launch)
    report = Report(launch.name, launch.size)
    greeting = {
        "format": control.FORMAT,
        "version": accl.__version__,
        "rank": launch.rank,
        "size": launch.size,
        "local_rank": launch.local_rank,
        "name": socket.gethostname(),
        "pid": os.getpid(),
    }
    if launch.rank == 0 and (listener := control.listen_locally(rendezvous)):

        def serve_own_rank() -> None:
            agent.serve(*control.connect(rendezvous, greeting, 86400), None)

        # On a thread, so that there is a report even if this rank hangs in a driver.
        threading.Thread(target=serve_own_rank, daemon=True).start()
        return asyncio.run(_lead(report, rendezvous, listener, arguments))

    remedy = (
        "Check that rank 0 started, that MASTER_ADDR leads to its host, and that the port is open. "
        "If it was merely early or late, raise --wait."
    )
    try:
        status = agent.serve(
            *control.connect(rendezvous, greeting, arguments.wait), _SILENCE_SECONDS
        )
        if status is not None:
            return status
        trouble = "rank 0 died or hung during the checks, or its words were altered on their way"
    except OSError as error:
        trouble = f"rank {launch.rank} could not reach rank 0 within {arguments.wait:g} s ({error})"
    except control.OtherSecretError:
        trouble = f"rank {launch.rank} has another secret than rank 0, or only one of them has any"
        remedy = "Give all ranks the same ACCL_SECRET or ACCL_SECRET_FILE."
    # One report a host is enough. Rank 1 speaks for the host whose first rank is missing.
    if launch.local_rank != 0 and launch.rank != 1:
        print(f"accl doctor: {printable(trouble)}", file=sys.stderr)
        return 1
    report.problem("ranks", [0], trouble, remedy)
    report.ranks[launch.rank] = facts.gather(not arguments.no_torch)
    checks.check_all(report)
    return _publish(report, arguments)


async def _lead(
    report: Report,
    rendezvous: control.Rendezvous,
    local: socket.socket,
    arguments: argparse.Namespace,
) -> int:
    # It keeps a connection to every rank.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    listeners = [local]
    for port in dict.fromkeys(rendezvous.ports if rendezvous.hosts else ()):
        try:
            listeners.append(control.listen_on_port(rendezvous, port))
        except OSError as error:
            message = f"rank 0 cannot listen on port {port}: {os.strerror(error.errno or 0)}"
            report.problem("network", [0], message, "Change MASTER_PORT or ACCL_PORT_RANGE.")
    coordinator = control.Coordinator(rendezvous)
    heartbeat = asyncio.create_task(coordinator.heartbeat())
    await coordinator.admit(listeners, arguments.wait)
    examination = Examination(
        report, coordinator, arguments.wait, arguments.seconds, not arguments.no_torch
    )
    await examination.run()
    if arguments.full:
        await _go_on_in_full(examination, arguments.output)
    # Before any rank exits, since a launcher then ends the others.
    status = _publish(report, arguments)
    heartbeat.cancel()
    await coordinator.dismiss(status)
    return status


async def _go_on_in_full(examination: Examination, file: Path) -> None:
    report = examination.report

    def before(step: str) -> None:
        # So that a run that is killed, as when a GPU hangs its host, leaves what it has found.
        _files.write_json(file, summary_file.contents(report, complete=False))
        print(f"accl doctor: checking {step}", file=sys.stderr, flush=True)

    try:
        await examination.run_calls(before)
        _files.write_json(file, summary_file.contents(report, complete=True))
        print(f"accl doctor: wrote {printable(str(file))}", file=sys.stderr, flush=True)
    except accl.SystemCallError as error:
        report.problem("output", [0], str(error), "Name another file with --output.")


def _publish(report: Report, arguments: argparse.Namespace) -> int:
    report.findings.sort(key=lambda finding: finding.level != "problem")
    if arguments.json:
        print(json.dumps(report.as_json(), indent=2), flush=True)
    else:
        from accl.doctor import display

        display.show(report)
    return 0 if report.ok else 1
