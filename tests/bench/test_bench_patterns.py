"""The expected values, against arithmetic in the real types."""

import functools

import numpy as np
import pytest

from accl.bench.collectives import Trial
from accl.bench.elements import ELEMENTS, OPS, factor_of
from accl.bench.patterns import POISON, make_rows
from accl.bench.workspace import Workspace

pytest.importorskip("ml_dtypes")

FOLDS = {
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


@pytest.mark.parametrize("ranks", [1, 3, 8])
@pytest.mark.parametrize("element", ELEMENTS, ids=lambda element: element.label)
def test_rounding_after_every_rank_in_any_order_gives_the_expected_bits(element, ranks):
    for op in filter(element.takes, OPS):
        rows = make_rows(element, op, ranks)
        *inputs, expected = rows.view(element.name)
        if op == "mulsum":
            inputs = [row * row.dtype.type(factor_of(rank)) for rank, row in enumerate(inputs)]
        for ordered in (inputs, inputs[::-1]):
            total = functools.reduce(FOLDS.get(op, np.add), ordered)
            if op == "avg":
                parts = total.view(total.real.dtype)
                total = (parts.astype(np.float64) / ranks).astype(parts.dtype)
            assert total.tobytes() == expected.tobytes(), op
        assert len(np.unique(expected)) > 1, op
        assert not (rows.reshape(-1, element.size) == POISON).all(axis=1).any(), op


def test_untouched_stale_and_overrun_outputs_are_wrong():
    element = next(element for element in ELEMENTS if element.label == "int32")
    trial = Trial("broadcast", 1, 4 * 100_000, element, "none", 0, "out_of_place")
    workspace = Workspace([trial], 0)
    arguments = workspace.arguments(trial)

    workspace.fill(trial)
    assert workspace.count_wrong(trial) == 100_000
    arguments.output[:] = arguments.input
    assert workspace.count_wrong(trial) == 0
    workspace.output[len(arguments.output)] = 0
    arguments.output[-1] ^= 1
    assert workspace.count_wrong(trial) == 2

    earlier = arguments.input.copy()
    workspace.fill(trial)
    arguments.output[:] = earlier
    assert workspace.count_wrong(trial) == 100_000
