"""Which pairs of hosts to measure, and which of the results are slow."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from accl.doctor.report import Link, Report, latency_text, rate_text

Pair = tuple[int, int]

TRIALS = 3  # A link is slow only if it is so this often, or its host is with this many others.
_SLOW_SHARE = 0.6
_LATE_FACTOR, _LATE_MARGIN = 4, 500e-6


def tournament(hosts: Sequence[int]) -> Iterator[list[Pair]]:
    """Rounds of disjoint pairs, in which every host meets every other once."""
    order: list[int | None] = [*hosts, *[None] * (len(hosts) % 2)]
    for _ in range(len(order) - 1):
        facing = zip(order[: len(order) // 2], reversed(order), strict=False)
        yield [(a, b) for a, b in facing if a is not None and b is not None]
        order.insert(1, order.pop())


def disjoint(pairs: Iterable[Pair]) -> list[Pair]:
    busy: set[int] = set()
    chosen = []
    for pair in pairs:
        if busy.isdisjoint(pair):
            busy.update(pair)
            chosen.append(pair)
    return chosen


class Analysis:
    """Holds links against a typical host's best link, which a slow minority cannot move."""

    def __init__(self, links: Sequence[Link]) -> None:
        self._links = links
        self._working = [link for link in links if not link.error]
        self._by_host: dict[int, list[Link]] = {}
        for link in self._working:
            for host in (link.source, link.target):
                self._by_host.setdefault(host, []).append(link)
        groups = self._by_host.values()
        self.rate = _typical([max(link.bytes_per_second for link in own) for own in groups])
        self.latency = _typical([min(link.latency for link in own) for own in groups])

    def doubtful(self) -> list[Pair]:
        """The pairs to measure again, because noise could explain what is wrong with them."""
        suspects = [link for link in self._unconfirmed() if link.trials < TRIALS]
        return list(dict.fromkeys(_pair(link) for link in suspects))

    def judge(self, report: Report) -> None:
        self._judge_failures(report)
        unconfirmed = {id(link) for link in self._unconfirmed() if link.trials < TRIALS}
        for link in self._working:
            link.slow = (self._is_narrow(link) or self._is_late(link)) and id(
                link
            ) not in unconfirmed
        self._judge_speed(report, self._is_narrow, self._rates)
        self._judge_speed(report, self._is_late, self._latencies)
        report.slow_hosts = sorted(set(report.slow_hosts))
        if pairs := self.doubtful():
            message = f"{len(pairs)} pairs of hosts looked slow, and time ran out to rule out noise"
            hosts = {host for pair in pairs for host in pair}
            report.advise("bandwidth", hosts, message, "Run it again with more --seconds.")

    def _is_narrow(self, link: Link) -> bool:
        return link.bytes_per_second < _SLOW_SHARE * self.rate

    def _is_late(self, link: Link) -> bool:
        return link.latency > max(_LATE_FACTOR * self.latency, self.latency + _LATE_MARGIN)

    def _rates(self, links: Sequence[Link]) -> str:
        best = max(link.bytes_per_second for link in links)
        return f"{rate_text(best)}, where others reach {rate_text(self.rate)}"

    def _latencies(self, links: Sequence[Link]) -> str:
        best = min(link.latency for link in links)
        return f"a latency of {latency_text(best)}, where others have {latency_text(self.latency)}"

    def _bad_sides(self, is_bad: Callable[[Link], bool]) -> dict[tuple[int, str], list[Link]]:
        """The hosts all of whose links one way are bad, though their partners have good ones."""
        sides: dict[tuple[int, str], list[Link]] = {}
        for link in self._working:
            sides.setdefault((link.source, "sends"), []).append(link)
            sides.setdefault((link.target, "receives"), []).append(link)
        bad = {side for side, links in sides.items() if all(map(is_bad, links))}

        def witnesses(side: tuple[int, str]) -> int:
            if side[1] == "sends":
                return sum((link.target, "receives") not in bad for link in sides[side])
            return sum((link.source, "sends") not in bad for link in sides[side])

        return {side: sides[side] for side in sorted(bad) if witnesses(side) >= 2}

    def _unconfirmed(self) -> list[Link]:
        suspects = []
        for is_bad in (self._is_narrow, self._is_late):
            sides = self._bad_sides(is_bad).values()
            confirmed = {id(link) for links in sides if len(links) >= TRIALS for link in links}
            suspects += [
                link for link in self._working if is_bad(link) and id(link) not in confirmed
            ]
        return suspects

    def _judge_speed(
        self,
        report: Report,
        is_bad: Callable[[Link], bool],
        figures: Callable[[Sequence[Link]], str],
    ) -> None:
        explained: set[int] = set()
        sides = self._bad_sides(lambda link: link.slow and is_bad(link))
        for host in sorted({host for host, _ in sides}):
            ways = [way for way in ("sends", "receives") if (host, way) in sides]
            links = [link for way in ways for link in sides[host, way]]
            explained.update(map(id, links))
            report.slow_hosts.append(host)
            report.problem(
                "bandwidth",
                [host],
                f"{report.host_name(host)} {' and '.join(ways)} slowly: {figures(links)}",
                "Check its card, cable, rate limits and load, or leave it out of the job.",
            )
        rest = [
            one for one in self._working if one.slow and is_bad(one) and id(one) not in explained
        ]
        for link in rest:
            report.problem(
                "bandwidth",
                _pair(link),
                f"the link from {report.host_name(link.source)} to "
                f"{report.host_name(link.target)} is slow: {figures([link])}",
                "Check both hosts' cards and rate limits, and the switches between them.",
            )

    def _judge_failures(self, report: Report) -> None:
        remedy = "Open the ports of ACCL_PORT_RANGE in the firewall, and check NCCL_SOCKET_IFNAME."
        failed = {_pair(link): link.error for link in self._links if link.error}
        cut_off = set()
        for host in sorted({host for pair in failed for host in pair} - set(self._by_host)):
            errors = [error for pair, error in failed.items() if host in pair]
            if self._working:
                cut_off.add(host)
                message = f"{report.host_name(host)} has no working link to another: {errors[0]}"
                report.problem("network", [host], message, remedy)
        for pair, error in failed.items():
            if cut_off.isdisjoint(pair):
                ends = " and ".join(map(report.host_name, pair))
                report.problem("network", pair, f"{ends} cannot exchange data: {error}", remedy)


def _pair(link: Link) -> Pair:
    return min(link.source, link.target), max(link.source, link.target)


def _typical(values: Sequence[float]) -> float:
    return statistics.median(values) if values else 0.0
