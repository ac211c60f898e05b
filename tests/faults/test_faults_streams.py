"""What becomes of a program whose CUDA call fails after it has returned."""

import time

from matrix import scenario


def use_the_result(me, name="world"):
    """Trusts its stream, as most programs do."""
    buffer = me.full(1 << 18, 1)
    with me.started():
        me.groups[name].all_reduce(buffer)
    print("enqueued")
    if hasattr(me.groups[name], "works"):
        me.groups[name].finish()  # In torch, this only orders the stream.
    me.drain()
    print("the stream has finished")


def kill_under_the_others(cell, name="world"):
    cell.start(use_the_result, name, on=[0, 1])
    cell.wait_until(lambda: all("enqueued" in cell.printed(rank) for rank in (0, 1)))
    cell.kill(2)
    return cell.collect([0, 1])


def assert_ended(cell, outcomes):
    for outcome in outcomes:
        assert outcome.exit_code == 1, str(outcome)
        assert "ending the process" in outcome.stderr, str(outcome)
        assert "finished" not in outcome.stderr, str(outcome)
        assert cell.named(outcome.stderr) == [2], str(outcome)


@scenario(fronts=["torch"], memories=["cuda"], transports=("tcp", "peer"))
def test_torch_ends_the_process_before_the_garbage_is_used(cell):
    cell.begin(TORCH_NCCL_BLOCKING_WAIT="0", TORCH_NCCL_ASYNC_ERROR_HANDLING="1")
    assert_ended(cell, kill_under_the_others(cell))


@scenario(fronts=["communicator"], memories=["cuda"], transports=("tcp", "peer"))
def test_a_communicator_ends_a_program_that_never_asks_for_the_error(cell):
    cell.begin(HOLD_STREAMS="1")
    assert_ended(cell, kill_under_the_others(cell))


def abort_a_held_stream(me):
    with me.started():
        me.world.all_reduce(me.full(8, 1))
    if hasattr(me.world, "works"):
        me.world.finish()
    time.sleep(1.5)
    assert not (me.stream.query() if hasattr(me.stream, "query") else me.stream.done)
    me.world.abort()
    me.drain()


@scenario(fronts=("torch", "communicator"), memories=["cuda"], transports=("shm", "peer"))
def test_a_held_stream_goes_on_after_an_abort(cell):
    cell.begin(TORCH_NCCL_BLOCKING_WAIT="0", TORCH_NCCL_ASYNC_ERROR_HANDLING="0", HOLD_STREAMS="1")
    cell.kill(2)
    cell.run(abort_a_held_stream, on=[0, 1])
    cell.recover([0, 1])


@scenario(fronts=("torch", "communicator"), memories=["cuda"], transports=("shm", "mixed"))
def test_if_asked_the_stream_is_released_and_the_next_call_raises(cell):
    cell.begin(TORCH_NCCL_BLOCKING_WAIT="0", TORCH_NCCL_ASYNC_ERROR_HANDLING="2")
    for outcome in kill_under_the_others(cell):
        assert outcome.ok or "rank 2" in outcome.error, str(outcome)
    cell.expect(cell.attempt("check_sum", on=[0, 1]), "lost", names=[2])
    cell.recover([0, 1])


@scenario(fronts=["dropin"], memories=["cuda"], transports=("tcp", "peer"))
def test_the_drop_in_ends_a_program_that_never_asks_for_the_error(cell):
    cell.begin().run("split", "brief", [0, 1, 2], cell.short)
    assert_ended(cell, kill_under_the_others(cell, "brief"))


def take_time_over_the_error(me, seconds):
    import libnccl

    with me.started():
        me.groups["brief"].all_reduce(buffer := me.full(8, 1))
    while libnccl.ask("GetAsyncError", me.groups["brief"].comm) == libnccl.SUCCESS:
        time.sleep(0.01)
    time.sleep(seconds)
    assert not me.stream.done
    me.groups["brief"].abort()
    me.get(buffer)


@scenario(fronts=["dropin"], memories=["cuda"], transports=["shm"])
def test_the_drop_in_holds_the_stream_for_a_program_that_has_asked(cell):
    cell.begin().run("split", "brief", [0, 1, 2], cell.short)
    cell.kill(2)
    cell.run(take_time_over_the_error, cell.short + 0.5, on=[0])
    cell.recover([0, 1])
