"""The flags of `accl doctor`."""

import argparse
from pathlib import Path

from accl.cli.arguments import refuse, seconds, whole


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "check the build, settings, GPUs and the network between ranks"
    parser = subparsers.add_parser(
        "doctor",
        help=summary,
        description=f"{summary}. Start it as the job is started: alone, or under torchrun, mpirun "
        "or srun. It exits with 1 if it finds a problem.",
    )
    parser.add_argument(
        "--np",
        type=whole(1, 256),
        metavar="N",
        help="start N ranks on this machine (default, with no launcher: one for each GPU)",
    )
    parser.add_argument(
        "--wait",
        type=seconds,
        default=30.0,
        metavar="SECONDS",
        help="how long to wait for ranks to arrive, and for each check (default: 30)",
    )
    parser.add_argument(
        "--seconds",
        type=seconds,
        default=20.0,
        help="about how long to measure links, and again to confirm slow ones. With --full, each "
        "kind of call gets half of it (default: 20)",
    )
    parser.add_argument(
        "--full",
        action="store_true",
        help="also check and time every call, and several groups at once, which takes minutes, "
        "and write a file to send to ACCL's developers",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="where rank 0 writes that file (default: accl-doctor.json)",
    )
    parser.add_argument("--no-torch", action="store_true", help="do not import and check torch")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from accl.doctor import session

    refuse(arguments.output and not arguments.full, "--output needs --full")
    arguments.output = arguments.output or Path("accl-doctor.json")
    return session.run(arguments)
