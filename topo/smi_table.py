"""Finds the matrix in saved `nvidia-smi topo -m` output, and checks that it is whole.

Pastes lose their tabs, so cells are words, not columns. Whatever stands before a row's label (an
indent, a quote mark, a log's prefix) is ignored.
"""

import re
from dataclasses import dataclass

from accl.topo.text import MAX_LANES, fault, quote

GPU = re.compile(r"GPU(0|[1-9][0-9]{0,5})")
_CELL = re.compile(r"X|NV[1-9][0-9]{0,5}|PIX|PXB|PHB|NODE|SYS|SOC")
_CELLS = "X, NV#, PIX, PXB, PHB, NODE, SYS or SOC"
_LIST = re.compile(r"[0-9]{1,6}(-[0-9]{1,6})?(,[0-9]{1,6}(-[0-9]{1,6})?)*|N/A")
_TRAILING = re.compile(r"\b(CPU Affinity|NUMA Affinity|GPU NUMA ID)\b", re.IGNORECASE)
# A terminal drops the tab at which it wraps a line, and so joins two of these.
_TOKEN = re.compile(
    rf"(?:GPU|NIC|mlx[0-9]_(?:bond_)?)[0-9]+|{_CELL.pattern}|CPU|NUMA|GPU|Affinity|ID"
)
_PREFIX_END = re.compile(r"[>|]|(?<=[#:\]])(?=GPU[0-9]|NIC[0-9]|mlx[0-9]_)")
_SHAPE = "the matrix may be cut off, or its lines wrapped"


@dataclass(frozen=True)
class Row:
    label: str
    line: int
    cells: list[str]
    cpus: str
    numa: str


def has_matrix(lines: list[str]) -> bool:
    return any(_is_row(words) or _is_header(words) for words in map(_words, lines))


def read_rows(lines: list[str]) -> list[Row]:
    """A row for each GPU and NIC, in the order of the columns."""
    numbered = [(n, words) for n, words in enumerate(map(_words, lines), 1) if words]
    _check_one_matrix(numbered)
    first = next((i for i, (_, words) in enumerate(numbered) if _is_row(words)), None)
    if first is None:
        line = next(line for line, words in numbered if _is_header(words))
        raise fault(line, f"no row follows this header; {_SHAPE}")
    if first == 0 or not any(map(GPU.fullmatch, numbered[first - 1][1])):
        raise fault(numbered[first][0], f"no header such as 'GPU0 GPU1' is above it; {_SHAPE}")
    labels, trailing = _read_header(*numbered[first - 1])

    body, rest = numbered[first : first + len(labels)], numbered[first + len(labels) :]
    rows = [
        _read_row(line, words, label, labels, trailing)
        for label, (line, words) in zip(labels, body, strict=False)
    ]
    if len(rows) < len(labels):
        raise fault(rows[-1].line, f"the matrix is cut off: {labels[len(rows)]} has no row")
    _check_nothing_follows(rest, len(labels))
    _check_symmetry(rows)
    if len(rows) > 1 and GPU.fullmatch(labels[-1]) and rows[-1].line == len(lines):
        pairs = zip(rows, body, strict=True)
        *others, last = (len(words[words.index(r.label) :]) for r, (_, words) in pairs)
        if last < min(others):
            raise fault(rows[-1].line, f"the row of {labels[-1]} is cut off in its affinities")
    return rows


def _words(line: str) -> list[str]:
    """Without the marks of a quotation or a Markdown table, and with joined cells set apart."""
    words = []
    for word in _PREFIX_END.sub(" ", line).split():
        if "".join(tokens := _TOKEN.findall(word)) == word:
            words += tokens
        elif word.strip("-:`"):
            words.append(word)
    return words


def _is_row(words: list[str]) -> bool:
    at = next((i for i, word in enumerate(words) if GPU.fullmatch(word)), len(words))
    return any(map(_CELL.fullmatch, words[at + 1 : at + 2])) and "X" in words[at + 1 :]


def _is_header(words: list[str]) -> bool:
    return words[:2] == ["GPU0", "GPU1"] or ("GPU0" in words and "Affinity" in words)


