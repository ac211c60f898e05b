"""Works out a machine from the matrix of `nvidia-smi topo -m`, which gives only distances."""

import itertools
import re
from collections.abc import Callable, Iterator

from accl.topo.machine import Distance, Gpu, Link, Machine, Nic, NumaNode, ordered_links
from accl.topo.pci import parse_whole
from accl.topo.smi_table import GPU, Row, read_rows

_MOST_LANES = 18  # No GPU has more, so a row that adds up to more counts the same ones again.
_FEWEST_SWITCH_LANES = 6  # The first GPUs with an NVSwitch had these.
_NIC_LEGEND = re.compile(r"\b(NIC[0-9]+):\s+(\S+)\s*$")


def parse(lines: list[str]) -> Machine:
    rows = read_rows(lines)
    legend = {m[1]: m[2] for m in map(_NIC_LEGEND.search, lines[rows[-1].line :]) if m}
    paths = _pcie_paths(rows)
    nodes, notes = _numa_nodes(rows)
    gpus: list[Gpu] = []
    nics: list[Nic] = []
    for row, path, node in zip(rows, paths, nodes, strict=True):
        if GPU.fullmatch(row.label):
            gpus.append(Gpu(index=_index(row), cpus=row.cpus, numa_node=node, pcie_path=path))
        else:
            name = legend.get(row.label, row.label)
            names = () if re.fullmatch("NIC[0-9]+", name) else (name,)
            nics.append(Nic(index=len(nics), names=names, numa_node=node, pcie_path=path))
    cpus = {gpu.numa_node: gpu.cpus for gpu in gpus if gpu.numa_node is not None}
    numa_nodes = tuple(NumaNode(node, cpus[node]) for node in sorted(cpus))
    return Machine(tuple(gpus), tuple(nics), ordered_links(_links(rows)), numa_nodes, notes)


def _index(row: Row) -> int:
    return int(row.label.removeprefix("GPU"))


def _groups(rows: list[Row], joins: Callable[[str], bool]) -> list[frozenset[int]]:
    """For each row, all the rows that a chain of joining cells leads to."""
    group_of: dict[int, frozenset[int]] = {}
    for start in range(len(rows)):
        if start not in group_of:
            found, waiting = {start}, [start]
            while waiting:
                new = {i for i, cell in enumerate(rows[waiting.pop()].cells) if joins(cell)} - found
                found |= new
                waiting += new
            group_of |= dict.fromkeys(found, frozenset(found))
    return [group_of[i] for i in range(len(rows))]


def _within(rows: list[Row], distance: Distance) -> list[frozenset[int]]:
    return _groups(rows, {d.name for d in Distance if d <= distance}.__contains__)


def _links(rows: list[Row]) -> Iterator[Link]:
    lanes = [[int(cell[2:]) if cell[:2] == "NV" else 0 for cell in row.cells] for row in rows]
    for island in set(_groups(rows, lambda cell: cell.startswith("NV"))):
        pairs = list(itertools.combinations(island, 2))
        widest = {i: max(lanes[i]) for i in island}
        # Through a switch, a pair's number is all the lanes of the GPU that has fewer.
        if (
            max(sum(lanes[i]) for i in island) > _MOST_LANES
            and len(island) > 2
            and max(widest.values()) >= _FEWEST_SWITCH_LANES
            and all(lanes[i][j] == min(widest[i], widest[j]) for i, j in pairs)
        ):
            yield from (Link(_index(rows[i]), None, widest[i]) for i in island)
        else:
            for i, j in pairs:
                if lanes[i][j]:
                    yield Link(_index(rows[i]), _index(rows[j]), lanes[i][j])


def _pcie_paths(rows: list[Row]) -> list[tuple[str, ...]]:
    """A tree that has the matrix's distances. Its bridges and switches get made-up names."""
    bridges: dict[frozenset[int], str] = {}
    switches: dict[frozenset[int], str] = {}
    levels = (_within(rows, level) for level in (Distance.PHB, Distance.PXB, Distance.PIX))
    paths = []
    for row, bridge, upper, lower in zip(rows, *levels, strict=True):
        path = []
        if any(cell in Distance.__members__ for cell in row.cells):  # NVLinks hide the distance.
            path.append(bridges.setdefault(bridge, f"bridge{len(bridges)}"))
        if len(upper) > 1:
            path.append(switches.setdefault(upper, f"switch{len(switches)}"))
        if lower != upper:
            path.append(switches.setdefault(lower, f"switch{len(switches)}"))
        paths.append(tuple(path))
    return paths


def _first_node(affinity: str, all_alike: bool) -> int | None:
    """The first of a list. On Grace, the nodes of GPU memory follow the CPU's, as in "0,3-5"."""
    if all_alike and re.fullmatch("[0-9]+-[0-9]+", affinity):
        return None  # What the driver prints when it does not know: every node.
    return parse_whole(re.split("[-,]", affinity)[0])


def _numa_nodes(rows: list[Row]) -> tuple[list[int | None], tuple[str, ...]]:
    """Each row's node, and a note if the numbers are ours. A NIC is where its near GPUs are."""
    near = _within(rows, Distance.NODE)
    gpus = [i for i, row in enumerate(rows) if GPU.fullmatch(row.label)]
    all_alike = len({rows[i].numa for i in gpus}) == 1
    nodes = {i: _first_node(rows[i].numa, all_alike) for i in gpus}
    notes: tuple[str, ...] = ()
    if not any(rows[i].numa for i in gpus):
        first_cpus = {i: int(re.split("[-,]", rows[i].cpus)[0]) for i in gpus if rows[i].cpus}
        keys = {}
        if len(set(first_cpus.values())) > 1:
            keys = first_cpus
        elif {"NODE", "SYS"} <= {cell for row in rows for cell in row.cells}:
            keys = {i: min(near[i]) for i in gpus}
        if keys:
            order = sorted(set(keys.values()))
            nodes |= {i: order.index(key) for i, key in keys.items()}
            notes = ("The file shows NUMA nodes but does not number them, so they count from 0.",)
    for i in set(range(len(rows))) - set(gpus):
        around = {nodes[gpu] for gpu in gpus if gpu in near[i]}
        nodes[i] = around.pop() if len(around) == 1 else None
    return [nodes[i] for i in range(len(rows))], notes
