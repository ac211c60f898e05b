"""The report of `accl plan` as text for a terminal."""

from typing import Any

from accl._text import aligned, count, printable
from accl.sizes import format_bytes
from accl.topo.machine import Machine
from accl.topo.outline import fabric
from accl.topo.summary import note_lines

MODELLED = "Times are modelled from nominal link speeds, not measured."
_MOST_RUNNERS_UP = 5


def plan_summary(report: dict[str, Any], machine: Machine) -> str:
    rows = [("", "modelled time", "algbw", "")]
    for place, bid in enumerate(best_bids(report)):
        role = "runner-up" if place else "chosen"
        rows.append((role, *_speed(report, bid["seconds"]), bid["description"]))
    bound = report["bound_seconds"]
    reached = f"the chosen plan reaches {bound / report['seconds']:.1%} of it" if bound else ""
    rows.append(("lower bound", *_speed(report, bound), reached))
    sections = [
        [f"{title(report)} {placement(report, machine)}"],
        aligned(rows),
        _busiest(report),
        _trees(report["trees"]),
        _checked(report["checked_steps"]),
        [f"{MODELLED} `accl bench {report['collective']}` measures them."],
        [line for note in report["notes"] for line in note_lines(note)],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def best_bids(report: dict[str, Any]) -> list[dict[str, Any]]:
    return [report, *report["runners_up"][:_MOST_RUNNERS_UP]]


def title(report: dict[str, Any]) -> str:
    return f"{report['collective']} of {format_bytes(report['bytes'])} of {report['dtype']}"


def placement(report: dict[str, Any], machine: Machine) -> str:
    gpus = report["gpus"]
    if len(gpus) > 1:
        place = f"GPUs {','.join(map(str, gpus))} ({fabric(machine)})"
    elif gpus:
        place = f"GPU {gpus[0]}"
    else:
        place = f"{count(report['ranks_per_host'], 'rank')} (host memory)"
    return (
        f"on {place} of each of {report['hosts']} hosts" if report["hosts"] > 1 else f"on {place}"
    )


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.2f} us"


def _speed(report: dict[str, Any], seconds: float) -> tuple[str, str]:
    return format_seconds(
        seconds
    ), f"{report['bytes'] / seconds / 1e9:.2f} GB/s" if seconds else "-"


def _busiest(report: dict[str, Any]) -> list[str]:
    link = report["busiest_link"]
    if not link["bytes"]:
        return []
    lanes = count(link["lanes"], "NVLink")
    end = link["target"] if link["source"] is None else link["source"]
    owner = "a GPU" if end is None else f"GPU{end}"
    name = {
        "nvlink": f"GPU{link['source']} to GPU{link['target']} ({lanes})",
        "nvswitch": f"between {owner} and the NVSwitch ({lanes})",
        "pcie": f"{owner}'s PCIe link",
        "network": "a host's network link",
        "memory": "a rank's way to host memory",
    }[link["kind"]]
    part = link["bytes"] / report["bytes"]
    return [f"busiest link: {name}, with {format_bytes(link['bytes'])} ({part:.0%} of the size)"]


def _checked(steps: int | None) -> list[str]:
    if steps is None:
        return []
    return [f"checked {count(steps, 'step')}: the results are right, with no race or deadlock"]


def _trees(trees: list[dict[str, Any]]) -> list[str]:
    rows = [("share", "root", "edges, parent>child")]
    for tree in trees:
        edges = " ".join(f"{parent}>{child}" for parent, child in tree["edges"])
        rows.append((f"{tree['share']:.1%}", f"GPU{tree['root']}", edges))
    return [f"{count(len(trees), 'tree')}:", *aligned(rows)] if trees else []
