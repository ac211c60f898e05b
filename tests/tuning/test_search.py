"""The search, on a simulated group whose true times are known."""

import math
import random

import pytest

from accl.tune.cells import capacity_for, list_cells
from accl.tune.probe import Case
from accl.tune.search import Search
from accl.tuning import Candidate

CANDIDATES = [
    Candidate(name, 1e-4, 1 << 16, 4, 16, False, True) for name in ("hybrid:direct", "hybrid:ring")
]


class Simulated:
    cuda, size = False, 4

    def __init__(self, slowdown, noise, seed, rate=1e9):
        self.slowdown, self.noise, self.rate = slowdown, noise, rate
        self.chance = random.Random(seed)
        self.now = 0.0
        self.checked = set()

    def candidates(self, case):
        return CANDIDATES

    def time(self, case, rules, calls, warm_ups):
        seconds = (2e-5 + case.nbytes / self.rate) * self.slowdown(case, rules[0])
        # Jitter, rare stalls, and slow spells that last for many samples.
        seconds *= math.exp(self.chance.gauss(0, self.noise))
        seconds *= 2 if self.chance.random() < self.noise else 1
        seconds *= 1 + 3 * self.noise * (int(self.now / 0.3) % 2)
        self.now += seconds * (calls + warm_ups) + 1e-4
        return seconds

    def check(self, case, rules):
        self.checked.add(rules[0])


def search(watch, budget, least=1 << 20, most=4 << 20):
    cells = list_cells(watch, ["all_reduce"], least, most)
    tuner = Search(watch, cells, budget, lambda _: None)
    buffer = tuner.choose_socket_buffer()
    tuner.run()
    assert watch.now <= budget
    return cells, buffer


def valley(case, rule):
    """Best with a ring, slices of 512 KiB and 16 connections."""
    slices = 1 + 0.1 * abs(math.log2((rule.slice_bytes or 1 << 16) / (1 << 19)))
    connections = 1 + 0.15 * abs(math.log2((rule.connections or 4) / 16))
    return slices * connections * (1 if rule.algorithm == "hybrid:ring" else 1.2)


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_and_checks_the_best_rule(seed):
    watch = Simulated(valley, 0.02, seed)
    cells, buffer = search(watch, 20)
    assert [valley(None, cell.best) for cell in cells] == [1, 1, 1] and buffer is None
    assert {cell.best for cell in cells} <= watch.checked
    assert all(1.7 < cell.verdict.before / cell.verdict.after < 2.4 for cell in cells)


def test_noise_does_not_unseat_a_default_that_is_a_little_better():
    def nearly_flat(case, rule):
        return (
            1.04 if rule.algorithm or rule.slice_bytes or rule.channels or rule.connections else 1
        )

    cells = [cell for seed in range(8) for cell in search(Simulated(nearly_flat, 0.1, seed), 10)[0]]
    assert all(cell.verdict and cell.best == cell.default for cell in cells)


def test_a_rule_that_hurts_the_rest_of_its_range_is_not_kept():
    def cliff(case, rule):
        return {None: 1, "hybrid:ring": 0.5 if case.nbytes < 3 << 20 else 1.5}[rule.algorithm]

    cells, _ = search(Simulated(cliff, 0.01, 0), 10)
    assert [cell.best.algorithm for cell in cells] == ["hybrid:ring", None, None]


def test_one_socket_buffer_is_chosen_if_it_wins():
    watch = Simulated(lambda _, rule: 0.8 if rule.socket_buffer_bytes == 1 << 20 else 1, 0.02, 0)
    assert search(watch, 10)[1][0] == 1 << 20


@pytest.mark.parametrize("budget", [0.5, 5, 60])
def test_the_budget_is_kept_on_a_slow_network(budget):
    cells, _ = search(Simulated(valley, 0.05, 0, rate=1e7), budget, 4096, 1 << 30)
    assert cells[-1].verdict is None and any(cell.verdict for cell in cells)


def test_cells_cover_each_doubling_of_the_block():
    cells = list_cells(Simulated(valley, 0, 0), ["all_to_all", "all_gather"], 5000, 20000)
    assert [(cell.default.min_bytes, cell.default.max_bytes) for cell in cells] == [
        (1024, 2047),
        (2048, 4095),
        (4096, 8191),
        (0, None),
    ]
    assert cells[0].cases == [Case("all_gather", 1024), Case("all_gather", 1792)]


def test_socket_buffers_count_as_tried_only_on_long_calls():
    for most, tried in ((1 << 20, False), (4 << 20, True)):
        watch = Simulated(valley, 0.02, 0)
        tuner = Search(watch, list_cells(watch, ["all_reduce"], most, most), 10, lambda _: None)
        assert (tuner.choose_socket_buffer(), tuner.tried_socket_buffers) == (None, tried)


@pytest.mark.parametrize(("when_long", "algorithm"), [(0.9, "hybrid:ring"), (1.5, None)])
def test_all_to_all_s_one_rule_must_not_hurt_sizes_beyond_the_limits(when_long, algorithm):
    def slowdown(case, rule):
        return 1 if not rule.algorithm else 0.5 if case.nbytes < 1 << 20 else when_long

    watch = Simulated(slowdown, 0.01, 0)
    (cell,) = list_cells(watch, ["all_to_all"], 8192, 8192)
    Search(watch, [cell], 10, lambda _: None).run()
    assert cell.best.algorithm == algorithm
    assert max(case.nbytes for case in cell.cases) * 4 <= capacity_for(["all_to_all"], 8192, 4)
