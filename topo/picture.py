"""Draws a machine: the PCIe tree of each NUMA node above a row of devices, and NVLinks below it."""

import math

from accl._text import count
from accl.topo import svg
from accl.topo.machine import Gpu, Link, Machine, Nic
from accl.topo.outline import Branch, headline, nic_state, outline, pcie_link
from accl.topo.summary import note_lines
from accl.topo.svg import MARGIN, Canvas, shorten, text_width

_LEVEL = 58  # From one row of the tree to the next.
_BRANCH_HEIGHT = 28
_GAP = 10
_SMALL = 10
_BUNDLE_COLOURS = (svg.GREEN, svg.ORANGE, "#7b3fa0", "#0b7f8a", "#b0285c")


def draw_machine(machine: Machine, source: str) -> Canvas:
    canvas = Canvas(shorten(source, 80))
    row = _Trees(canvas, outline(machine), canvas.heading(headline(machine)))
    _draw_switch(canvas, row, [link for link in machine.links if link.target is None])
    _draw_bundles(canvas, row, [link for link in machine.links if link.target is not None])
    y = canvas.bottom + 12
    for note in machine.notes:
        for line in note_lines(note):
            y += 16
            canvas.text(MARGIN, y, shorten(line.strip(), 120), 11, "start", fill=svg.MUTED)
    return canvas


def _details(device: Gpu | Nic) -> list[str]:
    if isinstance(device, Gpu):
        lines = [device.name.removeprefix("NVIDIA "), device.bus_id, pcie_link(device)]
    else:
        lines = [*device.names[:3], device.bus_id, nic_state(device)]
    return [shorten(line, 20) for line in lines if line]


def _children(item: Branch | Gpu | Nic) -> tuple[Branch | Gpu | Nic, ...]:
    return item.children if isinstance(item, Branch) else ()


def _depth(item: Branch | Gpu | Nic) -> int:
    return max((1 + _depth(child) for child in _children(item)), default=0)


def _most_details(item: Branch | Gpu | Nic) -> int:
    if isinstance(item, Branch):
        return max(map(_most_details, item.children))
    return len(_details(item))


def _caption(branch: Branch) -> str:
    if branch.kind == "NUMA node":
        return f"NUMA node {branch.name}"
    return branch.kind


def _own_width(item: Branch | Gpu | Nic) -> float:
    if isinstance(item, Branch):
        return (
            max(text_width(_caption(item), 12), text_width(shorten(item.detail, 30), _SMALL)) + 20
        )
    return max([68, *(text_width(line, _SMALL) + 12 for line in _details(item))])


def _width(item: Branch | Gpu | Nic) -> float:
    return max(_own_width(item), sum(_width(child) + _GAP for child in _children(item)) - _GAP)


class _Trees:
    """Draws the NUMA nodes side by side, and remembers where the GPUs went."""

    def __init__(self, canvas: Canvas, nodes: list[Branch], top: float) -> None:
        self._canvas = canvas
        self._device_top = top + 26 + _LEVEL * max(map(_depth, nodes), default=0)
        self._device_height = 34 + 13 * max(map(_most_details, nodes), default=0)
        self.bottom = self._device_top + self._device_height
        self.centres: dict[int, float] = {}
        left: float = MARGIN
        for node in nodes:
            width = _width(node) + 28
            canvas.box(left, top, width, self.bottom + 14 - top, fill=svg.PANEL, rx=10)
            self._draw(node, left + 14, top + 26)
            left += width + 16

    def _draw(self, item: Branch | Gpu | Nic, left: float, top: float) -> None:
        centre = left + _width(item) / 2
        if not isinstance(item, Branch):
            self._draw_device(item, centre)
            return
        left = centre - (sum(_width(child) + _GAP for child in item.children) - _GAP) / 2
        for child in item.children:
            end = top + _LEVEL if isinstance(child, Branch) else self._device_top
            fork = top + (_LEVEL + _BRANCH_HEIGHT) / 2
            steps = ("M", centre, top, "V", fork, "H", left + _width(child) / 2, "V", end)
            self._canvas.path(*steps, stroke=svg.RULE, stroke_width=1.5)
            self._draw(child, left, top + _LEVEL)
            left += _width(child) + _GAP
        self._draw_branch(item, centre, top)

    def _draw_branch(self, branch: Branch, centre: float, top: float) -> None:
        canvas, width = self._canvas, _own_width(branch)
        if branch.kind != "NUMA node":
            canvas.box(
                centre - width / 2, top, width, _BRANCH_HEIGHT, fill="white", stroke=svg.RULE
            )
            canvas.text(centre, top + 18, _caption(branch), 12)
            return
        canvas.box(centre - width / 2, top - 12, width, _BRANCH_HEIGHT + 12, fill="#3e4c59")
        canvas.text(centre, top + (5 if branch.detail else 12), _caption(branch), 12, fill="white")
        if branch.detail:
            canvas.text(centre, top + 20, shorten(branch.detail, 30), _SMALL, fill="#d5dce3")

    def _draw_device(self, device: Gpu | Nic, centre: float) -> None:
        canvas, top, width = self._canvas, self._device_top, _own_width(device)
        if isinstance(device, Gpu):
            self.centres[device.index] = centre
            label, line, fill = device.label, svg.GREEN, svg.PALE_GREEN
        else:
            label, line, fill = f"NIC{device.index}", svg.BLUE, svg.PALE_BLUE
        canvas.box(centre - width / 2, top, width, self._device_height, fill=fill, stroke=line)
        details = _details(device)
        y = top + (self._device_height - 13 * len(details)) / 2 + 5
        canvas.text(centre, y, label, 13, font_weight="bold")
        for place, detail in enumerate(details, 1):
            canvas.text(centre, y + 13 * place, detail, _SMALL, fill=svg.MUTED)


