"""Ranks that are slow, frozen, cut off, or waiting somewhere else."""

import time

import pytest

import accl
from matrix import scenario
from network import Network

ALL = [0, 1, 2]


def begin_briefly(cell, **groups):
    """Makes groups with a short timeout."""
    cell.join()
    for name, members in (groups or {"brief": ALL}).items():
        cell.run("split", name, members, cell.short)


def receive(me, name, peer):
    me.groups[name].batch([("recv", me.full(1, 0), peer)])


def ranks_at_fault(me, name):
    with pytest.raises(accl.Error) as caught:
        me.groups[name].finish()
    return list(caught.value.ranks)


@scenario()
def test_a_rank_that_never_calls_is_named_with_its_last_call(cell):
    begin_briefly(cell.place())
    started_at = time.monotonic()
    outcomes = cell.attempt("check_sum", "brief", on=[0, 2])
    cell.expect(outcomes, "timeout", r"last operation: (CUDA )?all_reduce #\d", names=[1])
    assert min(outcome.ended_at for outcome in outcomes) > started_at + cell.short
    cell.recover()


@scenario()
def test_a_slow_rank_gets_a_warning_and_no_error(cell):
    cell.begin().run("split", "patient", ALL, 6)
    cell.start("check_sum", "patient", on=[0, 2])
    cell.wait_until(lambda: all("still waiting" in cell.printed(rank) for rank in (0, 2)))
    cell.start("check_sum", "patient", on=[1])
    first, _, last = cell.succeed()
    assert cell.named(first.stderr) == cell.named(last.stderr) == [1]


@scenario()
def test_a_frozen_rank_that_resumes_in_time_does_no_harm(cell):
    cell.begin()
    cell.freeze(0)  # Rank 0 finds the others' questions waiting when it resumes.
    cell.start("check_sum", "world", 1 << 20)
    time.sleep(1.3)
    cell.thaw(0)
    assert [outcome.stderr for outcome in cell.succeed()] == [""] * 3


@pytest.mark.parametrize("victim", [0, 2])
@scenario()
def test_a_frozen_rank_is_named_at_the_timeout_and_hears_of_it(cell, victim):
    begin_briefly(cell.place())
    cell.freeze(victim)
    cell.start("check_sum", "brief")
    cell.expect(cell.collect(cell.others(victim)), "timeout", "frozen", names=[victim])
    cell.thaw(victim)
    (late,) = cell.collect([victim])
    if late.ok:  # The others had left it all that it needed.
        (late,) = cell.attempt("check_sum", "brief", on=[victim])
    cell.expect([late], "timeout", "frozen", names=[victim])
    cell.recover()


@scenario()
def test_a_frozen_rank_0_does_not_hide_one_that_never_calls(cell):
    begin_briefly(cell.place())
    cell.freeze(0)
    outcomes = cell.attempt("check_sum", "brief", on=[2])
    cell.expect(outcomes, "timeout", "frozen.*did not make this call", names=[0, 1])
    cell.thaw(0)
    cell.recover()


@scenario()
def test_a_pipeline_of_receives_names_the_frozen_rank_at_its_head(cell):
    begin_briefly(cell.place())
    cell.freeze(2)
    cell.start(receive, "world", 2, on=[1])
    time.sleep(1)  # Rank 1 must have found its own cause by the time that it is asked.
    outcomes = cell.attempt(receive, "brief", 1, on=[0])
    cell.expect(outcomes, "timeout", "is waiting in receive from rank 2.*frozen", names=[1, 2])
    if cell.front == "communicator":
        assert cell.run(ranks_at_fault, "brief", on=[0]) == [[2]]
    cell.kill(2)
    cell.expect(cell.collect([1]), "lost", names=[2])
    cell.recover([0, 1])


def receive_from_any(me, name):
    me.groups[name].receive_from_any(me.full(1, 0))


