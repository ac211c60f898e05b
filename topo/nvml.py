"""What NVML tells of GPUs and NVLinks. Unlike CUDA, it is safe to use before a fork."""

import contextlib
import ctypes
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from accl.errors import UnsupportedError
from accl.topo.pci import parse_bus_id

_NODE_WORDS = 16  # Linux has at most 1,024 NUMA nodes.


@dataclass(frozen=True)
class Report:
    """One GPU."""

    bus_id: str
    name: str
    uuid: str
    numa_node: int | None
    pcie_generation: int | None
    pcie_width: int | None
    lanes: Counter[str | None]  # By the far end's bus id, or None for an NVSwitch.
    mig_uuids: tuple[str, ...]
    speed: int  # Only for ordering different models.


def import_library() -> Any:
    try:
        # Importing the bindings takes tens of milliseconds, which a machine without GPUs is spared.
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        raise UnsupportedError("the NVIDIA driver's libnvidia-ml.so.1 is not installed") from None
    try:
        import pynvml
    except ImportError:
        raise UnsupportedError("the package nvidia-ml-py is not installed") from None
    return pynvml


def read_gpus() -> tuple[list[Report], list[str]]:
    """The GPUs in bus order, and notes on those left out. Raises UnsupportedError without NVML."""
    library = import_library()
    reports, notes = [], []
    try:
        library.nvmlInit()
        try:
            for index in range(library.nvmlDeviceGetCount()):
                try:
                    reports.append(
                        _Gpu(library, library.nvmlDeviceGetHandleByIndex(index)).report()
                    )
                except library.NVMLError as error:
                    notes.append(f"NVML's GPU {index} is left out: {error}.")
        finally:
            with contextlib.suppress(library.NVMLError):
                library.nvmlShutdown()
    except library.NVMLError as error:
        raise UnsupportedError(f"NVML says: {error}") from None
    return sorted(reports, key=lambda report: report.bus_id), notes


class _Gpu:
    def __init__(self, library: Any, handle: Any) -> None:
        self._library = library
        self._handle = handle

    def report(self) -> Report:
        pci = self._ask("PciInfo")
        clock = self._ask("MaxClockInfo", self._library.NVML_CLOCK_SM)
        return Report(
            bus_id=(pci and parse_bus_id(_text(pci.busId))) or "",
            name=_text(self._ask("Name")),
            uuid=_text(self._library.nvmlDeviceGetUUID(self._handle)),
            numa_node=self._numa_node(),
            pcie_generation=self._ask("MaxPcieLinkGeneration") or None,
            pcie_width=self._ask("MaxPcieLinkWidth") or None,
            lanes=Counter(self._far_ends()),
            mig_uuids=tuple(self._mig_uuids()),
            speed=(self._ask("NumGpuCores") or 0) * (clock or 0),
        )

    def _ask(self, what: str, *arguments: object) -> Any:
        """None where the GPU, the driver, the sandbox or old bindings have no answer."""
        function = getattr(self._library, f"nvmlDeviceGet{what}", None)
        try:
            return function(self._handle, *arguments) if function else None
        except self._library.NVMLError:
            return None

    def _numa_node(self) -> int | None:
        words = self._ask("MemoryAffinity", _NODE_WORDS, self._library.NVML_AFFINITY_SCOPE_NODE)
        mask: int = sum(word << 64 * place for place, word in enumerate(words or ()))
        return mask.bit_length() - 1 if mask.bit_count() == 1 else None

    def _far_ends(self) -> Iterator[str | None]:
        library = self._library
        for lane in range(library.NVML_NVLINK_MAX_LINKS):
            if self._ask("NvLinkState", lane) != library.NVML_FEATURE_ENABLED:
                continue
            if self._ask("NvLinkCapability", lane, library.NVML_NVLINK_CAP_P2P_SUPPORTED) == 0:
                continue
            kind = self._ask("NvLinkRemoteDeviceType", lane)
            if kind == library.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                yield None
            elif kind != library.NVML_NVLINK_DEVICE_TYPE_IBMNPU:
                pci = self._ask("NvLinkRemotePciInfo", lane)
                bus_id = pci and parse_bus_id(_text(pci.busId))
                if bus_id and ":ff:ff." not in bus_id:
                    yield bus_id
                elif kind != library.NVML_NVLINK_DEVICE_TYPE_GPU:
                    yield None  # A virtual machine does not see its switches.

    def _mig_uuids(self) -> Iterator[str]:
        mode = self._ask("MigMode")
        if mode and mode[0] == self._library.NVML_DEVICE_MIG_ENABLE:
            for index in range(self._ask("MaxMigDeviceCount") or 0):
                if instance := self._ask("MigDeviceHandleByIndex", index):
                    yield _text(_Gpu(self._library, instance)._ask("UUID"))


def _text(value: str | bytes | None) -> str:
    """Old bindings return bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value or ""
