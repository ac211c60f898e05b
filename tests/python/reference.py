"""What a reduction must give, worked out with NumPy.

Tests that use the types beyond NUMPY_TYPES import ml_dtypes: it is too slow to load in every rank.
"""

import functools

import numpy as np

INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
NUMPY_TYPES = ["bool", *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"]
FLOAT8 = [f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")]
ALL_TYPES = [*NUMPY_TYPES, "bfloat16", *FLOAT8]

_FOLDS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "avg": np.add,
    "premul_sum": np.add,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
ALL_OPS = list(_FOLDS)


def ops_for(dtype):
    if dtype == "bool":
        return [op for op in ALL_OPS if op not in ("avg", "premul_sum")]
    if dtype in INTEGERS:
        return ALL_OPS
    return ["sum", "prod", "avg", "premul_sum", *(() if "complex" in dtype else ("min", "max"))]


def exact_values(random, count, dtype):
    """Values whose sums and products over 8 ranks do not depend on the order."""
    if dtype == "bool":
        return random.integers(0, 2, count).astype(bool)
    if dtype in INTEGERS:
        return random_bits(random, count, dtype)
    choices = [0.5, 1, 2, 4] if dtype == "float8_e8m0fnu" else [-2, -1, 0.5, 1, 1.5, 2]
    if "complex" in dtype:
        choices += [1j, 1 - 1j, -2 + 1j]
    return np.array(choices).astype(dtype)[random.integers(0, len(choices), count, np.uint8)]


def random_bits(random, count, dtype):
    return np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype).copy()


@np.errstate(all="ignore")
def reduce(arrays, op, factors=None):
    """Folds in rank order; narrow floats in fp32, rounded once."""
    dtype = arrays[0].dtype
    if op == "premul_sum":
        arrays = [_scale(array, factor) for array, factor in zip(arrays, factors, strict=True)]
    if op == "avg" and dtype.name in INTEGERS:
        total = sum(array.astype(object if dtype.itemsize == 8 else np.int64) for array in arrays)
        return (np.sign(total) * (abs(total) // len(arrays))).astype(dtype)
    total = functools.reduce(_FOLDS[op], map(widen, arrays))
    if op == "avg":  # Part by part: NumPy divides a complex number by multiplying.
        total = (total.view(total.real.dtype) / len(arrays)).view(total.dtype)
    return _narrow(total, dtype)


def widen(array):
    narrow = "float" in array.dtype.name and array.itemsize < 4
    return array.astype(np.float32) if narrow else array


@np.errstate(all="ignore")
def assert_same(got, wanted, context=""):
    assert got.dtype == wanted.dtype, context
    assert got.shape == wanted.shape, context
    if got.tobytes() != wanted.tobytes():  # NaNs and zeros may differ in their bits.
        np.testing.assert_array_equal(widen(got), widen(wanted), err_msg=str(context))


def _scale(array, factor):
    if array.dtype.name in INTEGERS:
        return array * np.array(factor, np.int64).astype(array.dtype)
    return _narrow(widen(array) * factor, array.dtype)


def _narrow(total, dtype):
    if dtype.name == "float8_e4m3fn":  # It saturates, as in torch. ml_dtypes would give NaN.
        total = np.clip(total, -448, 448)
    return total.astype(dtype)
