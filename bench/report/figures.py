"""Picks out of a job's JSON the figures that a report shows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from accl.bench.options import HALVES
from accl.bench.report.testbeds import BY_NAME, Testbed


@dataclass(frozen=True)
class Figure:
    """One size of a sweep, or one model of a training job."""

    bed: str  # The testbed's name, under the key that stored reports have.
    work: str  # The collective and the type, or the model and the strategy.
    size: int
    seconds: float | None  # None if the result was wrong.
    peer: str | None  # The quickest, among those that do not run on ACCL's plugin.
    ratio: float | None
    plugin_ratio: float | None
    share: float | None  # Of the testbed's physical limit.

    @property
    def score(self) -> float | None:
        """Under 1 if ACCL was slower than the peer, and 0 if it was wrong."""
        return 0.0 if self.seconds is None else self.ratio

    @property
    def is_behind(self) -> bool:
        return self.score is not None and self.score < 1


def figures_of(entry: dict[str, Any]) -> list[Figure]:
    if not isinstance(result := entry["result"], dict):  # A script's is text.
        return []
    testbed = BY_NAME[entry["bed"]]
    return list((_of_sweep if testbed.kind == "sweep" else _of_training)(testbed, result))


def points_of(sweep: dict[str, Any]) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """Each type, size and entry of ACCL's."""
    for row in sweep["results"]:
        yield from ((row["type"], int(row["size"]), row[half]) for half in HALVES if row[half])


def _of_sweep(testbed: Testbed, sweep: dict[str, Any]) -> Iterator[Figure]:
    for element, size, ours in points_of(sweep):
        ratios = {label: peer and peer["ratio"] for label, peer in ours["peers"].items()}
        limit, is_right = ours.get(f"{testbed.limit}_limit"), not ours["nwrong"]
        yield Figure(
            testbed.name,
            f"{sweep['config']['collective']}, {element}",
            size,
            ours["time"] / 1e6 if is_right else None,
            *_against(sweep["runs"], ratios),
            limit / ours["time"] if limit and is_right else None,
        )


def _of_training(testbed: Testbed, summary: dict[str, Any]) -> Iterator[Figure]:
    for result in summary["results"]:
        if ours := result["runs"].get("accl"):
            ratios = {name: row["ratio"] for name, row in result["runs"].items() if name != "accl"}
            is_right = not any(row["fault"] for row in result["runs"].values())
            yield Figure(
                testbed.name,
                f"{result['model']}, {result['parallel']}",
                0,
                float(ours["step_seconds"]) if is_right else None,
                *_against(summary["runs"], ratios if is_right else {}),
                None,
            )


def _against(
    runs: dict[str, Any], ratios: dict[str, float | None]
) -> tuple[str | None, float | None, float | None]:
    """The quickest peer and its ratio, and the ratio of NCCL on the plugin."""
    peers, plugin = [], None
    for label, ratio in ratios.items():
        if ratio and "NCCL_NET_PLUGIN" in runs[label]["setting"]:
            plugin = float(ratio)
        elif ratio:
            peers.append((float(ratio), label.partition(".")[0]))
    best, peer = min(peers) if peers else (None, None)
    return peer, best, plugin
