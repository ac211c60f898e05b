"""Reads NCCL's topology XML: a whole dump, or an overlay that only places some devices."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from accl.topo.machine import (
    Device,
    Gpu,
    Link,
    Machine,
    Nic,
    NumaNode,
    format_ranges,
    ordered_links,
)
from accl.topo.pci import parse_bus_id, parse_generation, parse_whole
from accl.topo.text import MAX_LANES, fault, quote
from accl.topo.xml_tree import Element, parse_tree

_NVIDIA = "0x10de"
_DISPLAY_CLASS, _NETWORK_CLASS, _NVSWITCH_CLASS = "0x03", "0x02", "0x068000"


@dataclass(frozen=True)
class Description:
    machine: Machine
    places: dict[str, Device]  # By bus id: every device, also those of no stated kind.


def parse(lines: list[str]) -> Description:
    system = parse_tree(lines)
    if system.tag != "system":
        raise fault(
            system.line, f"the root of NCCL topology XML is system, not {quote(system.tag)}"
        )
    if not system.all("cpu"):
        raise fault(system.line, "<system> has no <cpu>")
    reader = _Reader()
    for cpu in system.all("cpu"):
        reader.read_cpu(cpu)
    return Description(reader.finish(), reader.places)


class _Reader:
    def __init__(self) -> None:
        self.places: dict[str, Device] = {}
        self._lines: dict[str, int] = {}
        self._nodes: dict[int, NumaNode] = {}
        self._gpus: list[tuple[Gpu, Element]] = []
        self._nics: list[Nic] = []
        self._of_no_kind = 0

    def read_cpu(self, cpu: Element) -> None:
        node = None if cpu.get("numaid") == "-1" else _whole(cpu, "numaid")
        cpus = _cpus(cpu)
        if node is not None:
            self._nodes[node] = NumaNode(node, cpus)
        # The format has no host bridges: all that hangs on a CPU counts as under one.
        below = Device(numa_node=node, pcie_path=("cpu" if node is None else f"cpu{node}",))
        for pci in cpu.all("pci"):
            self._read_pci(pci, below, cpus)
        for nic in cpu.all("nic"):
            self._add_nic(below, nic.all("net"))

    def _read_pci(self, pci: Element, below: Device, cpus: str) -> None:
        bus_id = parse_bus_id(pci.get("busid"))
        if not bus_id:
            raise fault(pci.line, f"busid={quote(pci.get('busid'))} is not like 0000:07:00.0")
        if children := pci.all("pci"):
            for child in children:
                self._read_pci(child, replace(below, pcie_path=(*below.pcie_path, bus_id)), cpus)
            if not (pci.all("gpu") or pci.all("nic")):
                return
        if bus_id in self._lines:
            raise fault(pci.line, f"{bus_id} is also on line {self._lines[bus_id]}")
        self._lines[bus_id] = pci.line
        self.places[bus_id] = place = replace(
            below,
            bus_id=bus_id,
            pcie_generation=parse_generation(pci.get("link_speed")),
            pcie_width=parse_whole(pci.get("link_width")) or None,
        )
        kind, vendor = pci.get("class").lower(), pci.get("vendor").lower()
        if pci.all("gpu") or (kind.startswith(_DISPLAY_CLASS) and vendor in ("", _NVIDIA)):
            details = [*pci.all("gpu"), Element("gpu", {}, pci.line)][0]
            self._gpus.append((Gpu(index=0, cpus=cpus, **asdict(place)), details))
        elif pci.all("nic") or kind.startswith(_NETWORK_CLASS):
            self._add_nic(place, [net for nic in pci.all("nic") for net in nic.all("net")])
        elif not kind:
            self._of_no_kind += 1

    def _add_nic(self, place: Device, nets: list[Element]) -> None:
        names = tuple(dict.fromkeys(net.get("name") for net in nets if net.get("name")))
        gbps = max((parse_whole(net.get("speed")) or 0 for net in nets), default=0) / 1000
        self._nics.append(
            Nic(index=len(self._nics), names=names, gbps=gbps or None, **asdict(place))
        )

    def finish(self) -> Machine:
        # Without NCCL's own numbers, GPUs count in bus order, as in nvidia-smi.
        self._gpus.sort(key=lambda pair: pair[0].bus_id)
        stated = [parse_whole(details.get("dev")) for _, details in self._gpus]
        indices = [index for index in stated if index is not None]
        if len(set(indices)) < len(stated):
            indices = list(range(len(stated)))
        gpus = {
            replace(gpu, index=index): details
            for index, (gpu, details) in zip(indices, self._gpus, strict=True)
        }
        links = ordered_links(_links(gpus))
        notes = []
        if self._of_no_kind:
            notes.append(
                f"{self._of_no_kind} of the file's PCI devices have no class, and are not shown. "
                "It is an overlay: set NCCL_TOPO_FILE to it on the machine that it describes."
            )
        if len(gpus) > 1 and not links:
            notes.append(
                "The file has no NVLink between two GPUs. Such files often leave NVLinks out, so "
                "check with `nvidia-smi topo -m`."
            )
        nodes = tuple(self._nodes[node] for node in sorted(self._nodes))
        in_order = tuple(sorted(gpus, key=lambda gpu: gpu.index))
        return Machine(in_order, tuple(self._nics), links, nodes, tuple(notes))


def _links(gpus: dict[Gpu, Element]) -> Iterator[Link]:
    index_of = {gpu.bus_id: gpu.index for gpu in gpus}
    lanes: dict[tuple[int, int | None], int] = {}
    lines: dict[tuple[int, int | None], int] = {}
    for gpu, details in gpus.items():
        for nvlink in details.all("nvlink"):
            target = index_of.get(parse_bus_id(nvlink.get("target")) or "")
            # Any other target is a CPU, a GPU that the file leaves out, or the GPU itself.
            if target != gpu.index and (target is not None or _is_switch(nvlink)):
                ends = gpu.index, target
                lanes[ends] = lanes.get(ends, 0) + _whole(nvlink, "count")
                lines[ends] = nvlink.line
                if lanes[ends] > MAX_LANES:
                    raise fault(nvlink.line, f"the count is over the limit of {MAX_LANES} NVLinks")
    listing = {source for source, _ in lanes}
    for (source, target), count in lanes.items():
        if target in listing and (back := lanes.get((target, source), 0)) != count:
            raise fault(
                lines[source, target],
                f"the NVLinks are not symmetric: GPU{source} has {count} to GPU{target}, "
                f"which has {back} to it",
            )
        if count:
            yield Link(source, target, count)


def _is_switch(nvlink: Element) -> bool:
    return nvlink.get("tclass").lower() == _NVSWITCH_CLASS


def _whole(element: Element, name: str) -> int:
    value = parse_whole(element.get(name))
    if value is None:
        raise fault(element.line, f"{name}={quote(element.get(name))} is not a whole number")
    return value


def _cpus(cpu: Element) -> str:
    mask = cpu.get("affinity")
    if not re.fullmatch("[0-9a-fA-F,]{0,4608}", mask):
        raise fault(cpu.line, f"affinity={quote(mask)} is not a mask such as 0000ffff,0000ffff")
    bits = int("".join(word.zfill(8) for word in mask.split(",")), 16)
    return format_ranges(bit for bit in range(bits.bit_length()) if bits >> bit & 1)
