"""A made-up box for discovery: a sysfs tree on disk, and GPUs behind NVML's real bindings."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

SWITCH = "switch"


class SysfsTree:
    def __init__(self, root):
        self.root = root

    def write(self, folder, **files):
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (folder / name).write_text(f"{value}\n")
        return folder

    def link(self, path, target):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)

    def node(self, index, cpus):
        self.write(self.root / f"devices/system/node/node{index}", cpulist=cpus)

    def pci(self, path, **files):
        folder = self.write(self.root / "devices" / path, **files)
        self.link(self.root / "bus/pci/devices" / folder.name, folder)
        return folder

    def member(self, kind, name, device, **files):
        """An entry of /sys/class/`kind`, on a device or on none."""
        folder = self.write((device or self.root / "devices/virtual") / kind / name, **files)
        self.link(self.root / "class" / kind / name, folder)
        if device:
            self.link(folder / "device", device)
        return folder


@dataclass
class Card:
    bus: str
    uuid: str
    name: str = "NVIDIA Model A"
    cores: int = 100
    nodes: int = 0  # A mask.
    lanes: list = field(default_factory=list)  # Each a bus, SWITCH, or None if it is down.
    instances: list = field(default_factory=list)
    lost: bool = False


class Nvml:
    """Has the bindings' constants and errors. What it does not answer is not supported."""

    def __init__(self, cards, knows_remote_types=True):
        self.users = self.starts = 0
        self._answers = {
            "Count": lambda: len(cards),
            "HandleByIndex": lambda i: (
                refuse(pynvml.NVML_ERROR_GPU_IS_LOST) if cards[i].lost else cards[i]
            ),
            "PciInfo": lambda card: pci_info(card.bus),
            "Name": lambda card: card.name,
            "UUID": lambda card: card.uuid,
            "NumGpuCores": lambda card: card.cores,
            "MaxClockInfo": lambda card, clock: 1500,
            "MemoryAffinity": lambda card, words, scope: [card.nodes] + [0] * (words - 1),
            "NvLinkState": lambda card, i: (
                int(bool(card.lanes[i])) if i < len(card.lanes) else refuse()
            ),
            "NvLinkRemotePciInfo": lambda card, i: pci_info(card.lanes[i]),
            "MigMode": lambda card: [int(bool(card.instances))] * 2,
            "MaxMigDeviceCount": lambda card: len(card.instances),
            "MigDeviceHandleByIndex": lambda card, i: Card("", card.instances[i]),
        }
        if knows_remote_types:
            self._answers["NvLinkRemoteDeviceType"] = lambda card, i: (
                pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
                if card.lanes[i] == SWITCH
                else pynvml.NVML_NVLINK_DEVICE_TYPE_GPU
            )

    def nvmlInit(self):
        self.users += 1
        self.starts += 1

    def nvmlShutdown(self):
        self.users -= 1

    def __getattr__(self, name):
        real = getattr(pynvml, name)
        if not name.startswith("nvmlDeviceGet"):
            return real
        return self._answers.get(name.removeprefix("nvmlDeviceGet"), lambda *_: refuse())


def refuse(code=pynvml.NVML_ERROR_NOT_SUPPORTED):
    raise pynvml.NVMLError(code)


def pci_info(bus):
    busid = "FFFFFFFF:FF:FF.0" if bus == SWITCH else f"00000000:{bus.upper()}:00.0"
    return SimpleNamespace(busId=busid)


def four_cards():
    """Two bridged pairs. One lane of the second is down at one end."""
    return [
        Card("0a", "GPU-aa11", lanes=["0b", "0b"]),
        Card("0b", "GPU-aa22", lanes=["0a", "0a"]),
        Card("81", "GPU-bb33", lanes=[None, "c1"]),
        Card("c1", "GPU-cc44", lanes=["81", "81"]),
    ]


def two_sockets(root):
    """For `four_cards`: the first two share a switch with a NIC, and the others are apart."""
    tree = SysfsTree(root)
    tree.node(0, "0-3")
    tree.node(1, "4-7")
    first, second = (
        {"numa_node": n, "local_cpulist": cpus} for n, cpus in [(0, "0-3"), (1, "4-7")]
    )
    switch = "pci0000:00/0000:00:01.0/0000:01:00.0"
    tree.pci(f"{switch}/0000:02:00.0", max_link_speed="8.0 GT/s PCIe", max_link_width=8)
    fast = {"max_link_speed": "16.0 GT/s PCIe", "max_link_width": 16}
    tree.pci(f"{switch}/0000:02:00.0/0000:0a:00.0", **first, **fast)
    tree.pci(f"{switch}/0000:02:01.0/0000:0b:00.0", **first, **fast)
    tree.pci("pci0000:80/0000:80:01.0/0000:81:00.0", **second)
    tree.pci("pci0000:c0/0000:c0:01.0/0000:c1:00.0", **second)

    near = tree.pci(f"{switch}/0000:02:02.0/0000:0c:00.0", **first)
    tree.member("net", "ib0", near, operstate="down")
    rdma = tree.member("infiniband", "mlx5_0", near)
    tree.write(rdma / "ports/1", state="4: ACTIVE", rate="100 Gb/sec (4X EDR)")
    virtio = tree.write(tree.pci("pci0000:80/0000:80:02.0", **second) / "virtio1")
    tree.member("net", "eth1", virtio, operstate="up", speed=100_000)
    tree.member("infiniband", "rxe0", None, parent="eth1")
    management = tree.pci("pci0000:c0/0000:c0:02.0", **second)
    tree.member("net", "eno1", management, operstate="up", speed=1000)
    unplugged = tree.pci("pci0000:c0/0000:c0:03.0", **second)
    tree.member("net", "eth2", unplugged, operstate="down", speed=-1)
    tree.member("net", "docker0", None, operstate="up", speed=10_000)
    return tree
