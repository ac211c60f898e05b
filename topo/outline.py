"""The PCIe tree and the words that the summary and the picture both show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from accl._text import count
from accl.topo.machine import Gpu, Machine, Nic


@dataclass(frozen=True)
class Branch:
    kind: Literal["NUMA node", "host bridge", "PCIe switch"]
    name: str
    detail: str
    children: tuple["Branch | Gpu | Nic", ...]


def outline(machine: Machine) -> list[Branch]:
    """One branch for each NUMA node with a device, and one for the devices on no known node."""
    cpus = {node.index: node.cpus for node in machine.numa_nodes}
    groups: dict[int | None, list[Gpu | Nic]] = {}
    devices: list[Gpu | Nic] = [*machine.gpus, *machine.nics]
    for device in devices:
        groups.setdefault(device.numa_node, []).append(device)
    branches = []
    for node in sorted(groups, key=lambda node: (node is None, node)):
        if node is None:
            lists = {device.cpus for device in groups[node] if isinstance(device, Gpu)}
            name, near = "unknown", lists.pop() if len(lists) == 1 else ""
        else:
            name, near = str(node), cpus.get(node, "")
        branches.append(Branch("NUMA node", name, near and f"CPUs {near}", _below(groups[node], 0)))
    return branches


def _below(devices: Sequence[Gpu | Nic], depth: int) -> tuple[Branch | Gpu | Nic, ...]:
    """A bridge or a switch that joins nothing is left out."""
    groups: dict[str | int, list[Gpu | Nic]] = {}
    for place, device in enumerate(devices):
        key = device.pcie_path[depth] if depth < len(device.pcie_path) else place
        groups.setdefault(key, []).append(device)
    children: list[Branch | Gpu | Nic] = []
    for key, group in groups.items():
        inner = tuple(group) if isinstance(key, int) else _below(group, depth + 1)
        if len(inner) == 1:
            children += inner
        else:
            address = str(key).removeprefix("pci") if ":" in str(key) else ""  # Else it is made up.
            children.append(Branch("PCIe switch" if depth else "host bridge", address, "", inner))
    return tuple(children)


def headline(machine: Machine) -> str:
    parts = [count(len(machine.gpus), "GPU"), count(len(machine.nics), "NIC")]
    if machine.numa_nodes:
        parts.append(count(len(machine.numa_nodes), "NUMA node"))
    return ", ".join(parts) + (f"; {fabric(machine)}" if len(machine.gpus) > 1 else "")


def fabric(machine: Machine) -> str:
    """How the GPUs are joined."""
    islands: list[set[int | None]] = [{gpu.index} for gpu in machine.gpus]
    for link in machine.links:
        ends = {link.source, link.target}
        joined = ends.union(*(island for island in islands if island & ends))
        islands = [island for island in islands if not island & ends] + [joined]
    if len(islands) == len(machine.gpus):
        return "no NVLink"
    if len(islands) > 1:
        return f"NVLink in {len(islands)} islands"
    if all(map(machine.switch_lanes, machine.gpus)):
        return "NVSwitch"
    return "NVLink mesh" if len(machine.gpus) > 2 else "NVLink"


def pcie_link(device: Gpu | Nic) -> str:
    generation = f" {device.pcie_generation}.0" if device.pcie_generation else ""
    width = f" x{device.pcie_width}" if device.pcie_width else ""
    return f"PCIe{generation}{width}" if generation or width else ""


def nic_state(nic: Nic) -> str:
    if not nic.up:
        return "down"
    return f"{nic.gbps:g} Gb/s" if nic.gbps else ""
