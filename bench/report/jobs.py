"""Turns the beds that were asked for into commands that this machine can run."""

import argparse
import shlex
from dataclasses import dataclass, field

from accl.bench.report.beds import BY_NAME, Bed
from accl.bench.report.machine import Machine

HOSTS = "host0,host1"  # As a job is shown. It runs in hosts with names of their own.


@dataclass(frozen=True)
class Job:
    bed: Bed
    name: str
    words: list[str]

    @property
    def command(self) -> str:
        return shlex.join(self.words)


@dataclass
class Agenda:
    jobs: list[Job] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # What, and why.


def make_agenda(flags: argparse.Namespace, machine: Machine) -> Agenda:
    agenda = Agenda()
    for bed in map(BY_NAME.__getitem__, flags.bed):
        if reason := _obstacle(bed, machine):
            agenda.skipped[bed.name] = reason
        elif bed.kind == "script":
            agenda.jobs.append(Job(bed, bed.name, shlex.split(bed.flags)))
        elif bed.kind == "train":
            words = ["accl", "bench", "train", *shlex.split(bed.flags), *_hosts(bed)]
            agenda.jobs.append(Job(bed, bed.name, [*words, "--against", ",".join(bed.peers)]))
        else:
            _add_sweeps(agenda, bed, flags, machine)
    return agenda


def _obstacle(bed: Bed, machine: Machine) -> str | None:
    for need in (*bed.needs, *(["namespaces"] if bed.network else [])):
        if reason := machine.lacks(need):
            return reason
    if machine.cores < bed.cores:
        return f"it needs {bed.cores} cores, and there are {machine.cores}"
    return None


def _add_sweeps(agenda: Agenda, bed: Bed, flags: argparse.Namespace, machine: Machine) -> None:
    types = list(bed.types)
    if flags.datatype:
        asked = [element.label for element in flags.datatype]
        types = [name for name in asked if name in types or "--compression" not in bed.flags]
    is_numpy = "--np" in bed.flags and "--api" not in bed.flags
    if is_numpy and "bfloat16" in types and (reason := machine.lacks("ml_dtypes")):
        types.remove("bfloat16")
        agenda.skipped[f"{bed.name} in bfloat16"] = reason
    sizes, factor = _sizes(bed, flags)
    collectives = [name for name in flags.collective if name in bed.collectives]
    if not (types and sizes and collectives):
        agenda.skipped[bed.name] = "the flags leave none of its collectives, types or sizes"
        return

    words = shlex.split(bed.flags)
    (peer,) = bed.peers
    if reason := machine.lacks(peer):
        agenda.skipped[f"{bed.name} against {peer}"] = reason
        words = words[: words.index("--setting")] if "--setting" in words else words
    else:
        words += ["--against", peer]
        words += ["--nccl-lib", str(flags.nccl_lib)] if peer == "nccl" and flags.nccl_lib else []
    words += [*_hosts(bed), "-d", ",".join(types), "-b", _short(sizes[0]), "-e", _short(sizes[-1])]
    words += ["-f", str(factor), "--seconds", f"{flags.seconds:g}", "--repeats", str(flags.repeats)]
    for collective in collectives:
        # No peer but MPI has an all-to-all in place.
        half = "out-of-place" if collective == "all_to_all" else "in-place"
        command = ["accl", "bench", collective, *words, "--only", half]
        agenda.jobs.append(Job(bed, f"{bed.name}.{collective}", command))


def _sizes(bed: Bed, flags: argparse.Namespace) -> tuple[list[int], int]:
    size, last, factor = bed.sizes
    factor = flags.stepfactor or factor
    sizes = []
    while size <= (last if flags.maxbytes is None else min(last, flags.maxbytes)):
        sizes += [size] if size >= (flags.minbytes or 0) else []
        size *= factor
    return sizes, factor


def _hosts(bed: Bed) -> list[str]:
    return ["--netns", HOSTS, "--wire-rate", bed.network[0]] if bed.network else []


def _short(size: int) -> str:
    return f"{size >> 20}M" if size % (1 << 20) == 0 else f"{size >> 10}K"