@pytest.mark.parametrize(
    ("members", "names"), [(ALL, [2]), ([0, 1], [1, 2])], ids=["member", "not"]
)
@scenario(fronts=("communicator", "torch"), memories=["host"], transports=("shm", "tcp"))
def test_a_receive_from_any_rank_names_a_frozen_one(cell, members, names):
    begin_briefly(cell.place(), brief=members)
    cell.freeze(2)
    cell.start(receive, "world", 2, on=[1])
    time.sleep(1)
    cell.expect(cell.attempt(receive_from_any, "brief", on=[0]), "timeout", "frozen", names=names)
    cell.kill(2)
    cell.collect([1])
    cell.recover([0, 1])


@scenario()
def test_a_rank_that_waits_in_another_group_passes_the_blame_on(cell):
    begin_briefly(cell.place(), near=[0, 1])
    cell.run("split", "far", [1, 2])
    cell.start("check_sum", "far", on=[1])
    outcomes = cell.attempt("check_sum", "near", on=[0])
    cell.expect(outcomes, "timeout", "is waiting in .*the cause is", names=[1, 2])
    cell.run("check_sum", "far", on=[2])
    cell.succeed([1])
    cell.recover()


def give_up(me, name):
    me.groups[name].abort()


def leave_after_an_error(me):
    """As `with` blocks do, when the program has wrapped the error in a long one of its own."""
    with pytest.raises(accl.TimedOutError) as caught:
        receive(me, "near", 1)
    error = RuntimeError("x" * 900 + str(caught.value))
    me.groups["world"].comm.barrier(async_op=True)  # A pending call makes it abort the group.
    for name in ("world", "spare"):
        me.groups[name].comm.__exit__(RuntimeError, error, None)


@scenario(fronts=["communicator"], memories=["host"], transports=["shm"])
def test_a_rank_that_leaves_after_an_error_passes_its_cause_on(cell):
    begin_briefly(cell.place(), near=[0, 1], spare=ALL)
    cell.freeze(2)
    cell.start(receive, "world", 2, on=[1])
    cell.run(leave_after_an_error, on=[0])
    (aborted,) = cell.collect([1])
    (left,) = cell.attempt(receive, "spare", 0, on=[1])
    for outcome, name in ((aborted, "world"), (left, "spare")):
        assert outcome.error.count("gave no answer (frozen or cut off)") == 1, outcome
        assert cell.run(ranks_at_fault, name, on=[1]) == [[2]]
    cell.kill(2)


@scenario(fronts=["communicator"], memories=["host"], transports=("shm", "tcp"))
def test_the_blame_outlasts_a_group_that_the_culprit_is_not_in(cell):
    begin_briefly(cell.place(), near=[0, 1], spare=ALL)
    cell.freeze(2)
    cell.start(receive, "world", 2, on=[1])
    time.sleep(1)
    cell.expect(cell.attempt(receive, "near", 1, on=[0]), "timeout", "frozen", names=[1, 2])
    cell.run(give_up, "spare", on=[0])
    cell.attempt("check_sum", "spare", on=[0])
    assert cell.run(ranks_at_fault, "spare", on=[0]) == [[2]]
    cell.kill(2)
    cell.collect([1])
    cell.recover([0, 1])


@scenario()
def test_ranks_that_wait_for_each_other_are_told_where(cell):
    begin_briefly(cell.place(), near=[0, 1])
    cell.start(receive, "near", 0, on=[1])
    cell.start("check_sum", "near", on=[0])
    cell.expect(cell.collect([0, 1]), "timeout", "all_reduce #", "receive from rank 0")
    cell.recover()


@pytest.mark.usefixtures("with_root")
@scenario(transports=["tcp"])
def test_a_host_that_is_cut_off_is_harmless_until_the_timeout_and_then_named(cell):
    network = cell.clean_up.enter_context(Network(3))
    begin_briefly(cell.place(network=network))
    network.set_cut(2, True)
    cell.start("check_sum", "world", 1 << 20)
    time.sleep(0.5)
    network.set_cut(2, False)
    cell.succeed()

    network.set_cut(2, True)
    cell.expect(cell.attempt("check_sum", "brief"), "timeout", "cut off", names=[2])
    network.set_cut(2, False)
    cell.recover()
