"""What each rank contributes to a call, and what NumPy makes of the contributions.

A rank's values repeat with a prime period, and a call takes a stretch of them from a random place.
So a reduction is worked out once, and checking a call costs little more than a comparison.
"""

import functools

import ml_dtypes  # noqa: F401 (it gives NumPy the types that it lacks)
import numpy as np

import reference

RANKS = 6
PERIOD = 1021
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]
HOST_TYPES = [*reference.NUMPY_TYPES, "bfloat16", *FLOAT8]
OPS = {
    name: [op for op in reference.ops_for(name) if op != "premul_sum" or name not in FLOAT8]
    for name in HOST_TYPES
}
ITEM_BYTES = {name: np.dtype(name).itemsize for name in HOST_TYPES}


def factor(rank: int) -> int:
    return rank + 1


def given(rank: int, dtype: str, start: int, count: int) -> np.ndarray:
    return _stretch(_given(rank, dtype), start, count)


def reduced(ranks: tuple[int, ...], dtype: str, op: str, start: int, count: int) -> np.ndarray:
    return _stretch(_reduced(ranks, dtype, op), start, count)


def work_out(ranks: tuple[int, ...]) -> None:
    """Fills the tables now, so that they do not pass for a leak later."""
    for dtype, ops in OPS.items():
        for op in ops:
            _reduced(ranks, dtype, op)


def forget() -> None:
    _reduced.cache_clear()


def _stretch(two_periods: np.ndarray, start: int, count: int) -> np.ndarray:
    start %= PERIOD
    if count <= PERIOD:
        return two_periods[start : start + count]
    return np.tile(two_periods[start : start + PERIOD], -(-count // PERIOD))[:count]


@functools.cache
def _given(rank: int, dtype: str) -> np.ndarray:
    random = np.random.default_rng([rank, HOST_TYPES.index(dtype)])
    # Narrow floats are rounded at each hop between hosts, so every partial result must be exact.
    if dtype in FLOAT8:
        period = random.choice([-1.0, 0.0, 1.0], PERIOD).astype(dtype)
    elif dtype in ("float16", "bfloat16"):
        period = random.choice([-2, -1, -0.5, 0.5, 1, 2], PERIOD).astype(dtype)
    else:
        period = reference.exact_values(random, PERIOD, dtype)
    return np.tile(period, 2)


@functools.cache
def _reduced(ranks: tuple[int, ...], dtype: str, op: str) -> np.ndarray:
    periods = [_given(rank, dtype)[:PERIOD] for rank in ranks]
    return np.tile(reference.reduce(periods, op, list(map(factor, ranks))), 2)