def _draw_switch(canvas: Canvas, row: _Trees, links: list[Link]) -> None:
    if not links:
        return
    top = row.bottom + 64
    centres = [row.centres[link.source] for link in links]
    for link, x in zip(links, centres, strict=True):
        canvas.path("M", x, row.bottom, "V", top, stroke=svg.GREEN, stroke_width=4)
        _draw_lanes(canvas, x, row.bottom + 38, link.lanes, svg.GREEN)
    left, right = min(centres) - 44, max(centres) + 44
    canvas.box(left, top, right - left, 30, fill=svg.GREEN)
    canvas.text((left + right) / 2, top + 20, "NVSwitch", 13, fill="white", font_weight="bold")


def _draw_bundles(canvas: Canvas, row: _Trees, links: list[Link]) -> None:
    if not links:
        return
    pairs = [(link.source, link.target or 0) for link in links]
    peers: dict[int, list[int]] = {}
    for one, other in pairs:
        peers.setdefault(one, []).append(other)
        peers.setdefault(other, []).append(one)

    def port(gpu: int, peer: int) -> float:
        """Near peers get the outer places on the GPU's edge, so that its own arcs do not cross."""
        here = row.centres[gpu]
        order = sorted(peers[gpu], key=lambda p: (row.centres[p] > here, -row.centres[p]))
        return here + (order.index(peer) - (len(order) - 1) / 2) * min(12, 56 / len(order))

    widths = sorted({link.lanes for link in links})
    colours = {n: _BUNDLE_COLOURS[i % len(_BUNDLE_COLOURS)] for i, n in enumerate(widths)}
    labels = []
    for link, (one, other) in zip(links, pairs, strict=True):
        start, end = port(one, other), port(other, one)
        span = abs(end - start)
        drop = 26 + min(span * 0.3, 9 * math.sqrt(span))
        low = row.bottom + drop / 0.75  # A cubic curve gets three quarters of the way there.
        steps = ("M", start, row.bottom, "C", start, low, end, low, end, row.bottom)
        canvas.path(*steps, stroke=colours[link.lanes], stroke_width=_stroke(link.lanes))
        labels.append(((start + end) / 2, row.bottom + drop, link.lanes, colours[link.lanes]))
    for label in labels:
        _draw_lanes(canvas, *label)

    x: float = MARGIN
    y = canvas.bottom + 22
    for lanes, colour in colours.items():
        canvas.path("M", x, y - 4, "h", 24, stroke=colour, stroke_width=_stroke(lanes))
        canvas.text(x + 30, y, count(lanes, "NVLink"), 11, "start", fill=svg.MUTED)
        x += 112


def _stroke(lanes: int) -> float:
    return min(0.4 + 1.2 * lanes, 4.0)


def _draw_lanes(canvas: Canvas, x: float, y: float, lanes: int, colour: str) -> None:
    label = f"\u00d7{lanes}"
    width = text_width(label, _SMALL) + 12
    canvas.box(x - width / 2, y - 8, width, 16, fill="white", stroke=colour, rx=8)
    canvas.text(x, y + 3.5, label, _SMALL, fill=colour)
