"""Draws a training benchmark: a bar for each run, split into compute and exposed communication."""

from pathlib import Path
from typing import Any

from accl._text import printable
from accl.bench import plots
from accl.bench.table import figure_text
from accl.bench.train.summary import Row, Summary
from accl.bench.train.table import describe


def draw(summary: Summary, file: Path) -> None:
    results = summary["results"]
    bars = [len(result["runs"]) + 1 for result in results]
    with plots.drawing(file, 9, 0.8 + sum(0.7 + 0.28 * count for count in bars)) as figure:
        panels = figure.subplots(len(results), 2, squeeze=False, sharey="row", height_ratios=bars)
        for (speed, step), result in zip(panels, results, strict=True):
            _speed(speed, summary, result)
            _step(step, result)
        panels[-1][0].set_xlabel("samples a second")
        panels[-1][1].set_xlabel("a step, in ms")
        figure.legend(*panels[0][1].get_legend_handles_labels(), loc="outside lower right", ncols=2)
        figure.suptitle(describe(summary))


def _speed(panel: Any, summary: Summary, result: Row) -> None:
    rows = result["runs"]
    bars = panel.barh(
        range(len(rows)),
        [row["samples_per_second"] for row in rows.values()],
        color=[plots.color_of(summary["runs"][name]["backend"]) for name in rows],
    )
    texts = [
        "wrong" if row["fault"] else figure_text(row["samples_per_second"]) for row in rows.values()
    ]
    panel.bar_label(bars, texts, padding=3)
    panel.set_yticks(range(len(rows)), [printable(name) for name in rows])
    panel.set_title(f"{result['model']}, {result['parallel']}", loc="left")
    panel.invert_yaxis()
    panel.margins(x=0.15)
    panel.grid(False, axis="y")


def _step(panel: Any, result: Row) -> None:
    rows = result["runs"]
    steps = [row["step_seconds"] * 1e3 for row in rows.values()]
    if not result["compute_seconds"]:
        panel.barh(range(len(rows)), steps, color=plots.GREY, label="step")
        return
    compute = [min(result["compute_seconds"] * 1e3, step) for step in steps]
    exposed = [step - part for step, part in zip(steps, compute, strict=True)]
    panel.barh(range(len(rows)), compute, color=plots.GREY, label="compute")
    bars = panel.barh(
        range(len(rows)), exposed, left=compute, color=plots.RED, label="exposed communication"
    )
    shares = [f"{part / step:.0%}" for part, step in zip(exposed, steps, strict=True)]
    panel.bar_label(bars, shares, padding=3)
    panel.set_xlim(0, 1.15 * max(steps))
    panel.grid(False, axis="y")
