"""A machine as a value, whether it was discovered or read from a file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum

from accl.errors import InvalidArgumentError

# Linux allows almost anything in an interface's name, the setting's separators too.
_NAME_IN_SETTING = re.compile(r"[\w.:@-]+", re.ASCII)


class Distance(IntEnum):
    """What lies between two devices on PCIe, in nvidia-smi's words, nearest first."""

    PIX = 1  # One switch.
    PXB = 2  # Several switches.
    PHB = 3  # One host bridge.
    NODE = 4  # The host bridges of one NUMA node.
    SYS = 5  # The link between NUMA nodes, or a path that nothing describes.


@dataclass(frozen=True, kw_only=True)
class Device:
    """A place on the PCIe tree. What is unknown is empty, or None."""

    bus_id: str = ""
    numa_node: int | None = None
    pcie_path: tuple[str, ...] = ()  # The host bridge, then each switch on the way down.
    pcie_generation: int | None = None
    pcie_width: int | None = None

    def distance(self, other: "Device") -> Distance:
        mine, theirs = self.pcie_path, other.pcie_path
        if len(mine) > 1 and mine[:2] == theirs[:2]:
            return Distance.PIX if mine == theirs else Distance.PXB
        if None not in (self.numa_node, other.numa_node) and self.numa_node != other.numa_node:
            return Distance.SYS  # A virtual machine may hang all its nodes on one host bridge.
        if mine and mine[:1] == theirs[:1]:
            return Distance.PHB
        return Distance.SYS if None in (self.numa_node, other.numa_node) else Distance.NODE


@dataclass(frozen=True, kw_only=True)
class Gpu(Device):
    index: int  # CUDA's ordinal on this machine; in a file, the file's number.
    name: str = ""
    uuid: str = ""
    cpus: str = ""  # The nearest, as "0-19,40-59".

    @property
    def label(self) -> str:
        return f"GPU{self.index}"


@dataclass(frozen=True, kw_only=True)
class Nic(Device):
    index: int
    names: tuple[str, ...] = ()  # Its network interfaces and RDMA devices.
    gbps: float | None = None
    up: bool = True

    @property
    def label(self) -> str:
        return "+".join(self.names) or f"NIC{self.index}"


@dataclass(frozen=True)
class Link:
    """A bundle of NVLinks from a GPU to one with a higher index, or to the NVSwitches."""

    source: int
    target: int | None  # None for the NVSwitches.
    lanes: int


@dataclass(frozen=True)
class NumaNode:
    index: int
    cpus: str = ""


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    nics: tuple[Nic, ...] = ()
    links: tuple[Link, ...] = ()
    numa_nodes: tuple[NumaNode, ...] = ()
    notes: tuple[str, ...] = ()  # What was guessed, or could not be seen.

    def switch_lanes(self, gpu: Gpu) -> int:
        """How many of the GPU's NVLinks go to an NVSwitch."""
        ends = (gpu.index, None)
        return sum(link.lanes for link in self.links if (link.source, link.target) == ends)

    def nearest_nics(self, gpu: Gpu) -> tuple[Nic, ...]:
        """The NICs that the GPU should prefer. None if all are equally near."""
        working = [nic for nic in self.nics if nic.up]
        # A management port is no choice, however near it is.
        least = max((nic.gbps or 0 for nic in working), default=0) / 2
        distances = {nic: gpu.distance(nic) for nic in working if (nic.gbps or least) >= least}
        if len(set(distances.values())) < 2:
            return ()
        nearest = min(distances.values())
        return tuple(nic for nic, distance in distances.items() if distance == nearest)

    def select(self, indices: Iterable[int]) -> "Machine":
        """The machine with only these GPUs, in this order. They keep their indices."""
        known = {gpu.index: gpu for gpu in self.gpus}
        chosen: dict[int, Gpu] = {}
        for index in indices:
            if index not in known:
                have = f"its GPUs are {format_ranges(known)}" if known else "it has none"
                raise InvalidArgumentError(f"the machine has no GPU {index}: {have}")
            if index in chosen:
                raise InvalidArgumentError(f"GPU {index} is chosen twice")
            chosen[index] = known[index]
        ends = {*chosen, None}
        links = tuple(link for link in self.links if {link.source, link.target} <= ends)
        return replace(self, gpus=tuple(chosen.values()), links=links)

    def setting(self, *, assumed: bool = False) -> str:
        """The value of ACCL_MACHINE that describes this machine, or "" if it has no GPU.

        With `assumed`, a host's i-th rank is taken to sit on the i-th GPU, whatever its real one.
        """
        if not self.gpus:
            return ""
        items = ["v1", "assumed"] if assumed else ["v1"]
        for gpu in self.gpus:
            names = (name for nic in self.nearest_nics(gpu) for name in nic.names)
            nics = "+".join(filter(_NAME_IN_SETTING.fullmatch, names))
            node = -1 if gpu.numa_node is None else gpu.numa_node
            items.append(f"gpu={gpu.bus_id},{node},{self.switch_lanes(gpu)},{nics}")
        for link in renumbered(self).links:
            if link.target is not None:
                items.append(f"link={link.source}-{link.target}:{link.lanes}")
        return ";".join(items)


def renumbered(machine: Machine) -> Machine:
    """The machine with its GPUs numbered by their order."""
    place = {gpu.index: place for place, gpu in enumerate(machine.gpus)}
    links = (
        Link(place[link.source], None if link.target is None else place[link.target], link.lanes)
        for link in machine.links
    )
    gpus = tuple(replace(gpu, index=place[gpu.index]) for gpu in machine.gpus)
    return replace(machine, gpus=gpus, links=ordered_links(links))


def ordered_links(links: Iterable[Link]) -> tuple[Link, ...]:
    """Sorted, each with its lower index first, and once though both of its ends listed it."""
    turned = {
        link
        if link.target is None or link.source < link.target
        else Link(link.target, link.source, link.lanes)
        for link in links
    }
    return tuple(sorted(turned, key=lambda link: (link.source, link.target or 0)))


def format_ranges(numbers: Iterable[int]) -> str:
    """As Linux lists CPUs: "0-3,8"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ",".join("-".join(map(str, run)) for run in runs)
