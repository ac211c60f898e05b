"""`accl top`: a live view of this user's running jobs."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Iterator

from accl._text import aligned, count, printable
from accl.cli.arguments import seconds, whole
from accl.diagnose import live
from accl.diagnose.cause import find_cause
from accl.diagnose.holdups import Holdups
from accl.diagnose.jobs import Job, Process
from accl.diagnose.records import Operation, Record, innermost
from accl.diagnose.waits import Waits
from accl.errors import InvalidArgumentError

NO_ANSWER = "gave no answer"
HEADINGS = ("rank", "host", "pid", "calls/s", "MB/s", "waiting", "awaited", "now")

Earlier = dict[tuple[str, int], Record]  # By process and rank.


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "show what each rank of your running jobs is doing, and who is behind"
    parser = subparsers.add_parser("top", help=summary, description=summary)
    parser.add_argument("--pid", type=whole(1), help="only the job that has a rank in this process")
    parser.add_argument(
        "--interval",
        metavar="SECONDS",
        type=seconds,
        default=1.0,
        help="between two looks (default: %(default)s)",
    )
    parser.add_argument(
        "--once",
        action="store_true",
        help="print one view with every rank, and exit (the default unless on a terminal)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.once or not sys.stdout.isatty():
        views = _views(arguments.pid, arguments.interval)
        next(views)  # Rates take two looks.
        print(*map(printable, _lines(*next(views), most_rows=None)), sep="\n")
        return
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, vertical_overflow="crop") as screen:
        for jobs, earlier in _views(arguments.pid, arguments.interval):
            room = max(screen.console.height // max(len(jobs), 1) - 8, 4)
            text = "\n".join(map(printable, _lines(jobs, earlier, room)))
            screen.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
            if not jobs:
                return


def _views(pid: int | None, interval: float) -> Iterator[tuple[list[Job], Earlier]]:
    earlier: Earlier | None = None
    while True:
        jobs = [
            job
            for job in sorted(live.find_jobs(), key=lambda job: min(job.groups))
            if pid is None or any(one.record.pid == pid for one in job.processes.values())
        ]
        if not jobs and earlier is None:
            where = "on this host" if pid is None else f"in process {pid}"
            raise InvalidArgumentError(
                f"no rank of yours answers {where}. Run this as the job's user, in its container"
            )
        yield jobs, earlier or {}
        processes = (process for job in jobs for process in job.processes.values())
        earlier = {_key(process.record): process.record for process in processes}
        time.sleep(interval)


def _key(record: Record) -> tuple[str, int]:
    return record.process, record.rank


def _lines(jobs: list[Job], earlier: Earlier, most_rows: int | None) -> list[str]:
    lines: list[str] = []
    for job in jobs:
        lines += [""] * bool(lines) + list(_describe(job, earlier, most_rows))
    return lines or ["the job has ended"]


def _describe(job: Job, earlier: Earlier, most_rows: int | None) -> Iterator[str]:
    hosts = {process.record.host for process in job.processes.values()}
    yield f"a job of {count(len(job.ranks), 'rank')} on {count(len(hosts), 'host')}"
    silent = job.ranks - job.processes.keys()
    first, *rest = (
        find_cause(job, NO_ANSWER)
        or [f"{job.name(silent)} {NO_ANSWER}: gone, frozen or cut off"] * bool(silent)
        or Holdups(job).summary()
        or ["no rank is behind"]
    )
    yield first
    yield from (f"  {line}" for line in rest)

    rates: dict[int, list[str]] = {}
    awaited: dict[int, float] = defaultdict(float)  # The most that any one rank waited for it.
    waits = Waits(job, job.time)
    for rank, process in job.processes.items():
        now, before = process.record, earlier.get(_key(process.record))
        if before is None or (span := now.time - before.time) <= 0:
            continue
        waited = {peer.rank: peer.wait_seconds for peer in before.peers}
        shares = {p.rank: (p.wait_seconds - waited.get(p.rank, 0)) / span for p in now.peers}
        # The totals get a wait only when it is over.
        throughout = [call for call in _running(process) if call.seconds >= span]
        shares |= {peer: 1.0 for call in throughout for peer in waits.lacking(call)}
        waiting = 1.0 if throughout else sum(shares.values())
        for peer, share in shares.items():
            awaited[peer] = max(awaited[peer], share)
        calls, moved = (now.calls - before.calls) / span, (now.bytes - before.bytes) / span
        rates[rank] = [f"{calls:.0f}", f"{moved / 1e6:.1f}", _percent(waiting)]

    def interest(rank: int) -> tuple[bool, bool, float]:
        process = job.processes.get(rank)
        is_in_call = bool(process and _running(process))
        return process is not None, awaited[rank] < 0.2 and is_in_call, -awaited[rank]

    rows: list[list[str]] = [list(HEADINGS)]
    for rank in sorted(sorted(sorted(job.ranks), key=interest)[:most_rows]):
        if rank in silent:
            rows.append([str(rank), *[""] * 6, NO_ANSWER])
            continue
        process = job.processes[rank]
        figures = [*rates[rank], _percent(awaited[rank])] if rank in rates else [""] * 4
        record = process.record
        rows.append([str(rank), record.host, str(record.pid), *figures, _doing(process)])
    yield ""
    yield from aligned(rows, right=(0, 2, 3, 4, 5, 6))
    if hidden := len(job.ranks) - len(rows) + 1:
        yield f"and {count(hidden, 'more rank')}, which --once shows"


def _percent(share: float) -> str:
    return f"{min(max(share, 0), 1):.0%}"


def _running(process: Process) -> list[Operation]:
    return [call for call in process.operations if call.state == "running" and call.is_awaited]


def _doing(process: Process) -> str:
    for call in _running(process)[:1]:
        site = f", at {innermost(call.site)}" if call.site else ""
        return f'{call} in group "{call.member.group_name}" for {call.seconds:.1f} s{site}'
    place = process.record.main_thread
    if any(call.state == "queued" for call in process.operations):
        return "its stream has not reached its CUDA calls"
    return f"in no call, at {place}" if place else "in no call"
