"""Describes this machine, from NVML, sysfs and NCCL_TOPO_FILE."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from accl._core import setting
from accl._text import log
from accl.errors import InvalidArgumentError, UnsupportedError
from accl.topo import nccl_xml, nvml
from accl.topo.machine import Device, Gpu, Link, Machine, NumaNode, ordered_links, renumbered
from accl.topo.sysfs import Sysfs
from accl.topo.text import read_lines
from accl.topo.visibility import visible_gpus

_NVSWITCH_CLASS = "0x068000"
_D = TypeVar("_D", bound=Device)


def discover(*, sysfs: str | os.PathLike[str] = "/sys") -> Machine:
    """This machine, with the GPUs that CUDA would show, by their ordinals. It does not start CUDA.

    What cannot be seen is left out, and `notes` says why. `sysfs` is where that is mounted.
    """
    try:
        reports, notes = nvml.read_gpus()
    except UnsupportedError as error:
        reports, notes = [], [f"No GPU is listed: {error}."]
    return describe(reports, notes, Sysfs(Path(sysfs)))


def describe(
    reports: list[nvml.Report], notes: list[str], system: Sysfs, *, hidden: bool = False
) -> Machine:
    """With `hidden`, the GPUs that CUDA hides follow those that it shows, if it shows any."""
    nodes = system.numa_nodes()
    gpus = (_gpu(index, report, system) for index, report in enumerate(reports))
    machine = Machine(
        tuple(_on_only_node(gpu, nodes) for gpu in gpus),
        tuple(_on_only_node(nic, nodes) for nic in system.nics()),
        ordered_links(_links(reports, system)),
        nodes,
        tuple(notes),
    )
    if path := setting("NCCL_TOPO_FILE"):
        try:
            machine = _overlay(machine, nccl_xml.parse(read_lines(Path(path))), path)
        except InvalidArgumentError as error:
            log(f"NCCL_TOPO_FILE={path} is ignored: {error}")
    shown, more = visible_gpus(reports)
    if hidden and shown:
        shown += [place for place in range(len(reports)) if place not in shown]
    machine = renumbered(machine.select(shown))
    if not all(gpu.pcie_path for gpu in machine.gpus):
        more.append("sysfs does not show where the GPUs are on PCIe. NCCL_TOPO_FILE can say it.")
    return replace(machine, notes=(*machine.notes, *more))


def _gpu(index: int, report: nvml.Report, system: Sysfs) -> Gpu:
    place = system.place(report.bus_id) if report.bus_id else Device()
    return Gpu(
        index=index,
        name=report.name,
        uuid=report.uuid,
        bus_id=report.bus_id,
        cpus=system.attribute(report.bus_id, "local_cpulist"),
        numa_node=report.numa_node if place.numa_node is None else place.numa_node,
        pcie_path=place.pcie_path,
        pcie_generation=report.pcie_generation or place.pcie_generation,
        pcie_width=place.pcie_width or report.pcie_width,
    )


def _on_only_node(device: _D, nodes: tuple[NumaNode, ...]) -> _D:
    """With one NUMA node, firmware does not bother to name it."""
    return replace(device, numa_node=nodes[0].index) if len(nodes) == 1 else device


def _links(reports: list[nvml.Report], system: Sysfs) -> Iterator[Link]:
    # MIG instances cannot use their GPU's NVLinks.
    whole = {report.bus_id: i for i, report in enumerate(reports) if not report.mig_uuids}
    for source in whole.values():
        report, switch_lanes = reports[source], 0
        for end, lanes in report.lanes.items():
            if end is None or system.attribute(end, "class") == _NVSWITCH_CLASS:
                switch_lanes += lanes
            elif whole.get(end, source) != source and reports[whole[end]].lanes[report.bus_id]:
                yield Link(source, whole[end], min(lanes, reports[whole[end]].lanes[report.bus_id]))
        if switch_lanes:
            yield Link(source, None, switch_lanes)


def _overlay(machine: Machine, file: nccl_xml.Description, path: str) -> Machine:
    """The file moves the devices that it names, and adds none: as in NCCL, they must exist."""
    by_name = {name: nic for nic in file.machine.nics for name in nic.names}
    nodes = {node.index: node for node in machine.numa_nodes}
    nodes |= {n.index: n for n in file.machine.numa_nodes if n.cpus or n.index not in nodes}
    gpu_places = [file.places.get(gpu.bus_id) for gpu in machine.gpus]
    nic_places = [
        file.places.get(nic.bus_id) or next((by_name[n] for n in nic.names if n in by_name), None)
        for nic in machine.nics
    ]
    gpus = [_moved(gpu, place) for gpu, place in zip(machine.gpus, gpu_places, strict=True)]
    nics = [_moved(nic, place) for nic, place in zip(machine.nics, nic_places, strict=True)]
    for index, place in enumerate(gpu_places):
        if place and place.numa_node is not None:
            gpus[index] = replace(gpus[index], cpus=nodes[place.numa_node].cpus)

    placed = sum(place is not None for place in gpu_places + nic_places)
    note = f"NCCL_TOPO_FILE={path} places {placed} of the {len(gpus) + len(nics)} GPUs and NICs."
    return Machine(
        tuple(gpus),
        tuple(nics),
        _overlaid_links(machine, file.machine),
        tuple(nodes[index] for index in sorted(nodes)) if placed else machine.numa_nodes,
        (*machine.notes, note),
    )


def _moved(device: _D, place: Device | None) -> _D:
    if place is None:
        return device
    return replace(
        device,
        numa_node=device.numa_node if place.numa_node is None else place.numa_node,
        pcie_path=place.pcie_path,
        pcie_generation=place.pcie_generation or device.pcie_generation,
        pcie_width=place.pcie_width or device.pcie_width,
    )


def _overlaid_links(machine: Machine, file: Machine) -> tuple[Link, ...]:
    """A GPU for which the file lists NVLinks has just those."""
    real = {gpu.bus_id: gpu.index for gpu in machine.gpus}
    index = {gpu.index: real[gpu.bus_id] for gpu in file.gpus if gpu.bus_id in real}
    stated = [
        Link(index[link.source], None if link.target is None else index[link.target], link.lanes)
        for link in file.select(index).links
    ]
    described = {end for link in stated for end in (link.source, link.target)} - {None}
    kept = [link for link in machine.links if not {link.source, link.target} & described]
    return ordered_links(stated + kept)
