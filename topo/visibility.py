"""Which GPUs CUDA shows to this process, and in what order, worked out without starting CUDA."""

import os
import re

from accl.topo.nvml import Report
from accl.topo.text import quote


def visible_gpus(reports: list[Report]) -> tuple[list[int], list[str]]:
    """Places in `reports`, which is in bus order, by CUDA's ordinal; and notes on the choice."""
    order = list(range(len(reports)))
    notes = []
    mixed = len({report.name for report in reports}) > 1
    if mixed and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        order.sort(key=lambda place: -reports[place].speed)
        notes.append(
            "The GPUs differ, and CUDA puts the fastest first by a rule of its own, so their "
            "numbers are a guess. CUDA_DEVICE_ORDER=PCI_BUS_ID makes them certain."
        )
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    if value is None or not reports:
        return order, notes

    chosen: list[int] = []
    for entry in map(str.strip, value.split(",")):
        place = _find(entry, reports, order)
        if place is None:
            if entry:
                notes.append(f"CUDA_VISIBLE_DEVICES ends at {quote(entry)}, which is not one GPU.")
            break
        if place not in chosen:
            chosen.append(place)
        elif not entry.startswith("MIG-"):
            return [], [f"CUDA_VISIBLE_DEVICES repeats {quote(entry)}, so CUDA shows no GPU."]
    if len(chosen) < len(reports):
        notes.append(f"CUDA_VISIBLE_DEVICES shows {len(chosen)} of {len(reports)} GPUs.")
    return chosen, notes


def _find(entry: str, reports: list[Report], order: list[int]) -> int | None:
    if entry.startswith(("GPU-", "MIG-")):
        # Older drivers name a MIG instance MIG-GPU-UUID/1/0.
        prefix = entry[4:].partition("/")[0] if entry.startswith("MIG-GPU-") else entry
        matches = [
            place
            for place, report in enumerate(reports)
            for uuid in (report.uuid, *report.mig_uuids)
            if uuid.lower().startswith(prefix.lower())
        ]
        return matches[0] if len(matches) == 1 and len(prefix) > 4 else None
    # CUDA reads a number as far as it goes, so "1gpu" is 1.
    number = re.match(r"\+?([0-9]{1,9})", entry)
    return order[int(number[1])] if number and int(number[1]) < len(order) else None
