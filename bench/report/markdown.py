"""Markdown in which other people's text stays text."""

import re
from collections.abc import Iterable, Sequence

from accl._text import printable

# An underscore within a word is safe. The last two would start a link.
_MARKS = re.compile(r"[\\`*\[\]<>|&~#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_LIST_START = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+=]))")


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> str:
    rule = "|" + "---|" * left + "--:|" * (len(titles) - left)
    first, *others = (f"| {' | '.join(row)} |" for row in (titles, *rows))
    return "\n".join([first, rule, *others])


def plain(text: object) -> str:
    """On one line, which may start a paragraph."""
    line = _MARKS.sub(r"\\\g<0>", printable(" ".join(str(text).split())))
    return _LIST_START.sub(r"\1\\", line)


def code(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
