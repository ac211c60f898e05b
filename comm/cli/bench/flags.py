"""The flags and argparse types that the benchmarks share, with each other and with `accl tune`."""

import argparse
import importlib.util
import math
import re
from collections.abc import Callable
from pathlib import Path

from accl.bench.elements import ELEMENTS, NCCL_ELEMENTS, NCCL_OPS, OPS, Element
from accl.cli.arguments import new_file, refuse, some_of, whole
from accl.launcher import Launch

PEERS = ("gloo", "mpi", "nccl", "uncompressed")


def add_host_flags(add: Callable[..., object]) -> None:
    add("--netns", type=names, default=(), metavar="LIST", help="network namespaces, as hosts")
    add("--wire-rate", type=rate, metavar="RATE", help="what a host can send, such as 2gbit")


def check_hosts(
    netns: tuple[str, ...], wire_rate: float | None, ranks: int, launch: Launch | None
) -> None:
    refuse(wire_rate and len(netns) < 2, "--wire-rate needs two or more hosts in --netns")
    refuse(len(netns) > ranks, f"{len(netns)} namespaces need as many ranks: see --np")
    refuse(netns and launch, "--netns places ranks that this command starts, not a launcher's")
    refuse(
        launch and launch.local_size < launch.size and not launch.host,
        "ranks on several hosts need MASTER_ADDR set to rank 0's host (mpirun -x MASTER_ADDR=...)",
    )


def picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .png, .svg or .pdf")
    if not importlib.util.find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("a plot needs matplotlib installed")
    return new_file(text)


def rate(text: str) -> float:
    """Bytes a second, from a rate as `tc` writes it."""
    match = re.fullmatch(r"(\d+\.?\d*)([kmg]?)bit", text.lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate such as 500mbit or 2gbit")
    return float(match[1]) * math.pow(1000, ("", "k", "m", "g").index(match[2])) / 8


def root(text: str) -> int | None:
    return None if text == "all" else whole(0)(text)


def elements(text: str) -> tuple[Element, ...]:
    if text == "all":
        return NCCL_ELEMENTS
    known = {name: element for element in ELEMENTS for name in (element.label, element.name)}
    return tuple(known[name] for name in some_of(tuple(known), "all")(text))


def ops(text: str) -> tuple[str, ...]:
    return NCCL_OPS if text == "all" else some_of(OPS, "all")(text.replace("premul_sum", "mulsum"))


def names(text: str) -> tuple[str, ...]:
    listed = tuple(text.split(","))
    if len(set(listed)) < len(listed) or not all(re.fullmatch(r"\w[\w.-]*", n) for n in listed):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of different names")
    return listed


def setting(text: str, libraries: tuple[str, ...] = PEERS) -> tuple[str, dict[str, str]]:
    peer, _, rest = text.partition(":")
    words = [] if rest == "default" else rest.split()
    if peer not in libraries or not rest or not all(re.match(r"\w+=", word) for word in words):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like 'nccl:NCCL_MAX_CTAS=2 NCCL_PROTO=Simple' or 'gloo:default'"
        )
    return peer, {name: value for name, _, value in (word.partition("=") for word in words)}


def add_mpi_flag(add: Callable[..., object]) -> None:
    add(
        "--mpi",
        type=_mpi_folder,
        action="append",
        default=[],
        metavar="FOLDER",
        help="also time the MPI that is installed there, and UCC if it has that; may be repeated",
    )


def _mpi_folder(text: str) -> Path:
    folder = Path(text).absolute()
    for pattern in ("bin/mpirun", "lib/libmpi.so*"):
        if not any(folder.glob(pattern)):
            raise argparse.ArgumentTypeError(f"{folder} has no {pattern.rstrip('*')}")
    return folder
