"""The header, 13 columns and footer that nccl-tests prints, and that its parsers expect."""

import itertools
import os
import statistics
from collections.abc import Iterator, Sequence

from accl.bench.collectives import NEVER_IN_PLACE, Trial
from accl.bench.options import HALVES, Options
from accl.bench.results import Result, Run

ROW = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}" + "  {:>7}  {:>6}  {:>6}  {:>6}" * 2
APIS = {"python": "accl.Communicator", "torch": "torch.distributed", "native": "the C++ API"}


def header(options: Options, gpus: Sequence[str]) -> Iterator[str]:
    calls = f"seconds: {options.seconds:g}" if options.seconds else f"iters: {options.iterations}"
    yield f"# Collective test starting: {options.collective}"
    yield (
        f"# nRanks {options.ranks} nThread {options.threads} minBytes {options.sizes[0]} "
        f"maxBytes {options.sizes[-1]} warmup iters: {options.warmups} {calls} "
        f"repeats: {options.repeats} validation: {options.checks} graph: {options.graph_launches}"
    )
    yield f"# ACCL through {APIS[options.api]}; the slowest rank's time, median of the repeats"
    lossless = os.environ.get("ACCL_LOSSLESS", "0")
    yield f"# Data: random whole numbers, so that sums are exact; ACCL_LOSSLESS={lossless}"
    if options.compression:
        yield f"# Compressed to {options.compression} between hosts; bandwidths count float32 bytes"
    if options.collective in NEVER_IN_PLACE:
        yield "# This call has no in-place form: both halves use separate buffers"
    yield "#"
    yield "# Using devices"
    for rank in range(options.ranks):
        place = f"process {rank // options.threads}"
        if options.netns:
            place += f" in {options.netns[options.hosts[rank]]}"
        local = rank % (options.launch.local_size * options.threads) if options.launch else rank
        device = f"{local % len(gpus)} {gpus[local % len(gpus)]}" if gpus else "cpu"
        yield f"#  Rank {rank:2} {place} device {device}"
    yield "#"
    yield f"#{'out-of-place':>74}{'in-place':>31}"
    titles = ("size", "count", "type", "redop", "root", *("time", "algbw", "busbw", "#wrong") * 2)
    units = ("(B)", "(elements)", "", "", "", *("(us)", "(GB/s)", "(GB/s)", "") * 2)
    for line in (titles, units):
        yield "#" + ROW.format(*line)[1:].rstrip()


def rows(options: Options) -> list[dict[str, int]]:
    """For each row, the place in options.trials of each half that is run."""
    places = itertools.count()
    count = len(options.trials) // len(options.halves)
    return [{half: next(places) for half in options.halves} for _ in range(count)]


def row(options: Options, run: Run, places: dict[str, int]) -> str:
    trial = options.trials[min(places.values())]
    cells: list[object] = [trial.bytes, trial.count, trial.element.label, trial.op, trial.root]
    for half in HALVES:
        if result := run.results.get(places.get(half, -1)):
            algorithm, bus = bandwidths(trial, result)
            cells += [fit(result.seconds * 1e6, 7), fit(algorithm, 6), fit(bus, 6)]
            cells.append(result.wrong if options.checks else "N/A")
        else:
            cells += ["N/A"] * 4
    return ROW.format(*cells)


def footer(options: Options, run: Run) -> Iterator[str]:
    verdict = "FAILED" if run.wrong or run.failure else "OK"
    yield f"# Out of bounds values : {run.wrong} {verdict}"
    yield f"# Avg bus bandwidth    : {average_bus_bandwidth(options, run):g}"
    yield "#"
    yield f"# Collective test concluded: {options.collective}"


def bandwidths(trial: Trial, result: Result) -> tuple[float, float]:
    """The algorithm's and the bus's, in GB/s."""
    algorithm = trial.bytes / result.seconds / 1e9
    return algorithm, algorithm * trial.bus_factor


def average_bus_bandwidth(options: Options, run: Run) -> float:
    each = [bandwidths(options.trials[index], result)[1] for index, result in run.results.items()]
    return statistics.fmean(each or [0.0])


def fit(value: float, width: int) -> str:
    """With as many of two decimals as the column has room for."""
    texts = [f"{value:.{decimals}f}" for decimals in (2, 1, 0)]
    return next((text for text in texts if len(text) <= width), texts[-1])


def figure_text(value: float) -> str:
    """Three digits, or all the whole ones."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def text_of(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)
