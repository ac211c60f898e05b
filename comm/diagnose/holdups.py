"""Where a job's waiting went: to ranks that came late, or to data on slow links.

At many moments of the time that all records cover, each waiting rank's chain of waits is followed
through the groups. It ends at a rank that is in no call, or at a call that all its ranks have made.
"""

import bisect
import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from accl._text import aligned
from accl.diagnose.jobs import Job
from accl.diagnose.records import Operation, innermost
from accl.diagnose.waits import matches

SHORTEST_SECONDS = 0.3  # Less of a job says nothing about it.
NOTABLE_SHARE = 0.2  # Of that time.
SLOW_LINK_FACTOR = 3
MOST_ROWS = 8
_MOVING = -1  # In place of an awaited rank.


@dataclass
class Laggard:
    rank: int
    seconds: float = 0.0  # In which others waited for it.
    waiting: float = 0.0  # The sum over those others.
    late_for: Counter[tuple[str, str, str]] = field(default_factory=Counter)

    def usual_call(self) -> str:
        if not self.late_for:
            return ""
        ((name, group, site), _), *_ = self.late_for.most_common(1)
        return f'{name} in group "{group}"' + (f" at {innermost(site)}" if site else "")


@dataclass(frozen=True)
class Link:
    sender: int
    receiver: int
    seconds: float
    rate: float


