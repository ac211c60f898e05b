"""Ranks on different hosts that disagree. The cases are those that run within one host."""

import re

import pytest

import accl
import bad_call_cases as cases


@pytest.mark.parametrize("name", cases.DISAGREEMENTS)
def test_all_get_an_error_with_both_sides(ranks_on, plain, name):
    for failure in ranks_on(plain, [0, 0, 1]).run(cases.disagree, "cpu", name):
        assert failure.kind is accl.MismatchError, failure
        for word in [*cases.DISAGREEMENTS[name][0], r"ranks? [\d, -]*2"]:
            assert re.search(rf"(?<!\w){word}(?!\w)", failure.message), failure


def test_a_call_that_one_rank_rejects_fails_on_all(ranks_on, plain):
    for failure in ranks_on(plain, [0, 1, 0]).run(cases.reject_on_one_rank, "cpu", "band"):
        assert failure.kind is accl.MismatchError, failure
        assert "rank 1" in failure.message
        assert "band" in failure.message


def test_the_group_goes_on_after_calls_that_all_reject(ranks_on, plain):
    ranks_on(plain, [0, 1, 0]).run(cases.make_bad_calls, "cpu")


def test_a_rank_that_never_calls_is_named_with_its_last_call(ranks_on, plain):
    first, _, third = ranks_on(plain, [0, 1, 2]).run(cases.skip_a_call, "cpu")
    for failure in (first, third):
        assert failure.kind is accl.TimedOutError, failure
        assert "rank 1" in failure.message
        assert "all_reduce" in failure.message


def test_a_receive_that_is_too_small_is_an_error(ranks_on, plain):
    for failure in ranks_on(plain, [0, 1, 2]).run(cases.mismatch_a_transfer, "cpu", 90, 0):
        assert failure.kind is accl.MismatchError, failure
