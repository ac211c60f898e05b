"""Picks out of a job's JSON the figures that a report shows, and holds them against the aims."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from accl.bench.options import HALVES
from accl.bench.report.beds import BY_NAME, Aim, Bed


@dataclass(frozen=True)
class Figure:
    """One size of a sweep, or one model of a training job."""

    bed: str
    work: str  # The collective and the type, or the model and the strategy.
    size: int
    seconds: float | None  # None if the result was wrong.
    peer: str | None  # The quickest, among those that do not run on ACCL's plugin.
    ratio: float | None
    plugin_ratio: float | None
    share: float | None  # Of the bed's physical limit.

    def reached(self, aim: Aim) -> float | None:
        return aim.reached(self.size, self.ratio, self.share)

    @property
    def score(self) -> float | None:
        """How much of its hardest aim it reaches. Under 1 is a miss."""
        if self.seconds is None:
            return 0.0
        scores = map(self.reached, BY_NAME[self.bed].aims)
        return min((score for score in scores if score is not None), default=None)

    @property
    def missed(self) -> list[Aim]:
        return [aim for aim in BY_NAME[self.bed].aims if (self.reached(aim) or 1) < 1]


def figures_of(entry: dict[str, Any]) -> list[Figure]:
    bed, result = BY_NAME[entry["bed"]], entry["result"]
    if result is None or bed.kind == "script":
        return []
    return list((_of_sweep if bed.kind == "sweep" else _of_training)(bed, result))


def points_of(sweep: dict[str, Any]) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """Each type, size and entry of ACCL's."""
    for row in sweep["results"]:
        yield from ((row["type"], int(row["size"]), row[half]) for half in HALVES if row[half])


def _of_sweep(bed: Bed, sweep: dict[str, Any]) -> Iterator[Figure]:
    for element, size, ours in points_of(sweep):
        ratios = {label: peer and peer["ratio"] for label, peer in ours["peers"].items()}
        limit, is_right = ours.get(f"{bed.limit}_limit"), not ours["nwrong"]
        yield Figure(
            bed.name,
            f"{sweep['config']['collective']}, {element}",
            size,
            ours["time"] / 1e6 if is_right else None,
            *_against(sweep["runs"], ratios),
            limit / ours["time"] if limit and is_right else None,
        )


def _of_training(bed: Bed, summary: dict[str, Any]) -> Iterator[Figure]:
    for result in summary["results"]:
        if ours := result["runs"].get("accl"):
            ratios = {name: row["ratio"] for name, row in result["runs"].items() if name != "accl"}
            is_right = not any(row["fault"] for row in result["runs"].values())
            yield Figure(
                bed.name,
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
