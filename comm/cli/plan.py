"""`accl plan`: the algorithm that a call would get on a machine, and its modelled time."""

import argparse
import json
import math
import re
from typing import Any

from accl import _core
from accl.cli.arguments import whole
from accl.cli.topo import FILE_HELP, open_machine, svg_path
from accl.errors import InvalidArgumentError
from accl.sizes import parse_size
from accl.topo import Machine

VERSION = 1  # Of the JSON.

_IN_BLOCKS = ("all_gather", "reduce_scatter", "gather", "scatter", "all_to_all")
_COLLECTIVES = ("all_reduce", "broadcast", "reduce", *_IN_BLOCKS)
_NCCL_TYPES = {"half": "float16", "float": "float32", "double": "float64"}
_BLOCK_ALIGNMENT = 16  # nccl-tests rounds a block down to this.
_MOST_BYTES = 1 << 50
_COUNT = whole(1, 999_999)


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    about = "show which algorithm a collective would use, and its modelled time"
    parser = subparsers.add_parser("plan", help=about, description=about)
    add = parser.add_argument
    names = ", ".join(_COLLECTIVES)
    add("collective", type=_collective, choices=_COLLECTIVES, metavar="COLLECTIVE", help=names)
    add("--bytes", type=parse_size, default="1G", metavar="SIZE", help="as nccl-tests' size (1G)")
    add("--dtype", default="float32", help="the type of the elements (float32)")
    add("--topo", metavar="FILE", help=f"{FILE_HELP} (this machine)")
    add(
        "--gpus", type=_indices, metavar="LIST", help="as 0,2,3 or 4-7; the first is the root (all)"
    )
    add(
        "--ranks",
        type=_COUNT,
        metavar="N",
        help="instead of GPUs: ranks a host, on host memory",
    )
    add("--hosts", type=_COUNT, default=1, metavar="N", help="how many such hosts (1)")
    add("--check", action="store_true", help="prove the chosen plan right, for up to 128 ranks")
    add("--json", action="store_true", help="print JSON")
    add("-o", "--output", type=svg_path, metavar="FILE.svg", help="also draw the bids and trees")
    parser.set_defaults(run=run)


def _collective(text: str) -> str:
    """People also write allreduce and all-reduce."""
    joined = re.sub("[-_]", "", text.lower())
    return next((name for name in _COLLECTIVES if name.replace("_", "") == joined), text)


def _indices(text: str) -> list[int]:
    indices: list[int] = []
    for item in re.split(r"\s*,\s*|\s+", text.strip()):
        match = re.fullmatch("([0-9]{1,6})(?:-([0-9]{1,6}))?", item)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of GPUs such as 0,2,3 or 4-7")
        indices += range(int(match[1]), int(match[2] or match[1]) + 1)
    return indices


def run(arguments: argparse.Namespace) -> None:
    from accl.topo.plan_picture import draw_plan
    from accl.topo.plan_summary import plan_summary

    machine = _machine(arguments)
    report = _report(arguments, machine)
    if arguments.output:
        draw_plan(report, machine).save(arguments.output)
    print(json.dumps(report, indent=2) if arguments.json else plan_summary(report, machine))


def _machine(arguments: argparse.Namespace) -> Machine:
    """One host, with only the GPUs that take part."""
    if arguments.ranks:
        if arguments.topo is not None or arguments.gpus:
            raise InvalidArgumentError(
                "--ranks is for host memory, so it takes no --topo or --gpus"
            )
        return Machine()
    machine, source = open_machine(arguments.topo)
    if not machine.gpus:
        raise InvalidArgumentError(
            f"{source} has no GPU: name a saved machine with --topo FILE, or plan for host memory "
            "with --ranks N"
        )
    return machine.select(arguments.gpus) if arguments.gpus else machine


def _block_bytes(size: int, blocks: int | None, dtype: str) -> int:
    """What is left of `size` for each block, or for the one buffer, in whole elements."""
    bits = re.search("[0-9]+", dtype)  # Each type but bool has its width in its name.
    element = max(int(bits[0][:3]) // 8, 1) if bits else 1
    step = element if blocks is None else math.lcm(element, _BLOCK_ALIGNMENT)
    if size < (least := step * (blocks or 1)):
        raise InvalidArgumentError(f"--bytes {size} leaves nothing to send: the least is {least}")
    return size // least * step


def _top_down(tree: dict[str, Any]) -> list[tuple[int, int]]:
    """The edges, each after the one that reaches its parent."""
    reached = [tree["root"]]
    parents = {child: parent for parent, child in tree["edges"]}
    for place in reached:
        reached += [child for child, parent in parents.items() if parent == place]
    return [(parents[child], child) for child in reached[1:]]


def _report(arguments: argparse.Namespace, machine: Machine) -> dict[str, Any]:
    gpus = [gpu.index for gpu in machine.gpus]
    ranks_per_host = len(gpus) or arguments.ranks
    blocks = ranks_per_host * arguments.hosts if arguments.collective in _IN_BLOCKS else None
    dtype = _NCCL_TYPES.get(arguments.dtype, arguments.dtype)
    if not 0 < arguments.bytes <= _MOST_BYTES:
        raise InvalidArgumentError("--bytes is not a size from 1 to 1024T")
    block_bytes = _block_bytes(arguments.bytes, blocks, dtype)
    answer = _core.explain(
        arguments.collective,
        block_bytes,
        dtype,
        machine.setting(assumed=True),
        ranks_per_host,
        arguments.hosts,
        bool(gpus),
        check=arguments.check,
    )

    def gpu(place: int) -> int | None:
        return gpus[place] if 0 <= place < len(gpus) else None

    chosen, *others = answer["bids"]
    link = answer["busiest_link"]
    return {
        "version": VERSION,
        "collective": arguments.collective,
        "bytes": block_bytes * (blocks or 1),
        "dtype": dtype,
        "gpus": gpus,
        "ranks_per_host": ranks_per_host,
        "hosts": arguments.hosts,
        "modelled": True,
        **chosen,
        "bound_seconds": answer["bound_seconds"],
        "runners_up": others,
        "busiest_link": {**link, "source": gpu(link["source"]), "target": gpu(link["target"])},
        "trees": [
            {
                "share": tree["share"],
                "root": gpus[tree["root"]],
                "edges": [[gpus[parent], gpus[child]] for parent, child in _top_down(tree)],
            }
            for tree in answer["trees"]
        ],
        "checked_steps": answer["checked_steps"] if arguments.check else None,
        "notes": machine.notes,
    }
