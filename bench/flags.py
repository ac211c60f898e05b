"""The flags of a size sweep, each parsed on its own. options.py checks them against each other."""

import argparse
import importlib.util
import math
import re
from collections.abc import Callable
from pathlib import Path

from accl._arguments import new_file, rank_count, seconds, some_of, whole
from accl.bench.elements import COMPRESSIONS, ELEMENTS, NCCL_ELEMENTS, NCCL_OPS, OPS, Element
from accl.sizes import parse_size

PEERS = ("gloo", "mpi", "nccl", "uncompressed")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("as in nccl-tests").add_argument
    add("-b", "--minbytes", type=parse_size, default="32M", metavar="SIZE", help="first size (32M)")
    add("-e", "--maxbytes", type=parse_size, default="32M", metavar="SIZE", help="last size (32M)")
    add("-i", "--stepbytes", type=parse_size, metavar="SIZE", help="step between sizes (1M)")
    add("-f", "--stepfactor", type=whole(1), default=1, metavar="N", help="factor between sizes")
    add("-n", "--iters", type=whole(1), metavar="N", help="timed calls in a repeat (20)")
    add("-w", "--warmup_iters", type=whole(0), default=1, metavar="N", help="untimed calls (1)")
    add("-d", "--datatype", type=elements, default="float", help="a type, or all (float)")
    add("-o", "--op", type=ops, default="sum", help="a reduction, or all (sum)")
    add("-r", "--root", type=root, default=0, help="a rank, or all (0)")
    add("-c", "--check", type=whole(0), default=1, metavar="N", help="checked calls (1)")
    add("-g", "--ngpus", type=whole(1), metavar="N", help="GPU ranks for each of -t (1)")
    add("-t", "--nthreads", type=whole(1), metavar="N", help="thread ranks in a process (1)")
    add("-G", "--cudagraph", type=whole(0), default=0, metavar="N", help="graph replays (0)")
    add("-R", "--local_register", type=int, choices=(0, 1), default=0, help="register buffers (0)")
    add("-J", "--output_file", type=new_file, metavar="FILE", help="also write the results as JSON")
    add("-T", "--timeout", type=seconds, default=120.0, metavar="S", help="limit on a step (120)")

    add = parser.add_argument_group("ranks and timing").add_argument
    add("--np", type=rank_count(), metavar="N", help="start N local processes")
    add("--device", choices=("cpu", "cuda"), help="cpu, unless -g, -G or NCCL is asked for")
    add("--api", choices=("python", "torch", "native"), help="what ACCL is called through")
    add("--repeats", type=whole(1), default=3, metavar="N", help="report their median (3)")
    add("--seconds", type=seconds, metavar="S", help="instead of -n: how long a repeat should last")
    add("--only", choices=("in-place", "out-of-place"), help="skip the other half of the table")
    add("--compression", choices=COMPRESSIONS, help="what ACCL sends float32 as, between hosts")
    add("--matmul", action="store_true", help="run a matrix product meanwhile, and give its speed")
    add("--plot", type=picture, metavar="FILE", help="also draw a .png, .svg or .pdf")

    add = parser.add_argument_group("peers and limits").add_argument
    add(
        "--against",
        type=some_of(PEERS),
        default=(),
        metavar="LIST",
        help="any of gloo,mpi,nccl,uncompressed",
    )
    add(
        "--setting",
        type=setting,
        action="append",
        default=[],
        metavar="'PEER:NAME=VALUE ...'",
        help="an environment to run a peer in, or PEER:default; replaces its built-in list",
    )
    add("--nccl-lib", type=Path, metavar="FILE", help="libnccl.so.2, gzipped or not (the wheel's)")
    add("--no-peer-access", action="store_true", help="make GPUs go through host memory")
    add_host_flags(add)


def add_host_flags(add: Callable[..., object]) -> None:
    add("--netns", type=names, default=(), metavar="LIST", help="network namespaces, as hosts")
    add("--wire-rate", type=rate, metavar="RATE", help="what a host can send, such as 2gbit")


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
