"""Writes a report from its folder's jobs: Markdown tables, a plot for each testbed, and JSON."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from accl import _files
from accl.bench.report import stored
from accl.bench.report.figures import Figure, figures_of
from accl.bench.report.markdown import code, plain, table
from accl.bench.report.testbeds import TESTBEDS, Testbed, find
from accl.bench.table import figure_text, text_of
from accl.sizes import format_bytes

FURTHEST = 15
PEER_NAMES = {"mpi": "MPI", "gloo": "Gloo", "nccl": "NCCL"}
LIMIT_NAMES = {"wire": "the wire limit", "pcie": "the PCIe limit", "memory": "the memory limit"}
INTRODUCTION = """\
# ACCL beside its peers

Times are the slowest rank's, as the median of the repeats, with results checked. A ratio is the
time of the peer's quickest setting over ACCL's, in the same run. **Bold** marks a figure where
ACCL is slower or wrong, and a dash one that does not apply."""


def write(folder: Path, skipped: dict[str, str], plot_format: str | None) -> str:
    """Returns a line that sums it up."""
    entries = stored.load(folder)
    known = filter(None, (find(entry["bed"], entry["result"]) for entry in entries.values()))
    by_testbed = {
        testbed: own
        for testbed in (*TESTBEDS, *known)
        if (own := [entries[name] for name in stored.job_names(testbed) if name in entries])
    }
    figures = {
        testbed: [f for e in own for f in figures_of(e)] for testbed, own in by_testbed.items()
    }
    every = [figure for own in figures.values() for figure in own]
    behind = sorted((f for f in every if f.is_behind), key=lambda figure: figure.score or 0)
    # Another machine, or an earlier run, may have measured it.
    skipped = {
        k: v for k, v in skipped.items() if k not in {testbed.name for testbed in by_testbed}
    }
    failed = {name: entry["failure"] for name, entry in entries.items() if entry["failure"]}

    blocks = [INTRODUCTION, *_overview(figures, behind)]
    for title, reasons in (("Failed", failed), ("Skipped", skipped)):
        if reasons:
            rows = ([plain(what), plain(why)] for what, why in reasons.items())
            blocks += [f"## {title}", table(["what", "why"], rows, left=2)]
    for testbed, own in by_testbed.items():
        blocks += _section(testbed, own, figures[testbed])
        if plot_format and figures[testbed]:
            from accl.bench.report.plot import draw

            draw(testbed, own, folder / f"{testbed.name}.{plot_format}")
            blocks.append(f"![{testbed.title}]({testbed.name}.{plot_format})")
    _files.write(folder / "report.md", ("\n\n".join(blocks) + "\n").encode(errors="replace"))
    _files.write_json(
        folder / "report.json",
        {
            "format": stored.FORMAT,
            "version": stored.VERSION,
            "figures": [asdict(figure) | {"score": figure.score} for figure in every],
            "failed": failed,
            "skipped": skipped,
        },
    )
    return f"{folder / 'report.md'}: {len(every)} figures, {len(behind)} of them slower or wrong"


def _overview(figures: dict[Testbed, list[Figure]], behind: list[Figure]) -> Iterator[str]:
    rows = []
    for testbed, own in figures.items():
        ratios = [figure.ratio for figure in own if figure.ratio]
        spread = [min(ratios), statistics.geometric_mean(ratios)] if ratios else [None, None]
        counts = [str(len(own)), str(sum(figure.is_behind for figure in own))]
        if own:
            rows.append(
                [testbed.name, testbed.title, *counts, *(text_of(x, "{:.2f}") for x in spread)]
            )
    if rows:
        titles = ["testbed", "is", "figures", "slower", "least ratio", "geometric mean"]
        yield table(titles, rows, left=2)
    if behind:
        yield "## Furthest behind the peer"
        yield table(
            ["testbed", "work", "size", "ratio", "of the limit"],
            (
                [
                    f.bed,
                    plain(f.work),
                    format_bytes(f.size) if f.size else "-",
                    text_of(f.ratio, "{:.2f}") if f.seconds else "wrong",
                    text_of(f.share, "{:.0%}"),
                ]
                for f in behind[:FURTHEST]
            ),
            left=2,
        )


def _section(testbed: Testbed, entries: list[stored.Entry], figures: list[Figure]) -> Iterator[str]:
    yield f"## {plain(testbed.title)}"
    places = dict.fromkeys(f"{e['machine']}, ACCL {e['accl']}, {e['date']}" for e in entries)
    facts = [plain("; ".join(places)) + "."]
    if testbed.network:
        each = f" and {testbed.network[1]} a connection" if testbed.network[1:] else ""
        facts.append(f"The network is emulated, at {testbed.network[0]} a host{each}.")
    yield "\n".join(facts)
    if testbed.kind == "script":
        yield code("".join(entry["result"] or "" for entry in entries).rstrip())
    elif figures:
        yield (
            _sweep_table(testbed, figures)
            if testbed.kind == "sweep"
            else _training_table(entries[0])
        )
    commands = [f"tools/test-hosts up 2 {' '.join(testbed.network)}"] if testbed.network else []
    yield code("\n".join([*commands, *(entry["command"] for entry in entries)]), "sh")


def _sweep_table(testbed: Testbed, figures: list[Figure]) -> str:
    sizes = sorted({figure.size for figure in figures})
    lines: dict[str, Callable[[Figure], str]] = {
        f"against {PEER_NAMES.get(testbed.peers[0], testbed.peers[0])}": lambda f: _marked(
            text_of(f.ratio, "{:.2f}"), f.is_behind
        ),
        "against NCCL on the plugin": lambda f: text_of(f.plugin_ratio, "{:.2f}"),
        f"of {LIMIT_NAMES[str(testbed.limit)]}": lambda f: text_of(f.share, "{:.0%}"),
    }
    rows = []
    for work in dict.fromkeys(figure.work for figure in figures):
        found = {figure.size: figure for figure in figures if figure.work == work}
        for title, show in ({f"{plain(work)}, µs": _micro} | lines).items():
            cells = [show(found[size]) if size in found else "-" for size in sizes]
            rows += [[title, *cells]] if set(cells) != {"-"} else []
    return table(["", *map(format_bytes, sizes)], rows)


def _micro(figure: Figure) -> str:
    return "**wrong**" if figure.seconds is None else figure_text(figure.seconds * 1e6)


def _training_table(entry: stored.Entry) -> str:
    rows, figures = [], {figure.work: figure for figure in figures_of(entry)}
    for result in entry["result"]["results"]:
        work = f"{result['model']}, {result['parallel']}"
        for name, row in result["runs"].items():
            slower = work in figures and figures[work].peer == name and figures[work].is_behind
            exposed = row["exposed_seconds"]
            rows.append(
                [
                    plain(work),
                    plain(name),
                    figure_text(row["samples_per_second"]),
                    text_of(exposed and exposed / row["step_seconds"], "{:.0%}"),
                    text_of(row["efficiency"], "{:.0%}"),
                    _marked(text_of(row["ratio"], "{:.2f}"), slower),
                    _marked(
                        "wrong" if row["fault"] else text_of(row["loss"], "{:.4f}"),
                        bool(row["fault"]),
                    ),
                ]
            )
    titles = ["model", "backend", "samples a second", "exposed", "efficiency", "ratio", "loss"]
    return table(titles, rows, left=2)


def _marked(text: str, slower: bool) -> str:
    return f"**{text}**" if slower and text != "-" else text
