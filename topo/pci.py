"""The spellings of PCI addresses and speeds that sysfs, NVML and NCCL's files share."""

import re

_BUS_ID = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6, 128.0: 7}


def parse_bus_id(text: str) -> str | None:
    """As Linux writes it, "0000:07:00.0". NVML has capitals and a domain of eight digits."""
    match = _BUS_ID.fullmatch(text.strip().lower())
    return f"{int(match[1] or '0', 16):04x}:{match[2]}" if match else None


def parse_generation(speed: str) -> int | None:
    """From a speed such as "16.0 GT/s PCIe"."""
    match = re.match(r"\s*([0-9]+(?:\.[0-9]+)?) ?GT/s", speed)
    return _GENERATIONS.get(float(match[1])) if match else None


def parse_whole(text: str) -> int | None:
    """None for all the ways of saying "unknown": "", "N/A", "-1"."""
    return int(text) if re.fullmatch(r"\s*[0-9]{1,9}\s*", text, re.ASCII) else None