class Holdups:
    def __init__(self, job: Job) -> None:
        self._job = job
        histories = [p.operations for p in job.processes.values() if p.operations]
        self._start = max((calls[0].ended for calls in histories), default=0.0)
        self._end = min((max(call.ended for call in calls) for calls in histories), default=0.0)
        self.seconds = self._end - self._start
        self.moving_seconds = 0.0  # In which ranks waited for data alone.
        self.laggards: list[Laggard] = []  # The worst first.
        if self.seconds >= SHORTEST_SECONDS and len(histories) > 1:
            self._sample(moments=2000 if len(histories) <= 128 else 250)

    def summary(self) -> list[str]:
        """The one thing that slowed the job, if one stands out."""
        worst = self.laggards[0].seconds if self.laggards else 0.0
        is_data = self.moving_seconds > max(worst, NOTABLE_SHARE * self.seconds)
        if is_data and (lines := self._slow_links()):
            return lines
        leading = [one for one in self.laggards if one.seconds > worst / 2]
        held = sum(one.seconds for one in leading)
        if not leading or held < NOTABLE_SHARE * self.seconds:
            return []
        if 2 * len(leading) > len(self._job.processes):
            return []
        one = len(leading) == 1
        return [
            f"{self._job.name(laggard.rank for laggard in leading)} {'is' if one else 'are'} slow, "
            f"and held the others up for {min(held, self.seconds):.1f} s of the last "
            f"{self.seconds:.1f} s",
            *(f"most often late for {call}" for call in [leading[0].usual_call()] if call),
            f"data on its way cost {self.moving_seconds:.1f} s, so the cause is "
            f"{'that rank' if one else 'those ranks'}, and not a link",
        ][: 3 if self.moving_seconds < held else 2]

    def table(self) -> list[str]:
        if not self.laggards:
            return []
        charged: dict[int, float] = defaultdict(float)
        for process in self._job.processes.values():
            for peer in process.record.peers:
                charged[peer.rank] += peer.wait_seconds
        rows = [["rank", "held others up", "their waiting", "since the start", "mostly late for"]]
        for one in self.laggards[:MOST_ROWS]:
            times = one.seconds, one.waiting, charged[one.rank]
            rows.append([str(one.rank), *(f"{time:.2f} s" for time in times), one.usual_call()])
        return [
            f"who caused the waiting in the last {self.seconds:.1f} s:",
            *(f"  {line}" for line in aligned(rows, right=range(4))),
            f"  data on its way held ranks up for {self.moving_seconds:.2f} s",
        ]

    def _sample(self, moments: int) -> None:
        step = self.seconds / moments
        active: list[dict[int, list[Operation]]] = [defaultdict(list) for _ in range(moments)]
        last: dict[object, Operation] = {}  # Of the calls that make up each collective.
        for rank, process in self._job.processes.items():
            for call in process.operations:
                if call.state == "queued":
                    continue
                if call.number is not None and call.began >= last.get(_key(call), call).began:
                    last[_key(call)] = call
                first, end = (math.ceil((t - self._start) / step) for t in (call.began, call.ended))
                for moment in range(max(first, 0), min(end, moments)):
                    active[moment][rank].append(call)

        laggards: dict[int, Laggard] = {}
        for moment, calls in enumerate(active):
            time = self._start + moment * step
            awaited = {rank: _awaited(rank, calls, last, time) for rank in list(calls)}
            ends = Counter(_chain_end(rank, awaited) for rank in calls if awaited[rank] is not None)
            self.moving_seconds += step * (ends.pop(_MOVING, 0) > 0)
            for late, waiters in ends.items():
                if late is None or late not in self._job.processes:
                    continue
                laggard = laggards.setdefault(late, Laggard(late))
                laggard.seconds += step
                laggard.waiting += step * waiters
                own = self._job.processes[late].operations
                following = bisect.bisect(own, time, key=lambda call: call.began)
                for call in own[following : following + 1]:
                    laggard.late_for[call.name, call.member.group_name, call.site] += 1
        self.laggards = sorted(laggards.values(), key=lambda one: -one.seconds)

    def _slow_links(self) -> list[str]:
        """A link's rate counts only the time in which both its ends were ready."""
        processes = self._job.processes
        links = [
            Link(peer.rank, rank, peer.link_seconds, peer.link_bytes / peer.link_seconds)
            for rank, process in processes.items()
            for peer in process.record.peers
            if peer.link_seconds > 0
            and peer.rank in processes
            and processes[peer.rank].record.host != process.record.host
        ]
        # One that was seldom in use has slowed nothing, whatever its rate.
        busy = [link for link in links if link.seconds >= NOTABLE_SHARE * self.seconds]
        if not busy:
            return []
        slowest = min(busy, key=lambda link: link.rate)
        quick = [link.rate for link in links if link.rate > SLOW_LINK_FACTOR * slowest.rate]
        effect = (
            f"ranks waited for data for {self.moving_seconds:.1f} s of the last "
            f"{self.seconds:.1f} s, so the cause is the network, and not a late rank"
        )
        if not quick:
            rate = statistics.median(link.rate for link in busy)
            return [f"the links between hosts set the pace, all at about {_rate(rate)}", effect]
        usual = statistics.median(quick)
        slow = [link for link in busy if link.rate * SLOW_LINK_FACTOR < usual]
        ends = [{processes[r].record.host for r in (link.sender, link.receiver)} for link in slow]
        common = sorted(set.intersection(*ends))
        if len({frozenset((link.sender, link.receiver)) for link in slow}) == 1:
            one, other = (self._job.name([rank]) for rank in (slowest.sender, slowest.receiver))
            what = f"the link from {one} to {other} is slow"
        elif len(common) == 2:
            what = f"the links between hosts {common[0]} and {common[1]} are slow"
        elif common:
            what = f"the links of host {common[0]} are slow"
        else:
            what = (
                f"{len(slow)} links are slow, most of all that from rank {slowest.sender} to rank "
                f"{slowest.receiver}"
            )
        return [f"{what}: {_rate(slowest.rate)}, where others reach {_rate(usual)}", effect]


def _key(call: Operation) -> object:
    return call.member.group_id, call.memory, call.number


def _awaited(
    rank: int, active: dict[int, list[Operation]], last: dict[object, Operation], time: float
) -> int | None:
    """None if the rank's calls hold nothing up."""
    found = None
    for call in active[rank]:
        if not call.is_awaited:
            continue
        if call.number is not None and (latest := last[_key(call)]).began > time:
            return latest.member.rank
        peer = call.peer
        if peer is not None and not any(matches(call, other) for other in active.get(peer, [])):
            return peer
        found = _MOVING
    return found


def _chain_end(rank: int, awaited: dict[int, int | None]) -> int | None:
    """None for a circle, which calls that overlap can seem to form."""
    for _ in range(len(awaited) + 1):
        if (following := awaited.get(rank)) is None:
            return rank
        rank = following
    return None


def _rate(bytes_a_second: float) -> str:
    if bytes_a_second >= 1e9:
        return f"{bytes_a_second / 1e9:.1f} GB/s"
    return f"{bytes_a_second / 1e6:.1f} MB/s"
