"""Inputs whose reduction is exact in any order and at any rounding, and that reduction.

A buffer repeats one short row, so filling is a copy and checking is a comparison of bytes. The
row's length is prime: no slice or block that lands in the wrong place lines up with it.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accl.bench.elements import BITWISE_OPS, Element, factor_of

PERIOD = 8191
POISON = 0x7F  # Fills an output before a checked call.
GUARD = 16  # Elements after the output that must keep the poison.

Numbers = Any  # An array of integers, floats or complex numbers, as the type and op need.


@functools.lru_cache(maxsize=1)
def make_rows(element: Element, op: str, ranks: int) -> NDArray[np.uint8]:
    """The bytes of each rank's row, then those of their reduction."""
    random = np.random.default_rng(ranks)
    inputs = _inputs(random, element, op, ranks)
    if element.kind == "complex" and op != "prod":
        inputs = inputs + 1j * _inputs(random, element, op, ranks)
    return encode(element, np.vstack([inputs, _reduce(inputs, element, op)]))


def encode(element: Element, values: Numbers) -> NDArray[np.uint8]:
    """The bytes of values that the type holds exactly. NumPy lacks bfloat16 and 8-bit floats."""
    if element.kind != "float" or element.size > 2:
        return np.asarray(values, element.name).view(np.uint8)
    _, exponent = np.frexp(np.abs(values))
    exponent = np.where(values == 0, 1, np.maximum(exponent - 1 + element.bias, 1))
    # A normal number's leading bit carries into the exponent's field; a denormal has none.
    digits = np.ldexp(np.abs(values), element.fraction_bits + element.bias - exponent)
    bits = ((exponent - 1) << element.fraction_bits) + digits.astype(np.int64)
    bits |= (values < 0).astype(np.int64) << (8 * element.size - 1)
    return np.asarray(bits).astype(f"u{element.size}").view(np.uint8)


def _inputs(random: np.random.Generator, element: Element, op: str, ranks: int) -> Numbers:
    shape = (ranks, PERIOD)
    if element.kind == "bool":
        return _bits(random, op, shape)
    if op in BITWISE_OPS:
        # Never a byte's lowest bit, which the poison has.
        places = [place for place in range(8 * element.size - 1) if place % 8]
        return np.sum([_bits(random, op, shape) << place for place in places], axis=0)

    if element.as_int8:
        # One rank has each element, as int8's largest code. Then any block's scale is exact.
        holds = random.integers(0, ranks, PERIOD) == np.arange(ranks)[:, None]
        return holds * random.choice([-126, 126], PERIOD) * (ranks if op == "avg" else 1)

    limit = element.exact_up_to
    signs = 1 if element.kind == "unsigned" else random.choice([-1, 1], shape)
    if op == "prod":
        # At most 12, the largest product of these that e5m2 holds. Complex ones keep clear of -0.
        values = np.ones(shape, complex if element.kind == "complex" else np.int64)
        for factor in (2 + 1j, 2 + 1j, 3) if element.kind == "complex" else (2, 2, 3):
            holders = random.integers(0, ranks, PERIOD)
            values[holders, np.arange(PERIOD)] *= np.where(random.random(PERIOD) < 0.5, factor, 1)
        return values if element.kind == "complex" else values * signs
    if op not in ("sum", "avg", "mulsum"):
        return random.integers(0, limit + 1, shape) * signs

    # Cutting a total into parts bounds every partial sum by that total.
    totals = random.integers(0, (limit // 2 if op == "mulsum" else limit) + 1, PERIOD)
    if op == "avg" and element.is_inexact:
        totals -= totals % _exact_multiple(element, ranks)
    cuts = np.sort(random.integers(0, totals + 1, (ranks - 1, PERIOD)), axis=0)
    parts = np.diff(cuts, axis=0, prepend=0, append=totals[None]) if ranks > 1 else totals[None]
    return parts if op == "avg" else parts * signs


def _exact_multiple(element: Element, ranks: int) -> int:
    """The least total whose average over the ranks the type holds exactly."""
    finest = 1 << (element.bias + element.fraction_bits - 1)
    return ranks // min(ranks & -ranks, finest)


def _bits(random: np.random.Generator, op: str, shape: tuple[int, int]) -> Numbers:
    """Bits whose reduction is 1 about half the time, however many ranks there are."""
    mostly = 0.5 ** (1 / shape[0])
    chance = {"band": mostly, "prod": mostly, "min": mostly}
    chance |= dict.fromkeys(("bor", "sum", "max"), 1 - mostly)
    return (random.random(shape) < chance.get(op, 0.5)).astype(np.int64)


def _reduce(inputs: Numbers, element: Element, op: str) -> Numbers:
    ranks = len(inputs)
    if op == "mulsum":
        result = np.array([factor_of(rank) for rank in range(ranks)]) @ inputs
    elif op == "avg" and element.is_inexact:
        total = inputs.sum(axis=0)
        # Part by part: a complex division multiplies by a rounded reciprocal.
        result = total.real / ranks
        if element.kind == "complex":
            result = result + 1j * (total.imag / ranks)
    elif op == "avg":
        result = inputs.sum(axis=0) // ranks
    else:
        folds: dict[str, np.ufunc] = {
            "prod": np.multiply,
            "max": np.maximum,
            "min": np.minimum,
            "band": np.bitwise_and,
            "bor": np.bitwise_or,
            "bxor": np.bitwise_xor,
        }
        result = folds.get(op, np.add).reduce(inputs, axis=0)
    return result
