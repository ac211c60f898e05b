"""The `accl tune` command. The tuner is accl.tune."""

import argparse
import functools
import sys
import time
from pathlib import Path

from accl import setting
from accl.cli.arguments import rank_count, refuse, seconds, some_of
from accl.cli.bench import flags
from accl.errors import InvalidArgumentError
from accl.launcher import Launch, detect
from accl.sizes import parse_size
from accl.tuning import COLLECTIVES

LARGEST = 1 << 30


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "measure this cluster, and save a profile that later jobs follow"
    parser = subparsers.add_parser("tune", help=summary, description=summary)
    add = parser.add_argument
    add("--budget", type=seconds, default=60.0, metavar="S", help="seconds at most (60)")
    add(
        "--collectives",
        type=some_of(COLLECTIVES),
        default=COLLECTIVES,
        metavar="LIST",
        help="as all_reduce,all_gather (all)",
    )
    add("-b", "--minbytes", type=parse_size, default="4K", metavar="SIZE", help="first size (4K)")
    add("-e", "--maxbytes", type=parse_size, default="32M", metavar="SIZE", help="last size (32M)")
    add("--device", choices=("cpu", "cuda"), help="tune only this memory (both, if there are GPUs)")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the profile (ACCL_PROFILE, or the cache's)",
    )
    add("--np", type=rank_count(2), metavar="N", help="start N local processes")
    add(
        "--netns", type=flags.names, default=(), metavar="LIST", help="network namespaces, as hosts"
    )
    parser.set_defaults(run=functools.partial(_tune, parser))


def _tune(parser: argparse.ArgumentParser, given: argparse.Namespace) -> int:
    began, launch = time.monotonic(), detect()
    from accl._spawn.ranks import start_ranks
    from accl.tune import profile, session  # With NumPy, which other commands need not wait for.
    from accl.tune.display import Display

    usual = profile.default_path()
    path = given.output or usual
    try:
        _check(given, launch, path)
    except InvalidArgumentError as error:
        parser.error(str(error))
    assert path
    request = session.Request(
        path=path.absolute(),
        on_every_host=not given.output and not given.np,
        budget=given.budget,
        began=began,
        collectives=given.collectives,
        least_bytes=given.minbytes,
        most_bytes=given.maxbytes,
        device=given.device,
    )
    if launch and launch.rank != 0:
        session.run_rank(request, launch, lambda _: None)
        return 0
    for name in session.CLEARED:
        if setting(name) not in ("auto", "0"):
            print(
                f"accl tune: {name} is left out, since a profile serves every job", file=sys.stderr
            )
    with Display(request) as display:
        if launch:
            session.run_rank(request, launch, display.take)
        else:
            profile.check_writable(request.path)
            rank = functools.partial(session.run_rank, request)
            start_ranks(rank, given.np, given.netns, display.take, given.budget + 120)
    display.print_outcome()
    if given.output and given.output != usual:
        print("Jobs follow it if ACCL_PROFILE names it.")
    return 0


def _check(given: argparse.Namespace, launch: Launch | None, path: Path | None) -> None:
    refuse(not path, "ACCL_PROFILE is none, or there is no home folder: name a file with -o")
    refuse(launch and given.np, "--np starts ranks, but a launcher has done so already")
    refuse(not launch and not given.np, "run this under torchrun, mpirun or srun, or give --np")
    refuse(launch and launch.size < 2, "one rank has nothing to tune")
    flags.check_hosts(given.netns, None, launch.size if launch else given.np, launch)
    refuse(given.minbytes > given.maxbytes, "the first size (-b) is above the last (-e)")
    refuse(given.maxbytes > LARGEST, "the last size (-e) may be 1G at most")
