"""A machine as text for a terminal."""

import textwrap
from collections.abc import Iterator

from accl._text import aligned, printable
from accl.topo.machine import Gpu, Machine, Nic
from accl.topo.outline import Branch, headline, nic_state, outline, pcie_link


def summary(machine: Machine) -> str:
    sections = [
        [headline(machine)],
        [line for node in outline(machine) for line in _tree(node, "")],
        _neighbours(machine),
        [line for note in machine.notes for line in note_lines(note)],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def note_lines(note: str) -> list[str]:
    return textwrap.wrap(
        f"Note: {note}",
        96,
        subsequent_indent=" " * 6,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _tree(item: Branch | Gpu | Nic, indent: str) -> Iterator[str]:
    if isinstance(item, Branch):
        words = [f"{item.kind} {item.name}".strip(), item.detail]
    elif isinstance(item, Gpu):
        words = [item.label, item.name, item.bus_id, pcie_link(item)]
    else:
        words = [f"NIC{item.index}", *item.names, item.bus_id, pcie_link(item), nic_state(item)]
    yield indent + "  ".join(filter(None, words))
    if isinstance(item, Branch):
        for child in item.children:
            yield from _tree(child, indent + "  ")


def _neighbours(machine: Machine) -> list[str]:
    """A row for each GPU, with the columns that have something to say."""
    columns = {
        "NVLinks": [_nvlinks(machine, gpu) for gpu in machine.gpus],
        "nearest NICs": [_nearest(machine, gpu) for gpu in machine.gpus],
    }
    shown = [[title, *(c or "-" for c in cells)] for title, cells in columns.items() if any(cells)]
    labels = ["", *(gpu.label for gpu in machine.gpus)]
    return aligned(list(zip(labels, *shown, strict=True))) if shown else []


def _nvlinks(machine: Machine, gpu: Gpu) -> str:
    bundles = []
    for link in machine.links:
        if gpu.index in (link.source, link.target):
            other = link.target if link.source == gpu.index else link.source
            bundles.append(f"{'NVSwitch' if other is None else f'GPU{other}'} x{link.lanes}")
    return ", ".join(bundles)


def _nearest(machine: Machine, gpu: Gpu) -> str:
    nics = machine.nearest_nics(gpu)
    return f"{', '.join(nic.label for nic in nics)} ({gpu.distance(nics[0]).name})" if nics else ""
