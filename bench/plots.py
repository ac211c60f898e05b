"""The look of the benchmarks' plots, and the plot of a size sweep."""

import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogLocator

from accl import _files
from accl._text import printable
from accl.bench.options import HALVES
from accl.sizes import format_bytes

GREY, RED = "#b0b7bf", "#d55e00"
COLORS = {"accl": "#0072b2", "nccl": "#009e73", "gloo": "#e69f00", "mpi": "#cc79a7"}
LIMITS = {"wire": "--", "pcie": ":", "memory": "-."}
MOST_PANELS = 24
STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # A setting may hold a dollar sign.
    "svg.fonttype": "none",
    "svg.hashsalt": "accl",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}

Point = tuple[int, dict[str, Any]]  # A size, and ACCL's entry for it in a sweep's JSON.


@contextlib.contextmanager
def drawing(file: Path, width: float, height: float) -> Iterator[Any]:
    """A figure of that many inches, which is saved at the end."""
    with matplotlib.rc_context(STYLE):
        figure = Figure((width, height), dpi=120, layout="constrained")
        yield figure
        for text in figure.findobj(Text):  # A control character would leave an SVG unreadable.
            text.set_text("\n".join(map(printable, text.get_text().split("\n"))))
        data = io.BytesIO()
        figure.savefig(data, format=file.suffix[1:].lower())
    _files.write(file, data.getvalue())


def color_of(library: str) -> str:
    return COLORS.get(library, "#6b7280")


def draw_sweep(sweep: dict[str, Any], file: Path) -> None:
    """A row for each type, op, root and half that the sweep's JSON has."""
    series: dict[str, list[Point]] = {}
    for row, half in itertools.product(sweep["results"], HALVES):
        if row[half]:
            words = [row["type"], *([row["redop"]] if row["redop"] != "none" else [])]
            words += [f"root {row['root']}"] if row["root"] >= 0 else []
            title = ", ".join([*words, half.replace("_", " ")])
            series.setdefault(title, []).append((row["size"], row[half]))
    shown = list(series.items())[:MOST_PANELS]
    with drawing(file, 9, 0.8 + 2.8 * len(shown)) as figure:
        config = sweep["config"]
        title = f"{config['collective']}, {config['ranks']} ranks, {config['device']}"
        title += f", {len(config['netns'])} emulated hosts" if config["netns"] else ""
        title += f", ACCL sends {config['compression']}" if config["compression"] else ""
        title += f" (the first {len(shown)} of {len(series)})" if len(shown) < len(series) else ""
        figure.suptitle(title)
        if not shown:
            return
        panels = figure.subplots(len(shown), 2, squeeze=False)
        for (time, bandwidth), (name, points) in zip(panels, shown, strict=True):
            draw_curves(time, sweep, points, "time")
            draw_curves(bandwidth, sweep, points, "bus_bw")
            time.set_title(name, loc="left")
        add_legend(figure, figure.axes)


def draw_curves(
    panel: Any,
    sweep: dict[str, Any],
    points: list[Point],
    field: str,
    limits: Iterable[str] = LIMITS,
) -> None:
    """`field` of ACCL, its peers and the limits, by size. A wrong result is left out."""
    markers = itertools.cycle("os^Dv<>")
    for label, run in sweep["runs"].items():
        entries = [(size, ours["peers"].get(label, ours)) for size, ours in points]
        curve = [(size, entry[field]) for size, entry in entries if entry and not entry["nwrong"]]
        setting = " ".join(f"{name}={value}" for name, value in run["setting"].items())
        style = {"color": color_of(run["library"]), "marker": next(markers), "markersize": 4}
        if curve:
            name = f"{run['library']} {setting}".strip()
            panel.plot(*zip(*curve, strict=True), label=name, **style)
    for name in limits:
        curve = [
            (size, limit if field == "time" else ours[field] * ours["time"] / limit)
            for size, ours in points
            if (limit := ours.get(f"{name}_limit"))
        ]
        if curve:
            style = {"color": "black", "linestyle": LIMITS[name], "marker": "_", "linewidth": 1}
            panel.plot(*zip(*curve, strict=True), label=f"{name} limit", **style)
    if field == "time":
        count_by_tens(panel)
        panel.set_ylabel("µs")
    else:
        panel.set_ylim(bottom=0)
        panel.set_ylabel("bus bandwidth, GB/s")
    mark_sizes(panel, [size for size, _ in points])


def count_by_tens(panel: Any) -> None:
    panel.set_yscale("log")
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    panel.yaxis.set_major_formatter(lambda value, _: f"{value:,.9g}")


def mark_sizes(panel: Any, sizes: Sequence[int]) -> None:
    sizes = sorted(set(sizes))
    if sizes[0] > 0:
        panel.set_xscale("log", base=2)
    ticks = sizes[:: -(-len(sizes) // 5)]
    panel.set_xticks(ticks, [format_bytes(size) for size in ticks])
    panel.minorticks_off()


def add_legend(figure: Any, panels: Iterable[Any]) -> None:
    """One for all those panels, in as many columns as fit."""
    lines = {line.get_label(): line for panel in panels for line in panel.get_lines()}
    for columns in range(5, 0, -1):
        legend = figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns)
        if columns == 1 or legend.get_window_extent().width <= figure.bbox.width:
            return
        legend.remove()
