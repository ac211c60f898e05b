"""What the doctor found."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from accl._ranks import ranks_by

VERSION = 1  # Of the JSON.

Facts = dict[str, Any]  # One rank's, from facts.gather.


@dataclass(frozen=True)
class Finding:
    level: Literal["problem", "advice"]  # A problem fails or slows a job; advice may be ignored.
    topic: str
    ranks: tuple[int, ...]
    message: str
    remedy: str


@dataclass
class Link:
    """One direction between two hosts, each of which goes by its first rank."""

    source: int
    target: int
    bytes_per_second: float = 0.0  # The best of its trials, since noise only slows.
    latency: float = 0.0  # One way, in seconds. The lowest seen.
    trials: int = 0
    error: str = ""
    slow: bool = False


@dataclass(frozen=True)
class Trial:
    """A call, or an order of calls, that all ranks ran."""

    name: str
    memory: Literal["host", "cuda"]
    seconds: float  # On the slowest rank.
    wrong: int  # Elements, over all ranks.
    bytes: int = 0
    algorithm: str = "auto"


@dataclass
class Report:
    launcher: str
    size: int
    ranks: dict[int, Facts] = field(default_factory=dict)
    group: dict[str, Any] | None = None
    peer_access: dict[int, list[int]] = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)
    slow_hosts: list[int] = field(default_factory=list)
    calls: list[Trial] = field(default_factory=list)
    orders: list[Trial] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(finding.level != "problem" for finding in self.findings)

    def hosts(self) -> list[list[int]]:
        """Each host's ranks."""
        return sorted(ranks_by(self.ranks, lambda facts: facts["host"]).values())

    def host_name(self, rank: int) -> str:
        return f"host {self.ranks[rank]['name']} (rank {rank})"

    def problem(self, topic: str, ranks: Iterable[int], message: str, remedy: str) -> None:
        self.findings.append(Finding("problem", topic, tuple(sorted(ranks)), message, remedy))

    def advise(self, topic: str, ranks: Iterable[int], message: str, remedy: str) -> None:
        self.findings.append(Finding("advice", topic, tuple(sorted(ranks)), message, remedy))

    def as_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "ok": self.ok,
            **asdict(self),
            "ranks": [{"rank": rank, **facts} for rank, facts in sorted(self.ranks.items())],
            "peer_access": [
                {"rank": rank, "peers": peers} for rank, peers in sorted(self.peer_access.items())
            ],
        }


def rate_text(bytes_per_second: float) -> str:
    bits = 8 * bytes_per_second
    return f"{bits / 1e9:.2f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.1f} Mbit/s"


def latency_text(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us"
