"""`accl verdict`: why a job failed, stood still or was slow, by the records of its ranks."""

import argparse
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path

from accl import _files
from accl._text import count, printable
from accl.cli import dump_files
from accl.diagnose import groups, records, torch_format
from accl.diagnose.cause import find_cause
from accl.diagnose.holdups import Holdups
from accl.diagnose.jobs import Job, sort_into_jobs
from accl.errors import InvalidArgumentError

ALL_IS_WELL = "no rank is behind, none waits in a call, and no group has failed"


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "say why a job failed, hung or was slow, from the records in ACCL_DUMP_DIR"
    parser = subparsers.add_parser("verdict", help=summary, description=summary)
    parser.add_argument(
        "paths", metavar="FOLDER", nargs="+", type=Path, help="a folder of records, or one record"
    )
    parser.add_argument(
        "--torch-traces",
        metavar="FOLDER",
        type=Path,
        help="also write the records there as torch's flight recorder would, for torchfrtrace",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    paths = dump_files.find(arguments.paths, ("record.json", "journal"), "ACCL_DUMP_DIR")
    verdicts = judge(sort_into_jobs(dump_files.load_all(paths, "record", records.load)))
    if not verdicts:
        raise InvalidArgumentError("no group in these records had formed")
    for line in _joined(verdicts):
        print(printable(line))
    if arguments.torch_traces:
        for rank, process in verdicts[0][0].processes.items():
            dump = torch_format.convert({member.record for member in process.members})
            _files.write_private(arguments.torch_traces / f"rank_{rank}", pickle.dumps(dump))


def judge(jobs: Iterable[Job]) -> list[tuple[Job, list[str]]]:
    """The jobs that went wrong come first."""
    causes = sorted(((job, find_cause(job)) for job in jobs), key=lambda pair: not pair[1])
    return [(job, list(_verdict(job, cause))) for job, cause in causes]


def _joined(verdicts: list[tuple[Job, list[str]]]) -> Iterator[str]:
    yield from verdicts[0][1]
    others = [(job, lines) for job, lines in verdicts[1:] if lines[0] != ALL_IS_WELL]
    for job, lines in others:
        yield from ("", f"another run, which ended at {groups.as_local_time(job.time)}:", *lines)
    if quiet := len(verdicts) - 1 - len(others):
        yield from ("", f"in {count(quiet, 'other run')}, no rank waits")


def _verdict(job: Job, cause: list[str]) -> Iterator[str]:
    """The opening lines, and after an empty one, the detail."""
    holdups = Holdups(job)
    described = [groups.describe(job, group) for group in job.groups.values()]
    detail = [line for lines in described for line in lines]
    usual = "no call had stood still for long" if detail else ALL_IS_WELL
    if job.first_sigterm:
        usual = "the job got SIGTERM, and no rank was behind"
    first, *rest = cause or holdups.summary() or [usual]
    yield first
    yield from (f"  {line}" for line in rest)
    if detail and (quiet := sum(not lines for lines in described)):
        detail.append(f"in {count(quiet, 'other group')}, no rank waits")
    for part in (detail, holdups.table()):
        if part:
            yield from ("", *part)
