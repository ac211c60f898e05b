"""The flags of `accl bench report`."""

import argparse
import fnmatch
from pathlib import Path

from accl.bench.report.testbeds import BY_NAME, COLLECTIVES
from accl.cli.arguments import refuse, seconds, some_of, whole
from accl.cli.bench import flags as kinds
from accl.launcher import detect
from accl.sizes import parse_size


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to measure; everything, unless narrowed").add_argument
    add(
        "--bed",
        dest="testbed",
        type=testbeds,
        default=tuple(BY_NAME),
        metavar="LIST",
        help=f"the testbeds: any of {', '.join(BY_NAME)}; * matches any text",
    )
    add(
        "--collective",
        type=some_of(COLLECTIVES),
        default=COLLECTIVES,
        metavar="LIST",
        help=f"any of {', '.join(COLLECTIVES)}",
    )
    add("-d", "--datatype", type=kinds.elements, metavar="LIST", help="(float,bfloat16)")
    add("-b", "--minbytes", type=parse_size, metavar="SIZE", help="leave out smaller sizes")
    add("-e", "--maxbytes", type=parse_size, metavar="SIZE", help="leave out larger sizes")
    add("-f", "--stepfactor", type=whole(2), metavar="N", help="factor between sizes")
    add("--seconds", type=seconds, default=0.05, metavar="S", help="of a repeat (0.05)")
    add("--repeats", type=whole(1), default=3, metavar="N", help="report their median (3)")
    add("--nccl-lib", type=Path, metavar="FILE", help="libnccl.so.2, gzipped or not (the wheel's)")
    kinds.add_mpi_flag(add)

    add = parser.add_argument_group("the report").add_argument
    add("-o", "--output", type=Path, default="accl-report", metavar="FOLDER", help="(accl-report)")
    add("--budget", type=seconds, metavar="S", help="start no job after this long")
    add("--plot-format", choices=("png", "svg"), default="png", help="(png)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="do not repeat jobs that the folder has whole")
    add("--list", action="store_true", help="only print the jobs, and what would be skipped")
    add("--redraw", action="store_true", help="only write the report anew from the folder's jobs")


def run(flags: argparse.Namespace) -> int:
    from accl.bench.report.session import report

    folder = flags.output
    refuse(detect(), "a report starts its own ranks: run it once, without a launcher")
    refuse(flags.nccl_lib and not flags.nccl_lib.is_file(), f"there is no file {flags.nccl_lib}")
    refuse(flags.redraw and not (folder / "jobs").is_dir(), f"{folder} holds no report to redraw")
    return report(flags)


def testbeds(text: str) -> tuple[str, ...]:
    chosen: list[str] = []
    for pattern in text.split(","):
        if not (names := fnmatch.filter(BY_NAME, pattern)):
            raise argparse.ArgumentTypeError(f"{pattern!r} matches none of {', '.join(BY_NAME)}")
        chosen += names
    return tuple(dict.fromkeys(chosen))
