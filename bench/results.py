"""What one library gave in one setting."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path

from accl._spawn.processes import Record


@dataclass(frozen=True)
class Result:
    repeats: list[float]  # The slowest rank's seconds for one call, in each repeat.
    iterations: int
    wrong: int  # Elements, over all ranks and checked calls.
    sent: float  # Bytes for one call, over all hosts' interfaces.
    matmul: float | None = None  # The share of its speed that a matrix product kept meanwhile.

    @property
    def seconds(self) -> float:
        return statistics.median(self.repeats)


@dataclass
class Run:
    library: str
    setting: dict[str, str] = field(default_factory=dict)
    results: dict[int, Result] = field(default_factory=dict)  # By place in Options.trials.
    version: str = ""
    notes: list[str] = field(default_factory=list)
    failure: str | None = None
    installation: Path | None = None  # Of an MPI that is not the one on the PATH.

    @property
    def wrong(self) -> int:
        return sum(result.wrong for result in self.results.values())

    def take(self, record: Record) -> None:
        self.version = record.get("version", self.version)
        if "trial" in record:
            self.results[record["trial"]] = Result(
                record["seconds"],
                record["iterations"],
                int(record["wrong"]),
                record["sent"],
                record.get("matmul") or None,
            )
