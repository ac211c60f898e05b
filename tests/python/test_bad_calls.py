"""Bad arguments, and ranks that disagree."""

import re

import pytest

import accl
from bad_call_cases import (
    DISAGREEMENTS,
    disagree,
    make_bad_calls,
    mismatch_a_transfer,
    reject_on_one_rank,
    skip_a_call,
)
from places import DEVICES


@pytest.mark.parametrize("device", DEVICES)
def test_a_call_that_all_ranks_reject_moves_nothing_and_the_group_goes_on(shared_ranks, device):
    shared_ranks(3).run(make_bad_calls, device)


@pytest.mark.parametrize("name", DISAGREEMENTS)
@pytest.mark.parametrize("device", DEVICES)
def test_ranks_that_disagree_all_get_an_error_with_both_sides(shared_ranks, device, name):
    for failure in shared_ranks(3).run(disagree, device, name):
        assert failure.kind is accl.MismatchError, failure
        for word in [*DISAGREEMENTS[name][0], r"ranks? [\d, -]*2"]:
            assert re.search(rf"(?<!\w){word}(?!\w)", failure.message), failure


@pytest.mark.parametrize("fault", ["total", "band"], ids=["by the adapter", "by the core"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_call_that_one_rank_rejects_fails_on_all(shared_ranks, device, fault):
    for failure in shared_ranks(3).run(reject_on_one_rank, device, fault):
        assert failure.kind is accl.MismatchError, failure
        assert "rank 1" in failure.message
        assert fault in failure.message


@pytest.mark.parametrize("device", DEVICES)
def test_a_rank_that_never_calls_is_named_with_its_last_call(shared_ranks, device):
    first, _, third = shared_ranks(3).run(skip_a_call, device)
    for failure in (first, third):
        assert failure.kind is accl.TimedOutError, failure
        assert "rank 1" in failure.message
        assert "all_reduce" in failure.message
        assert failure.seconds >= 0.5


@pytest.mark.parametrize("device", DEVICES)
def test_a_receive_that_is_too_small_is_an_error(shared_ranks, device):
    for failure in shared_ranks(3).run(mismatch_a_transfer, device, 90, 0):
        assert failure.kind is accl.MismatchError, failure


@pytest.mark.gpu
def test_cuda_tags_that_differ_are_an_error(shared_ranks):
    for failure in shared_ranks(3).run(mismatch_a_transfer, "cuda", 100, 5):
        assert failure.kind is accl.MismatchError, failure
        assert "tag" in failure.message
