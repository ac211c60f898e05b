"""A training benchmark's summary as text."""

from collections.abc import Iterator

from accl._text import aligned, count
from accl.bench.table import text_of
from accl.bench.train.runs import WITH_PROFILE
from accl.bench.train.summary import Row, Summary


def lines(summary: Summary) -> Iterator[str]:
    yield f"# {describe(summary)}"
    for name, run in summary["runs"].items():
        if run["failure"]:
            yield f"# {name} FAILED: {run['failure']}"
    for result in summary["results"]:
        yield ""
        yield from _case(summary, result)
    if summary["results"]:
        yield ""
        yield from (f"# {line}" for line in _legend(summary))


def describe(summary: Summary) -> str:
    config, facts = summary["config"], summary["runs"]["compute"]
    text = count(config["ranks"], "rank")
    if config["netns"]:
        text += f" in {len(config['netns'])} emulated hosts"
    if config["wire_rate"]:
        text += f" at {config['wire_rate'] * 8e-9:g} Gbit/s"
    if facts.get("gpu"):
        text += f", {facts['ranks_on_a_gpu']} on each {facts['gpu']}"
    elif facts.get("cores"):
        text += f", on {facts['cores']} cores"
    return f"{text}; {config['precision']}, {config['batch']} samples a rank"


def _case(summary: Summary, result: Row) -> Iterator[str]:
    yield f"{result['model']}, {result['parallel']}: {result['parameters'] / 1e6:.1f}M parameters"
    if alone := result["alone_seconds"]:
        compute = result["compute_seconds"]
        yield (
            f"  a step takes {alone * 1e3:.1f} ms on one rank alone, and {compute * 1e3:.1f} ms on "
            f"all without communication: {alone / compute:.0%} efficiency at best"
        )
    rows = [_cells(summary, name, row) for name, row in result["runs"].items()]
    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    yield from (f"  {line}" for line in aligned(cells, right=range(1, len(cells[0]) - 1)))
    for name, row in result["runs"].items():
        if (tuned := row["tuned"]) is not None:
            chosen = ", ".join(f"{knob}={value}" for knob, value in tuned.items())
            yield f"  {name} chose {chosen or 'to change nothing'}"
        if row["notes"]:
            yield f"  {name} chose {row['notes']}"
    if {"accl", "nccl", "nccl-plugin"} <= result["runs"].keys():
        gain, rest = (result["runs"][name]["ratio"] for name in ("nccl", "nccl-plugin"))
        shared = summary["runs"]["accl"]["ranks_on_a_gpu"] > 1
        yield (
            f"  of {gain:.2f}x over NCCL, {gain / rest:.2f}x comes from the transport, and "
            f"{rest:.2f}x from the algorithms{' and time-slicing' if shared else ''}"
        )


def _cells(summary: Summary, name: str, row: Row) -> dict[str, str]:
    exposed = row["exposed_seconds"]
    cells = {
        "run": name,
        "samples/s": f"{row['samples_per_second']:.2f}",
        "step ms": f"{row['step_seconds'] * 1e3:.1f}",
        "exposed ms": text_of(exposed and exposed * 1e3, "{:.1f}"),
        "of step": text_of(exposed and exposed / row["step_seconds"], "{:.0%}"),
        "efficiency": text_of(row["efficiency"], "{:.0%}"),
        "ratio": text_of(row["ratio"], "{:.2f}"),
    }
    if row["peak_bytes"] is not None:
        cells["peak GiB"] = f"{row['peak_bytes'] / 2**30:.2f}"
    if row["sent_bytes"] is not None:
        cells["sent MB"] = f"{row['sent_bytes'] / 1e6:.1f}"
    if summary["config"]["wire_rate"]:
        cells["wire busy"] = f"{row['wire_busy']:.0%}"
    return cells | {
        "loss": text_of(row["loss"], "{:.4f}"),
        "loss gap": text_of(row["loss_gap"], "{:.1e}"),
        "": f"WRONG: {row['fault']}" if row["fault"] else "",
    }


def _legend(summary: Summary) -> Iterator[str]:
    yield "step: the slowest rank's median. exposed: what it takes beyond the step without"
    yield "communication. efficiency: one rank's step alone, over this one. ratio: this step over"
    yield "accl's. loss gap: the largest at any step, relative to the first peer's, or else accl's."
    if summary["runs"].get(WITH_PROFILE, {}).get("rules") == 0:
        yield f'These ranks have no profile, so "{WITH_PROFILE}" adds nothing: see accl tune.'
    runs = summary["runs"].values()
    if any(run["backend"] == "nccl" and run.get("ranks_on_a_gpu", 0) > 1 for run in runs):
        yield "Processes take turns on a shared GPU, and NCCL's kernels use theirs up in waiting."
        yield "NCCL also has to count each rank as a host. With a GPU a rank it would do better."
