"""Sizes in bytes, as commands take them."""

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
