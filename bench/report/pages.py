"""Writes a report from its folder's jobs: Markdown tables, a plot for each bed, and JSON."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from accl import _files
from accl.bench.report import stored
from accl.bench.report.beds import BEDS, Aim, Bed
from accl.bench.report.figures import Figure, figures_of
from accl.bench.report.markdown import code, plain, table
from accl.bench.table import figure_text, text_of
from accl.sizes import format_bytes

FURTHEST = 15
PEER_NAMES = {"mpi": "MPI", "gloo": "Gloo", "nccl": "NCCL"}
LIMIT_NAMES = {"wire": "the wire limit", "pcie": "the PCIe limit", "memory": "the memory limit"}
INTRODUCTION = """\
# ACCL beside its peers

Times are the slowest rank's, as the median of the repeats, with results checked. A ratio is the
time of the peer's quickest setting over ACCL's, in the same run. **Bold** marks a figure that
misses its aim, and a dash one that does not apply."""


def write(folder: Path, skipped: dict[str, str], plot_format: str | None) -> str:
    """Returns a line that sums it up."""
    entries = stored.load(folder)
    by_bed = {bed: [entries[n] for n in stored.job_names(bed) if n in entries] for bed in BEDS}
    by_bed = {bed: own for bed, own in by_bed.items() if own}
    figures = {bed: [f for e in own for f in figures_of(e)] for bed, own in by_bed.items()}
    every = [figure for own in figures.values() for figure in own]
    misses = sorted(filter(_misses, every), key=lambda figure: figure.score or 0)
    # Another machine, or an earlier run, may have measured it.
    skipped = {k: v for k, v in skipped.items() if k not in {bed.name for bed in by_bed}}
    failed = {name: entry["failure"] for name, entry in entries.items() if entry["failure"]}

    blocks = [INTRODUCTION, *_overview(figures, misses)]
    for title, reasons in (("Failed", failed), ("Skipped", skipped)):
        if reasons:
            rows = ([plain(what), plain(why)] for what, why in reasons.items())
            blocks += [f"## {title}", table(["what", "why"], rows, left=2)]
    for bed, own in by_bed.items():
        blocks += _section(bed, own, figures[bed])
        if plot_format and figures[bed]:
            from accl.bench.report.plot import draw

            draw(bed, own, folder / f"{bed.name}.{plot_format}")
            blocks.append(f"![{bed.title}]({bed.name}.{plot_format})")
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
    return f"{folder / 'report.md'}: {len(every)} figures, of which {len(misses)} miss their aim"


def _misses(figure: Figure) -> bool:
    return figure.score is not None and figure.score < 1


def _overview(figures: dict[Bed, list[Figure]], misses: list[Figure]) -> Iterator[str]:
    rows = []
    for bed, own in figures.items():
        ratios = [figure.ratio for figure in own if figure.ratio]
        spread = [min(ratios), statistics.geometric_mean(ratios)] if ratios else [None, None]
        counts = [str(len(own)), str(sum(map(_misses, own)))]
        if own:
            rows.append([bed.name, bed.title, *counts, *(text_of(x, "{:.2f}") for x in spread)])
    if rows:
        titles = ["bed", "is", "figures", "misses", "least ratio", "geometric mean"]
        yield table(titles, rows, left=2)
    if misses:
        yield "## Furthest from the aim"
        yield table(
            ["bed", "work", "size", "ratio", "of the limit", "of the aim"],
            (
                [
                    f.bed,
                    plain(f.work),
                    format_bytes(f.size) if f.size else "-",
                    text_of(f.ratio, "{:.2f}"),
                    text_of(f.share, "{:.0%}"),
                    f"{f.score:.0%}" if f.seconds else "wrong",
                ]
                for f in misses[:FURTHEST]
            ),
            left=2,
        )


def _section(bed: Bed, entries: list[stored.Entry], figures: list[Figure]) -> Iterator[str]:
    yield f"## {bed.title}"
    places = dict.fromkeys(f"{e['machine']}, ACCL {e['accl']}, {e['date']}" for e in entries)
    facts = [plain("; ".join(places)) + "."]
    if bed.network:
        each = f" and {bed.network[1]} a connection" if bed.network[1:] else ""
        facts.append(f"The network is emulated, at {bed.network[0]} a host{each}.")
    if bed.aims:
        facts.append(f"Aims: {'; '.join(_aim(bed, aim) for aim in bed.aims)}.")
    yield "\n".join(facts)
    if bed.kind == "script":
        yield code("".join(entry["result"] or "" for entry in entries).rstrip())
    elif figures:
        yield _sweep_table(bed, figures) if bed.kind == "sweep" else _training_table(entries[0])
    commands = [f"tools/test-hosts up 2 {' '.join(bed.network)}"] if bed.network else []
    yield code("\n".join([*commands, *(entry["command"] for entry in entries)]), "sh")


def _aim(bed: Bed, aim: Aim) -> str:
    peer = PEER_NAMES.get(bed.peers[0], bed.peers[0])
    ways = [f"{aim.ratio:g}\N{MULTIPLICATION SIGN} {peer}"] if aim.ratio else []
    ways += [f"{aim.share:.0%} of {LIMIT_NAMES[str(bed.limit)]}"] if aim.share else []
    return " or ".join(ways) + (f" from {format_bytes(aim.size)}" if aim.size else "")


def _sweep_table(bed: Bed, figures: list[Figure]) -> str:
    sizes = sorted({figure.size for figure in figures})
    lines: dict[str, Callable[[Figure], str]] = {
        f"against {PEER_NAMES.get(bed.peers[0], bed.peers[0])}": lambda f: _marked(
            text_of(f.ratio, "{:.2f}"), any(aim.ratio for aim in f.missed)
        ),
        "against NCCL on the plugin": lambda f: text_of(f.plugin_ratio, "{:.2f}"),
        f"of {LIMIT_NAMES[str(bed.limit)]}": lambda f: _marked(
            text_of(f.share, "{:.0%}"), any(aim.share for aim in f.missed)
        ),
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
            missed = work in figures and figures[work].peer == name and _misses(figures[work])
            exposed = row["exposed_seconds"]
            rows.append(
                [
                    plain(work),
                    plain(name),
                    figure_text(row["samples_per_second"]),
                    text_of(exposed and exposed / row["step_seconds"], "{:.0%}"),
                    text_of(row["efficiency"], "{:.0%}"),
                    _marked(text_of(row["ratio"], "{:.2f}"), missed),
                    _marked(
                        "wrong" if row["fault"] else text_of(row["loss"], "{:.4f}"),
                        bool(row["fault"]),
                    ),
                ]
            )
    titles = ["model", "backend", "samples a second", "exposed", "efficiency", "ratio", "loss"]
    return table(titles, rows, left=2)


def _marked(text: str, missed: bool) -> str:
    return f"**{text}**" if missed and text != "-" else text
