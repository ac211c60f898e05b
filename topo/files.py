"""Reads a saved machine, in whichever of the three formats it is."""

import os
import re
from pathlib import Path

from accl._text import printable
from accl.errors import InvalidArgumentError
from accl.topo import nccl_xml, smi, smi_table, stored, xml_tree
from accl.topo.machine import Machine
from accl.topo.text import MAX_GPUS, MAX_NICS, read_lines

_JSON_START = re.compile(r'\s*\{\s*("|\}|$)')


def load(path: str | os.PathLike[str]) -> Machine:
    """Reads the output of `nvidia-smi topo -m` or `accl topo --json`, or NCCL topology XML.

    Raises InvalidArgumentError with the file's name, and the line or the limit at fault.
    """
    try:
        machine = _parse(read_lines(Path(path)))
        _check_count(len(machine.gpus), MAX_GPUS, "GPUs")
        _check_count(len(machine.nics), MAX_NICS, "NICs")
    except InvalidArgumentError as error:
        raise InvalidArgumentError(printable(f"{os.fspath(path)}: {error}")) from None
    return machine


def _parse(lines: list[str]) -> Machine:
    if not any(map(str.strip, lines)):
        raise InvalidArgumentError("it is empty")
    if smi_table.has_matrix(lines) and not any("<system" in line for line in lines):
        return smi.parse(lines)
    for start, line in enumerate(lines):
        if _JSON_START.match(line):
            return stored.parse(lines, start)
        if xml_tree.starts_document(line):
            return nccl_xml.parse(lines).machine
    raise InvalidArgumentError(
        "it is neither the matrix that `nvidia-smi topo -m` prints, nor NCCL topology XML, "
        "nor the output of `accl topo --json`"
    )


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidArgumentError(f"it has {count} {what}, over the limit of {limit}")
