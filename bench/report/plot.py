"""Draws one testbed: each collective's bandwidth, and its ratio to the quickest peer."""

from pathlib import Path
from typing import Any

from accl.bench import plots
from accl.bench.report.figures import Figure, figures_of, points_of
from accl.bench.report.stored import Entry
from accl.bench.report.testbeds import Testbed
from accl.bench.train.plot import draw as draw_training


def draw(testbed: Testbed, entries: list[Entry], file: Path) -> None:
    entries = [entry for entry in entries if figures_of(entry)]
    if testbed.kind == "train":
        draw_training(entries[0]["result"], file)
        return
    sweeps = [entry["result"] for entry in entries]
    types = list(dict.fromkeys(element for sweep in sweeps for element, _, _ in points_of(sweep)))
    with plots.drawing(file, 3.9 * (len(types) + 1), 1 + 2.2 * len(entries)) as figure:
        panels = figure.subplots(len(entries), len(types) + 1, squeeze=False)
        for (*bandwidths, ratio), entry in zip(panels, entries, strict=True):
            sweep = entry["result"]
            for panel, wanted in zip(bandwidths, types, strict=True):
                points = [(size, ours) for kind, size, ours in points_of(sweep) if kind == wanted]
                panel.set_title(f"{sweep['config']['collective']}, {wanted}", loc="left")
                if points:
                    plots.draw_curves(panel, sweep, points, "bus_bw", [str(testbed.limit)])
                else:
                    panel.set_axis_off()
            _ratios(ratio, figures_of(entry))
        emulated = f", emulated at {testbed.network[0]}" if testbed.network else ""
        figure.suptitle(f"{testbed.title}{emulated}\n{entries[0]['machine']}")
        plots.add_legend(figure, panels[:, :-1].flat)


def _ratios(panel: Any, figures: list[Figure]) -> None:
    figures = [figure for figure in figures if figure.ratio]
    if not figures:
        panel.set_axis_off()
        return
    for index, work in enumerate(dict.fromkeys(figure.work for figure in figures)):
        curve = [(figure.size, figure.ratio) for figure in figures if figure.work == work]
        style = {"color": plots.color_of("accl"), "linestyle": ("-", "--", ":", "-.")[index % 4]}
        panel.plot(*zip(*curve, strict=True), marker=".", label=work.rpartition(" ")[2], **style)
    if slower := [(figure.size, figure.ratio) for figure in figures if figure.is_behind]:
        panel.plot(*zip(*slower, strict=True), "o", color=plots.RED, label="slower than the peer")
    panel.axhline(1, color="black", linewidth=0.8)
    if max(figure.ratio or 0 for figure in figures) > 20:
        plots.count_by_tens(panel)
    else:
        panel.set_ylim(bottom=0)
    plots.mark_sizes(panel, [figure.size for figure in figures])
    panel.set_title("ACCL's speed over the quickest peer's", loc="left")
    panel.legend(fontsize=8)
