"""What Linux tells of PCI devices, NUMA nodes and NICs. In a sandbox, any of it may be missing."""

import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from accl.topo.machine import Device, Nic, NumaNode
from accl.topo.pci import parse_bus_id, parse_generation, parse_whole

_HOST_BRIDGE = re.compile(r"pci[0-9a-f]{4,}:[0-9a-f]{2}")


@dataclass
class _Card:
    place: Device
    names: list[str] = field(default_factory=list)
    speeds: list[float] = field(default_factory=list)
    states: list[bool] = field(default_factory=list)


class Sysfs:
    def __init__(self, root: Path) -> None:
        self._root = root

    def numa_nodes(self) -> tuple[NumaNode, ...]:
        nodes = []
        for folder in _list(self._root / "devices/system/node"):
            if match := re.fullmatch("node([0-9]+)", folder.name):
                nodes.append(NumaNode(int(match[1]), _read(folder / "cpulist")))
        return tuple(sorted(nodes, key=lambda node: node.index))

    def attribute(self, bus_id: str, name: str) -> str:
        return _read(self._root / "bus/pci/devices" / bus_id / name)

    def place(self, bus_id: str) -> Device:
        folder = Path(os.path.realpath(self._root / "bus/pci/devices" / bus_id))
        return self._place_of(folder) or Device(bus_id=bus_id)

    def nics(self) -> tuple[Nic, ...]:
        """One for each device, with all its interfaces and RDMA devices. Virtual ones have none."""
        cards: dict[object, _Card] = {}

        def card_of(folder: Path) -> _Card | None:
            if not os.path.exists(folder / "device"):  # noqa: PTH110 (Path.exists may raise)
                return None
            device = Path(os.path.realpath(folder / "device"))
            place = self._place_of(device) or Device()
            return cards.setdefault(place.bus_id or device, _Card(place))

        for folder in _list(self._root / "class/net"):
            if card := card_of(folder):
                card.names.append(folder.name)
                card.speeds.append((parse_whole(_read(folder / "speed")) or 0) / 1000)
                card.states.append("down" not in _read(folder / "operstate"))
        for folder in _list(self._root / "class/infiniband"):
            # Software RDMA has no device of its own, and names the interface that it runs on.
            parent = _read(folder / "parent")
            if card := card_of(self._root / "class/net" / parent if parent else folder):
                card.names.append(folder.name)
                for port in _list(folder / "ports"):
                    rate = re.match(r"[0-9]+(\.[0-9]+)?", _read(port / "rate"))
                    # An Ethernet port's own speed is the truth: eRDMA makes its rate up.
                    if rate and not any(card.speeds):
                        card.speeds.append(float(rate[0]))
                    card.states.append("DOWN" not in _read(port / "state"))

        in_order = sorted(cards.values(), key=lambda card: (card.place.bus_id, card.names))
        return tuple(
            Nic(
                index=index,
                names=tuple(card.names),
                gbps=max(card.speeds, default=0) or None,
                up=any(card.states) or not card.states,
                **asdict(card.place),
            )
            for index, card in enumerate(in_order)
        )

    def _place_of(self, folder: Path) -> Device | None:
        """Of the PCI device at `folder`, or above it as with virtio and USB."""
        ancestors = [folder, *folder.parents]
        chain = [path for path in ancestors if parse_bus_id(path.name) == path.name]
        if not chain:
            return None
        device = chain[0]
        bridges = [path.name for path in reversed(ancestors) if _HOST_BRIDGE.fullmatch(path.name)]
        # Going up, each switch is two bridges: a downstream port, then the upstream one.
        switches = [path.name for path in reversed(chain[2::2])]
        ends = chain[:2]  # A link is as slow as its slower end.
        generations = [parse_generation(_read(end / "max_link_speed")) for end in ends]
        widths = [parse_whole(_read(end / "max_link_width")) for end in ends]
        return Device(
            bus_id=device.name,
            numa_node=parse_whole(_read(device / "numa_node")),
            pcie_path=(bridges[0], *switches) if bridges else (),
            pcie_generation=min(filter(None, generations), default=None),
            # 255 is how the kernel says that the device is not on PCIe.
            pcie_width=min((width for width in widths if width and width < 255), default=None),
        )


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _list(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []
