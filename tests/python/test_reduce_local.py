"""The arithmetic, on whichever instruction set this CPU picks. The C++ tests compare the rest."""

import os
import subprocess
import sys

import ml_dtypes  # noqa: F401 (gives NumPy the narrow floats)
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import accl
import reference


def reduce_local(arrays, op, factor=None):
    out = np.empty_like(arrays[0])
    accl.reduce_local(arrays, out, op, factor=factor)
    return out


@pytest.mark.parametrize("dtype", reference.ALL_TYPES)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(count=st.integers(0, 3000), inputs=st.integers(1, 9), seed=st.integers(0, 2**32))
def test_every_op_matches_numpy(dtype, count, inputs, seed):
    random = np.random.default_rng(seed)
    # NumPy fuses complex products, and ml_dtypes and torch differ at the ends of e8m0's range.
    exact = dtype in ("bool", "complex64", "complex128", "float8_e8m0fnu")
    make = reference.exact_values if exact else reference.random_bits
    arrays = [make(random, count, dtype) for _ in range(inputs)]
    for op in reference.ops_for(dtype):
        factor = None if op != "premul_sum" else -3 if dtype in reference.INTEGERS else 0.375
        wanted = reference.reduce(arrays, op, [factor] * inputs)
        reference.assert_same(reduce_local(arrays, op, factor), wanted, op)


@pytest.mark.parametrize("dtype", reference.FLOAT8[:-1])
@pytest.mark.parametrize("op", ["sum", "prod", "min", "max", "avg"])
def test_every_pair_of_8_bit_floats(dtype, op):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    arrays = [np.repeat(codes, 256), np.tile(codes, 256)]
    reference.assert_same(reduce_local(arrays, op), reference.reduce(arrays, op))


@pytest.mark.parametrize("op", ["sum", "prod"])
def test_e8m0_rounds_as_torch_does(op):
    torch = pytest.importorskip("torch")
    codes = torch.arange(256, dtype=torch.uint8)
    a, b = (x.view(torch.float8_e8m0fnu) for x in (codes.repeat_interleave(256), codes.repeat(256)))
    out = torch.empty_like(a)
    accl.reduce_local([a, b], out, op)
    wanted = (a.float() + b.float() if op == "sum" else a.float() * b.float()).to(a.dtype)
    assert torch.equal(out.view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("op", ["sum", "prod"])
def test_complex32_is_folded_in_fp32(op):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    inputs = [torch.randint(-40, 40, (99, 2)).half().view(torch.complex32) for _ in range(3)]
    out = torch.empty_like(inputs[0])
    accl.reduce_local(inputs, out, op)
    wanted = getattr(torch.stack([x.to(torch.complex64) for x in inputs]), op)(0)
    assert torch.equal(torch.view_as_real(out), torch.view_as_real(wanted).half())


@pytest.mark.parametrize("dtype", reference.ALL_TYPES)
def test_an_op_with_no_meaning_is_an_error(dtype):
    array = np.ones(3, dtype)
    for op in set(reference.ALL_OPS) - set(reference.ops_for(dtype)):
        with pytest.raises(accl.InvalidArgumentError, match=f"{op} has no meaning for {dtype}"):
            reduce_local([array], op, 2 if op == "premul_sum" else None)
    with pytest.raises(accl.InvalidArgumentError, match="op must be one of sum, prod"):
        reduce_local([array], "total")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (lambda base: [], "at least one"),
        (lambda base: [np.zeros(3)], "3 elements"),
        (lambda base: [np.zeros(4, "int64")], "int64"),
        (lambda base: [base[1:]], "overlaps"),
    ],
)
def test_inputs_that_do_not_fit_the_output_are_an_error(inputs, message):
    base = np.ones(5)
    with pytest.raises(accl.InvalidArgumentError, match=message):
        accl.reduce_local(inputs(base), base[:4])
    assert (base == 1).all()


def test_the_setting_caps_the_instruction_set():
    command = [sys.executable, "-c", "import accl; print(accl.build_info().simd)"]
    environment = {**os.environ, "ACCL_SIMD": "portable"}
    assert subprocess.check_output(command, env=environment, text=True) == "portable\n"
