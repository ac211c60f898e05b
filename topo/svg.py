"""A small SVG canvas. Every text and attribute is escaped, so names from files stay text."""

from pathlib import Path
from xml.etree import ElementTree

from accl import _files
from accl._text import printable

INK, MUTED, RULE, PANEL = "#1f2933", "#616e7c", "#9aa5b1", "#f3f5f8"
GREEN, PALE_GREEN = "#2f7d32", "#e3f2e1"
BLUE, PALE_BLUE = "#1d63b5", "#e1edfb"
ORANGE = "#c2570c"
MARGIN = 24


def text_width(text: str, size: float) -> float:
    """Generous, since the viewer picks the font."""
    return len(text) * size * 0.6


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "\u2026"


class Canvas:
    """Grows to hold what is drawn. An attribute's underscores become hyphens."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._root = ElementTree.Element("svg")
        self.add("title", title)
        self.add("rect", width="100%", height="100%", fill="white")
        self.right = self.bottom = 0.0

    def reach(self, x: float, y: float) -> None:
        self.right, self.bottom = max(self.right, x), max(self.bottom, y)

    def add(self, tag: str, content: str = "", **attributes: object) -> None:
        named = {name.replace("_", "-"): _number(value) for name, value in attributes.items()}
        ElementTree.SubElement(self._root, tag, named).text = printable(content)

    def box(self, x: float, y: float, width: float, height: float, **style: object) -> None:
        self.add("rect", "", x=x, y=y, width=width, height=height, **{"rx": 6, **style})
        self.reach(x + width, y + height)

    def path(self, *steps: str | float, **style: object) -> None:
        self.add("path", "", d=" ".join(map(_number, steps)), **{"fill": "none", **style})

    def text(
        self, x: float, y: float, text: str, size: float, anchor: str = "middle", **style: object
    ) -> None:
        style = {"fill": INK, **style}
        self.add("text", text, x=x, y=y, font_size=size, text_anchor=anchor, **style)
        self.reach(x + text_width(text, size) * {"start": 1, "middle": 0.5, "end": 0}[anchor], y)

    def heading(self, subtitle: str) -> float:
        """Returns where the picture may start."""
        self.text(MARGIN, MARGIN + 14, self._title, 18, "start", font_weight="bold")
        self.text(MARGIN, MARGIN + 36, subtitle, 13, "start", fill=MUTED)
        return MARGIN + 56

    def save(self, path: Path) -> None:
        width, height = round(self.right) + MARGIN, round(self.bottom) + MARGIN
        self._root.attrib |= {
            "xmlns": "http://www.w3.org/2000/svg",
            "width": str(width),
            "height": str(height),
            "viewBox": f"0 0 {width} {height}",
            "role": "img",
            "font-family": "Helvetica, Arial, DejaVu Sans, sans-serif",
        }
        ElementTree.indent(self._root, "")
        _files.write(path, ElementTree.tostring(self._root, "utf-8") + b"\n")


def _number(value: object) -> str:
    return f"{value:.1f}".removesuffix(".0") if isinstance(value, float) else str(value)
