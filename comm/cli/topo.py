"""`accl topo`: how this machine, or a saved one, joins its GPUs, CPUs and NICs."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from accl.topo.discovery import discover
from accl.topo.files import load
from accl.topo.machine import Machine
from accl.topo.setting import assumed_machine, core_setting
from accl.topo.stored import to_json

FILE_HELP = "saved `nvidia-smi topo -m` or `accl topo --json`, or NCCL's XML; - reads the input"


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    about = "show the GPUs, NVLinks, PCIe tree, NUMA nodes and NICs of a machine"
    parser = subparsers.add_parser("topo", help=about, description=about)
    parser.add_argument("file", nargs="?", metavar="FILE", help=f"{FILE_HELP} (this machine)")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--json", action="store_true", help="print JSON, which FILE can be")
    only.add_argument("--setting", action="store_true", help="print a value for ACCL_MACHINE")
    parser.add_argument("-o", "--output", type=svg_path, metavar="FILE.svg", help="also draw it")
    parser.set_defaults(run=run)


def svg_path(text: str) -> Path:
    if not text.lower().endswith(".svg"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .svg, the only kind of picture")
    return Path(text)


def open_machine(file: str | None) -> tuple[Machine, str]:
    """The machine that a command is about, and what to call it."""
    if file == "-":
        return load("/dev/stdin"), "standard input"
    if file is not None:
        return load(file), Path(file).name
    if machine := assumed_machine():
        note = "This is the machine in ACCL_TOPO_FILE, which jobs take for the real one."
        return replace(machine, notes=(*machine.notes, note)), "ACCL_TOPO_FILE"
    return discover(), "this machine"


def run(arguments: argparse.Namespace) -> None:
    from accl.topo.picture import draw_machine
    from accl.topo.summary import summary

    if arguments.setting and arguments.file is None:
        print(core_setting())
        if not arguments.output:
            return
    machine, source = open_machine(arguments.file)
    if arguments.output:
        draw_machine(machine, source).save(arguments.output)
    if arguments.json:
        print(json.dumps(to_json(machine), indent=2))
    elif not arguments.setting:
        print(summary(machine))
    elif arguments.file is not None:
        print(machine.setting(assumed=True))
