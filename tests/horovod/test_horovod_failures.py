"""A rank that dies, freezes, leaves or forgets a call is named, and no rank hangs."""

import os
import signal
import sys
import time
import types

import pytest

from ranks import Ranks

torch = pytest.importorskip("torch")


def start(me, **options):
    import accl.horovod.torch as hvd

    me.state["hvd"] = hvd
    hvd.init(**options)
    hvd.barrier()
    return hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()


def error_of(me, name="weights", in_set=False, device="cpu"):
    hvd = me.state["hvd"]
    process_set = me.state["set"] if in_set else hvd.global_process_set
    with pytest.raises(hvd.HorovodInternalError) as caught:
        hvd.allreduce(torch.ones(3, device=device), name=name, process_set=process_set)
    return str(caught.value), caught.value.ranks


def call(me, name, *arguments):
    result = getattr(me.state["hvd"], name)(*arguments)
    if name == "add_process_set":
        me.state["set"] = result
        return None
    return result


def fork(me):
    hvd = me.state["hvd"]
    if not (child := os.fork()):
        with pytest.raises(ValueError, match="forked"):
            hvd.barrier()
        hvd.shutdown()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    hvd.barrier()


@pytest.mark.slow
def test_a_tensor_that_some_ranks_lack_is_reported_with_them():
    with Ranks(3, {"ACCL_TIMEOUT": "2"}) as ranks:
        ranks.run(start)
        ranks.start(error_of, "bias", on=[1])
        ranks.start(error_of, "weights", on=[0])
        outcomes = ranks.collect([0, 1])
        for outcome in outcomes:
            message, _ = outcome.value
            assert "ranks 1-2 did not submit allreduce of 'weights'" in message
            assert "ranks 0, 2 did not submit allreduce of 'bias'" in message
        assert "Horovod is still waiting" in "".join(outcome.stderr for outcome in outcomes)
        assert "did not submit" in ranks.run(error_of, on=[2])[0][0]

        ranks.run(call, "shutdown")
        ranks.run(start)
        (outcome,) = ranks.attempt(call, "join", on=[0])
        assert "ranks 1-2 did not submit join" in outcome.error


def wait_for_a_late_rank(me, limit):
    """The engine's clock runs so fast that rank 1 is hours late."""
    from accl.horovod import _calls
    from accl.horovod._engine import engine
    from accl.horovod.common import basics

    os.environ.pop("ACCL_TIMEOUT", None)
    os.environ["HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"] = limit
    engine.time = types.SimpleNamespace(monotonic=lambda: time.monotonic() * 1e4)
    basics.init()
    time.sleep(1.5 * me.rank)
    try:
        _calls.barrier()
    finally:
        basics.shutdown()


def test_a_late_rank_is_awaited_unless_there_is_a_limit():
    with Ranks(2) as ranks:
        outcomes = ranks.attempt(wait_for_a_late_rank, "")
        assert not any(outcome.error for outcome in outcomes)
        assert "rank 1 did not submit barrier" in outcomes[0].stderr
        for limit, error in (("60", "after 60 s, rank 1 did not submit"), ("x", "must be seconds")):
            assert all(error in one.error for one in ranks.attempt(wait_for_a_late_rank, limit))


def test_a_dead_rank_is_named_by_its_number_in_the_job():
    with Ranks(3) as ranks:
        ranks.run(start)
        ranks.run(fork)
        ranks.run(call, "add_process_set", [0, 2])
        ranks.start(error_of, in_set=True, on=[0])
        ranks.start(error_of, on=[1])
        time.sleep(0.1)
        ranks.signal(2, signal.SIGKILL)
        for outcome in ranks.collect([0, 1], timeout=20):
            message, at_fault = outcome.value
            assert "'weights'" in message and "rank 2" in message
            assert at_fault == (2,)
        assert [outcome.exit_code for outcome in ranks.exit([0, 1], timeout=20)] == [0, 0]


@pytest.mark.slow
def test_a_frozen_rank_is_named():
    with Ranks(2, {"ACCL_TIMEOUT": "1.5"}) as ranks:
        ranks.run(start)
        ranks.signal(1, signal.SIGSTOP)
        ((message, at_fault),) = ranks.run(error_of, on=[0], timeout=30)
        assert "rank 1" in message and at_fault == (1,)


def leave(me):
    sys.exit(3)


@pytest.mark.slow
def test_ranks_may_end_at_different_times_and_later_calls_say_who_left():
    with Ranks(3) as ranks:
        ranks.run(start)
        ranks.start(error_of, on=[0])
        assert ranks.attempt(leave, on=[1], timeout=20)[0].exit_code == 3
        message, at_fault = ranks.collect([0], timeout=20)[0].value
        assert "rank 1 called hvd.shutdown() or exited" in message and at_fault == (1,)
        assert ranks.run(call, "rank", on=[2]) == [2]
        endings = ranks.exit([0, 2], timeout=20)
        assert [(one.exit_code, one.stderr) for one in endings] == [(0, "")] * 2


def start_in_subsets(me):
    return start(me, comm=[2, 0] if me.rank != 1 else [1])


def test_init_with_a_list_of_ranks():
    with Ranks(3) as ranks:
        assert ranks.run(start_in_subsets) == [(1, 2, 1, 2), (0, 1, 0, 1), (0, 2, 0, 2)]


def allreduce_on_gpu(me):
    return me.state["hvd"].allreduce(torch.ones(3, device="cuda")).tolist()


@pytest.mark.gpu
def test_a_dead_rank_is_named_with_cuda_tensors():
    with Ranks(2) as ranks:
        ranks.run(start)
        assert ranks.run(allreduce_on_gpu) == [[1, 1, 1]] * 2
        ranks.signal(1, signal.SIGKILL)
        ((message, at_fault),) = ranks.run(error_of, device="cuda", on=[0], timeout=20)
        assert "rank 1" in message and at_fault == (1,)
        assert ranks.exit([0], timeout=20)[0].exit_code == 0
