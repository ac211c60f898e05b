"""The doctor's schedule and verdicts, on modelled clusters."""

import itertools
import random

import pytest

from accl.doctor import links
from accl.doctor.report import Link, Report


@pytest.mark.parametrize("count", [2, 3, 8, 33])
def test_every_pair_meets_once_in_rounds_of_disjoint_pairs(count):
    rounds = list(links.tournament(range(count)))
    assert len(rounds) <= count
    assert all(links.disjoint(pairs) == pairs for pairs in rounds)
    met = sorted(tuple(sorted(pair)) for pairs in rounds for pair in pairs)
    assert met == list(itertools.combinations(range(count), 2))


def judged(count, rate, latency=lambda *_: 50e-6, rounds=None):
    report, found = Report("none", count, {host: {"name": "h"} for host in range(count)}), {}

    def measure(pairs):
        for way in [*pairs, *(pair[::-1] for pair in pairs)]:
            link = found.setdefault(way, Link(*way, latency=latency(*way)))
            link.bytes_per_second = max(link.bytes_per_second, rate(*way, link.trials))
            link.trials += 1

    for pairs in itertools.islice(links.tournament(range(count)), rounds):
        measure(pairs)
    while pairs := links.Analysis(list(found.values())).doubtful():
        measure(links.disjoint(pairs))
    links.Analysis(list(found.values())).judge(report)
    return report.slow_hosts, [finding.ranks for finding in report.findings]


@pytest.mark.parametrize("count", [3, 4, 9, 200])
@pytest.mark.parametrize("ends", [slice(0, 1), slice(1, 2), slice(0, 2)])
def test_a_slow_host_is_found_in_three_noisy_rounds(count, ends):
    chance = random.Random(count)
    slow = chance.randrange(count)

    def rate(source, target, trial):
        hiccup = 0.2 if trial == 0 and chance.random() < 0.03 else 1
        return (1e8 if slow in (source, target)[ends] else 1e9) * chance.uniform(0.8, 1) * hiccup

    assert judged(count, rate, rounds=3) == ([slow], [(slow,)])


def test_a_slow_link_is_not_blamed_on_a_host():
    assert judged(6, lambda a, b, _: 1e8 if (a, b) == (4, 1) else 1e9) == ([], [(1, 4)])
    assert judged(2, lambda a, b, _: 1e8 if a == 1 else 1e9) == ([], [(0, 1)])


def test_a_link_that_is_slow_only_twice_is_noise():
    assert judged(5, lambda a, b, trial: 1e8 if (a, b) == (0, 3) and trial < 2 else 1e9) == ([], [])


def test_a_distant_host_is_found():
    assert judged(5, lambda *_: 1e9, lambda *way: 5e-3 if 2 in way else 5e-5) == ([2], [(2,)])
