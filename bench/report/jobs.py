"""Turns the testbeds that were asked for into commands that this machine can run."""

import argparse
import shlex
from dataclasses import dataclass, field

from accl.bench.report.machine import Machine
from accl.bench.report.testbeds import BY_NAME, Testbed

HOSTS = "host0,host1"  # As a job is shown. It runs in hosts with names of their own.


@dataclass(frozen=True)
class Job:
    testbed: Testbed
    name: str
    words: list[str]

    @property
    def command(self) -> str:
        return shlex.join(self.words)


@dataclass
class Schedule:
    jobs: list[Job] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # What, and why.


def make_schedule(flags: argparse.Namespace, machine: Machine) -> Schedule:
    schedule = Schedule()
    for testbed in map(BY_NAME.__getitem__, flags.testbed):
        if reason := _obstacle(testbed, machine):
            schedule.skipped[testbed.name] = reason
        elif testbed.kind == "script":
            schedule.jobs.append(Job(testbed, testbed.name, shlex.split(testbed.flags)))
        elif testbed.kind == "train":
            words = ["accl", "bench", "train", *shlex.split(testbed.flags), *_hosts(testbed)]
            schedule.jobs.append(
                Job(testbed, testbed.name, [*words, "--against", ",".join(testbed.peers)])
            )
        else:
            _add_sweeps(schedule, testbed, flags, machine)
    return schedule


def _obstacle(testbed: Testbed, machine: Machine) -> str | None:
    for need in (*testbed.needs, *(["namespaces"] if testbed.network else [])):
        if reason := machine.lacks(need):
            return reason
    if machine.cores < testbed.cores:
        return f"it needs {testbed.cores} cores, and there are {machine.cores}"
    return None


def _add_sweeps(
    schedule: Schedule, testbed: Testbed, flags: argparse.Namespace, machine: Machine
) -> None:
    types = list(testbed.types)
    if flags.datatype:
        asked = [element.label for element in flags.datatype]
        types = [name for name in asked if name in types or "--compression" not in testbed.flags]
    is_numpy = "--np" in testbed.flags and "--api" not in testbed.flags
    if is_numpy and "bfloat16" in types and (reason := machine.lacks("ml_dtypes")):
        types.remove("bfloat16")
        schedule.skipped[f"{testbed.name} in bfloat16"] = reason
    sizes, factor = _sizes(testbed, flags)
    collectives = [name for name in flags.collective if name in testbed.collectives]
    if not (types and sizes and collectives):
        schedule.skipped[testbed.name] = "the flags leave none of its collectives, types or sizes"
        return

    words = shlex.split(testbed.flags)
    (peer,) = testbed.peers
    if reason := machine.lacks(peer):
        schedule.skipped[f"{testbed.name} against {peer}"] = reason
        words = words[: words.index("--setting")] if "--setting" in words else words
    else:
        words += ["--against", peer]
        words += ["--nccl-lib", str(flags.nccl_lib)] if peer == "nccl" and flags.nccl_lib else []
        words += [f"--mpi={folder}" for folder in flags.mpi if peer == "mpi"]
    words += [
        *_hosts(testbed),
        "-d",
        ",".join(types),
        "-b",
        _short(sizes[0]),
        "-e",
        _short(sizes[-1]),
    ]
    length = [] if "-n" in words else ["--seconds", f"{flags.seconds:g}"]
    words += ["-f", str(factor), *length, "--repeats", str(flags.repeats)]
    for collective in collectives:
        # No peer but MPI has an all-to-all in place.
        half = "out-of-place" if collective == "all_to_all" else "in-place"
        command = ["accl", "bench", collective, *words, "--only", half]
        schedule.jobs.append(Job(testbed, f"{testbed.name}.{collective}", command))


def _sizes(testbed: Testbed, flags: argparse.Namespace) -> tuple[list[int], int]:
    size, last, factor = testbed.sizes
    factor = flags.stepfactor or factor
    sizes = []
    while size <= (last if flags.maxbytes is None else min(last, flags.maxbytes)):
        sizes += [size] if size >= (flags.minbytes or 0) else []
        size *= factor
    return sizes, factor


def _hosts(testbed: Testbed) -> list[str]:
    return ["--netns", HOSTS, "--wire-rate", testbed.network[0]] if testbed.network else []


def _short(size: int) -> str:
    return f"{size >> 20}M" if size % (1 << 20) == 0 else f"{size >> 10}K"
