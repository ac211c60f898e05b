"""What the doctor found."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeVar

VERSION = 1  # Of the JSON.

Facts = dict[str, Any]  # One rank's, from facts.gather.
_Value = TypeVar("_Value", bound=Hashable)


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


@dataclass
class Report:
    launcher: str
    size: int
    ranks: dict[int, Facts] = field(default_factory=dict)
    group: dict[str, Any] | None = None
    peer_access: dict[int, list[int]] = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)
    slow_hosts: list[int] = field(default_factory=list)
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


def ranks_by(ranks: Mapping[int, Facts], key: Callable[[Facts], _Value]) -> dict[_Value, list[int]]:
    """The ranks that have each value, the commonest value first."""
    groups: dict[_Value, list[int]] = {}
    for rank, facts in sorted(ranks.items()):
        groups.setdefault(key(facts), []).append(rank)
    return dict(sorted(groups.items(), key=lambda entry: -len(entry[1])))


def spans(ranks: Iterable[int]) -> str:
    """As "0-2, 5"."""
    runs = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    ends = [(run[0][1], run[-1][1]) for run in (list(pairs) for _, pairs in runs)]
    words = [str(first) if first == last else f"{first}-{last}" for first, last in ends]
    return ", ".join(words[:16]) + (" and more" if len(words) > 16 else "")


def name_ranks(ranks: Iterable[int]) -> str:
    listed = list(ranks)
    return f"{'rank' if len(listed) == 1 else 'ranks'} {spans(listed)}"


def rate_text(bytes_per_second: float) -> str:
    bits = 8 * bytes_per_second
    return f"{bits / 1e9:.2f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.1f} Mbit/s"


def latency_text(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us"
