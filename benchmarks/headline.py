"""Draws the README's table of speeds, so that the picture and the table cannot differ.

python benchmarks/headline.py docs/pictures/speed.svg
"""

import argparse
import re
from pathlib import Path

from accl.bench.plots import COLORS, RED, drawing

README = Path(__file__).parents[1] / "README.md"
ROW = re.compile(r"^\| (.+) \| (.+) \| (?:([\d.]+) to )?([\d.]+)× \|$", re.MULTILINE)  # noqa: RUF001


def draw(figure, rows):
    axes = figure.subplots()
    labels = []
    for place, (work, peer, least, most) in enumerate(rows):
        color = COLORS["accl"] if float(most) >= 1 else RED
        axes.barh(place, float(most), 0.6, color=color, alpha=0.35)
        axes.barh(place, float(least or most), 0.6, color=color)
        ratio = f"{least} to {most}" if least else most
        caption = f"{ratio}\N{MULTIPLICATION SIGN} {peer}"
        axes.text(max(float(most), 1) + 0.05, place, caption, va="center")
        labels.append(re.sub(r"\]\(.*?\)|[\[`]", "", work).replace(", ", ",\n", 1))
    axes.set_yticks(range(len(rows)), labels)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlim(0, 1.55 * max(float(row[3]) for row in rows))
    axes.grid(False)
    axes.set_xlabel("ACCL's speed over the other library's, from the worst case to the best")
    figure.suptitle("Measured with all ranks on one GPU, and on emulated networks")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="an SVG or PNG file")
    output = parser.parse_args().output
    rows = ROW.findall(README.read_text("utf-8"))
    with drawing(output, 9, 0.9 + 0.4 * len(rows)) as figure:
        draw(figure, rows)


if __name__ == "__main__":
    main()
