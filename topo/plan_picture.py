"""Draws the report of `accl plan`: the bids as bars, and each tree on the NVLink mesh."""

import math
from typing import Any

from accl.topo import svg
from accl.topo.machine import Machine
from accl.topo.plan_summary import MODELLED, best_bids, format_seconds, placement, title
from accl.topo.svg import MARGIN, Canvas, text_width

_BAR = 380  # The longest.
_NODE = 13  # A GPU's radius.
_COLUMNS = 4
_GAP = 12

_Point = tuple[float, float]


def draw_plan(report: dict[str, Any], machine: Machine) -> Canvas:
    canvas = Canvas(title(report))
    _draw_bids(canvas, report, canvas.heading(f"{placement(report, machine)}. {MODELLED}"))
    trees = report["trees"]
    if trees:
        caption = (
            "Each tree carries its share of the data. Roots are dark; unused NVLinks are grey."
        )
        canvas.text(MARGIN, canvas.bottom + 34, caption, 12, "start", fill=svg.MUTED)
    top = canvas.bottom + 14
    radius = max(58, 8.5 * len(machine.gpus))
    side = 2 * (radius + _NODE + 12)
    columns = max(_COLUMNS, math.ceil(math.sqrt(len(trees))))
    for place, tree in enumerate(trees):
        row, column = divmod(place, columns)
        x, y = MARGIN + column * (side + _GAP), top + row * (side + 22 + _GAP)
        canvas.box(x, y, side, side + 22, fill=svg.PANEL, rx=10)
        canvas.text(x + side / 2, y + 20, f"{tree['share']:.1%}", 13, font_weight="bold")
        _draw_tree(canvas, tree, machine, _ring(machine, x + side / 2, y + 22 + side / 2, radius))
    return canvas


def _draw_bids(canvas: Canvas, report: dict[str, Any], top: float) -> None:
    bars = [
        (bid["description"], bid["seconds"], svg.RULE if place else svg.GREEN)
        for place, bid in enumerate(best_bids(report))
    ]
    bars.append(("lower bound", report["bound_seconds"], svg.BLUE))
    longest = max(seconds for _, seconds, _ in bars) or 1
    left = MARGIN + max(text_width(label, 12) for label, _, _ in bars)
    for place, (label, seconds, colour) in enumerate(bars):
        y, width = top + 24 * place, max(_BAR * seconds / longest, 1.0)
        weight = "normal" if place else "bold"
        canvas.text(MARGIN, y + 13, label, 12, "start", font_weight=weight)
        canvas.box(left + 16, y, width, 17, fill=colour, rx=2)
        canvas.text(left + 24 + width, y + 13, format_seconds(seconds), 12, "start", fill=svg.MUTED)


def _ring(machine: Machine, x: float, y: float, radius: float) -> dict[int, _Point]:
    """Where each GPU goes: clockwise from the top."""
    indices = sorted(gpu.index for gpu in machine.gpus)
    angles = {index: math.tau * place / len(indices) for place, index in enumerate(indices)}
    return {i: (x + radius * math.sin(a), y - radius * math.cos(a)) for i, a in angles.items()}


def _draw_tree(
    canvas: Canvas, tree: dict[str, Any], machine: Machine, at: dict[int, _Point]
) -> None:
    for link in machine.links:
        if link.target is not None:
            canvas.path("M", *at[link.source], "L", *at[link.target], stroke="#cbd2d9")
    for parent, child in tree["edges"]:
        _draw_arrow(canvas, at[parent], at[child])
    for index, (x, y) in at.items():
        fill, ink = (svg.GREEN, "white") if index == tree["root"] else (svg.PALE_GREEN, svg.INK)
        canvas.add("circle", "", cx=x, cy=y, r=_NODE, fill=fill, stroke=svg.GREEN)
        canvas.text(x, y + 4, str(index), 12, fill=ink, font_weight="bold")


def _draw_arrow(canvas: Canvas, parent: _Point, child: _Point) -> None:
    length = math.dist(parent, child)
    dx, dy = (child[0] - parent[0]) / length, (child[1] - parent[1]) / length

    def point(back: float, aside: float) -> _Point:
        return child[0] - dx * back - dy * aside, child[1] - dy * back + dx * aside

    canvas.path("M", *parent, "L", *point(_NODE + 8, 0), stroke=svg.ORANGE, stroke_width=2.2)
    head = (*point(_NODE + 1, 0), "L", *point(_NODE + 10, 4.5), *point(_NODE + 10, -4.5))
    canvas.path("M", *head, "Z", fill=svg.ORANGE)
