"""The autotuner's search, on simulated step times."""

import itertools
import random

import pytest

from accl.torch.autotuner import STEPS, TRIAL_STEPS
from accl.torch.search import Search

KNOBS = 6


def turn(index):
    return lambda at: [(*at[:index], at[index] + by, *at[index + 1 :]) for by in (-1, 1)]


def run(cost, seed, noise=0.03, drift=0.0, stalls=0.05):
    """A trial's time is the faster of two noisy steps, as in the tuner."""
    chance = random.Random(seed)
    search = Search((0,) * KNOBS, [turn(index) for index in range(KNOBS)])
    trials, seconds = search.trials(), None
    for count in itertools.count():
        try:
            choice = trials.send(seconds)
        except StopIteration:
            break
        if count * TRIAL_STEPS >= STEPS:
            break
        steps = [chance.lognormvariate(0, noise) + 9 * (chance.random() < stalls) for _ in "ab"]
        seconds = cost(choice) * min(steps) * (1 + drift) ** count
    return search


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.3])
@pytest.mark.parametrize("drift", [0, -0.02])
def test_noise_and_drift_seldom_pick_a_slower_choice(noise, drift):
    def cost(choice):
        return 1 + 0.04 * sum(map(abs, choice))

    wrong = sum(any(run(cost, seed, noise, drift).best) for seed in range(200))
    assert wrong <= (10 if noise > 0.1 else 4)


def test_a_real_gain_is_found_through_noise():
    def cost(choice):
        return 1.2 ** (abs(choice[0] - 2) + abs(choice[3] + 1))

    searches = [run(cost, seed) for seed in range(100)]
    assert sum(cost(search.best) == 1 for search in searches) >= 90
    speedups = sorted(search.speedup for search in searches)
    assert speedups[50] == pytest.approx(1.2**3, rel=0.05)


def test_noise_makes_it_look_longer_and_not_give_up():
    def cost(choice):
        return 1.2 ** (abs(choice[0] - 1) + abs(choice[3] + 1))

    assert sum(cost(run(cost, seed, noise=0.1).best) == 1 for seed in range(100)) >= 88


def test_a_quiet_job_with_nothing_to_gain_is_soon_done():
    tried = []
    run(lambda choice: tried.append(choice) or 1 + 0.04 * sum(map(abs, choice)), 0, 0.005, stalls=0)
    assert len(tried) == 3 * KNOBS


def test_a_gain_that_needs_another_knob_first_is_found():
    def cost(choice):
        return {(0, 0): 10, (0, 1): 8, (1, 1): 5}.get(choice[:2], 12)

    assert run(cost, 0, noise=0, stalls=0).best[:2] == (1, 1)
