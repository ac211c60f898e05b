"""The CPU reductions beside NumPy's: `pytest benchmarks/test_reductions.py`.

ACCL_SIMD picks the instruction set.
"""

import ml_dtypes
import numpy as np
import pytest

import accl


def numpy_sum(arrays, out):
    np.add(arrays[0], arrays[1], out=out)
    for array in arrays[2:]:
        out += array


@pytest.mark.parametrize("add", [accl.reduce_local, numpy_sum], ids=["accl", "numpy"])
@pytest.mark.parametrize("size", [128, 64 << 10, 16 << 20], ids=["128 B", "64 KiB", "16 MiB"])
@pytest.mark.parametrize("inputs", [2, 8])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float16])
@pytest.mark.benchmark(max_time=0.2)
def test_sum(benchmark, dtype, inputs, size, add):
    out = np.zeros(size // np.dtype(dtype).itemsize, dtype)
    arrays = [np.ones_like(out) for _ in range(inputs)]
    benchmark.group = f"{inputs} inputs of {size} bytes, {out.dtype}"
    benchmark(add, arrays, out)
    assert (out == inputs).all()
