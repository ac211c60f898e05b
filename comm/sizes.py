"""Sizes in bytes, as commands take and show them."""

import argparse
import re
from decimal import Decimal

UNITS = ("", "K", "M", "G", "T")


def parse_size(text: str) -> int:
    """An argparse type. It takes 8, 64K, 1.5MB or "2 GiB", and every unit is a power of 1024."""
    match = re.fullmatch(r"(\d+\.?\d*) ?([KMGT]?)(?:I?B)?", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 64K, 32M or 1G")
    return int(Decimal(match[1]) * (1 << 10 * UNITS.index(match[2])))


def format_bytes(size: float) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{size / 1024**power:.4g} {units[power]}"