def _read_header(line: int, words: list[str]) -> tuple[list[str], list[str]]:
    start = next(i for i, word in enumerate(words) if GPU.fullmatch(word))
    text = " ".join(words[start:])
    labels = _TRAILING.split(text)[0].split()
    seen = set()
    for label in labels:
        if label in seen:
            raise fault(line, f"the header has {quote(label)} twice")
        seen.add(label)
    return labels, [title.lower() for title in _TRAILING.findall(text)]


def _read_row(
    line: int, words: list[str], label: str, labels: list[str], trailing: list[str]
) -> Row:
    if label not in words:
        found = quote(" ".join(words))
        raise fault(line, f"expected the row of {quote(label)}, not {found}; {_SHAPE}")
    after = words[words.index(label) + 1 :]
    cells, tail = after[: len(labels)], after[len(labels) :]
    for column, cell in zip(labels, cells, strict=False):
        if not _CELL.fullmatch(cell):
            raise fault(line, f"{label} has {quote(cell)} under {column}, not one of {_CELLS}")
        if (cell == "X") != (column == label):
            raise fault(line, f"{label} has {cell} under {column}, but X marks the device itself")
        if cell.startswith("NV") and not (GPU.fullmatch(label) and GPU.fullmatch(column)):
            raise fault(line, f"{label} has {cell} under {column}, but NVLinks join only GPUs")
        if cell.startswith("NV") and int(cell[2:]) > MAX_LANES:
            raise fault(line, f"{cell} is over the limit of {MAX_LANES} NVLinks")
    if len(cells) < len(labels):
        raise fault(line, f"the row of {label} has {len(cells)} of {len(labels)} cells; {_SHAPE}")
    if tail and _CELL.fullmatch(tail[0]):
        raise fault(line, f"the row of {label} has more cells than the header; {_SHAPE}")
    for word in tail:
        if not _LIST.fullmatch(word):
            raise fault(line, f"{label} has {quote(word)}, not an affinity such as 0-15 or N/A")
    cells = ["SYS" if cell == "SOC" else cell for cell in cells]
    return Row(label, line, cells, *_affinities(tail, trailing))


def _affinities(tail: list[str], titles: list[str]) -> tuple[str, str]:
    """The CPUs and NUMA nodes. Empty cells leave no word, so the count tells which are there."""
    if "gpu numa id" in titles:
        tail = tail[:-1]
    tail = ["" if word == "N/A" else word for word in tail]
    if len(tail) == 1 and "numa affinity" in titles and tail[0].isdecimal():
        return "", tail[0]
    cpus, numa, *_ = *tail, "", ""
    return cpus, numa


def _check_one_matrix(numbered: list[tuple[int, list[str]]]) -> None:
    """Before all else, since the lines of several hosts may be interleaved, as by pdsh or srun."""
    seen: dict[str, int] = {}
    for line, words in numbered:
        if not _is_row(words):
            continue
        label = next(filter(GPU.fullmatch, words))
        # The rows of `nvidia-smi topo -p2p` look alike, but have other cells.
        after = words[words.index(label) + 1 :]
        is_ours = all(_CELL.fullmatch(word) or _LIST.fullmatch(word) for word in after)
        if is_ours and seen.setdefault(label, line) != line:
            raise fault(
                line,
                f"a second matrix starts here: {label} has a row on line {seen[label]} too. "
                "Keep one host's table in a file",
            )


def _check_nothing_follows(rest: list[tuple[int, list[str]]], columns: int) -> None:
    for place, (line, words) in enumerate(rest):
        cells = sum(1 for word in words if _CELL.fullmatch(word))
        if place == 0 and cells >= columns and "=" not in words:
            raise fault(line, f"this row has no column in the header; {_SHAPE}")
        if _is_row(words) and cells > 1:
            raise fault(line, "a second matrix starts here; keep one machine in a file")


def _check_symmetry(rows: list[Row]) -> None:
    for i, row in enumerate(rows):
        for j, other in enumerate(rows[:i]):
            if row.cells[j] != other.cells[i]:
                raise fault(
                    row.line,
                    f"the matrix is not symmetric: {row.label} has {row.cells[j]} under "
                    f"{other.label}, but on line {other.line} {other.label} has {other.cells[i]} "
                    f"under {row.label}",
                )
