"""Ranks that are killed, leave, abort, are interrupted or fork."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from matrix import scenario

LARGE = 1 << 20


def then_leave(me, action, *args):
    """As a script does, so that a rank's peers lose it too, soon after the first failure."""
    try:
        action(me, *args)
    finally:
        me.leave()


def sum_for_ever(me, name="world"):
    while True:
        me.check_sum(name, 100_000)


def has_endpoint(pid):
    return any(
        "accl-progress" in one.read_text() for one in Path(f"/proc/{pid}/task").glob("*/comm")
    )


def leave_a_fourth_out(me, ticket):
    print("joining")
    me.join(ticket, me.rank, 4)


@scenario()
def test_a_rank_killed_at_start_up_is_named(cell):
    cell.place().start(leave_a_fourth_out, cell.ticket())
    cell.wait_until(lambda: "joining" in cell.printed(2) and has_endpoint(cell.pid(2)))
    time.sleep(1)  # It takes a millisecond from there to the rendezvous.
    killed_at = cell.kill(2)
    cell.expect(cell.collect([0, 1]), "lost", names=[2], since=killed_at)
    cell.recover([0, 1])


@pytest.mark.parametrize("victim", [0, 2])
@scenario()
def test_a_rank_killed_mid_call_is_named(cell, victim):
    cell.begin().start(then_leave, sum_for_ever)
    time.sleep(0.1)
    killed_at = cell.kill(victim)
    cell.expect(cell.collect(cell.others(victim)), "lost", names=[victim], since=killed_at)
    cell.recover(cell.others(victim))


@scenario()
def test_a_rank_killed_while_idle_is_named_though_another_is_late(cell):
    killed_at = cell.begin().kill(2)
    cell.expect(cell.attempt("check_sum", on=[0]), "lost", names=[2], since=killed_at)
    cell.expect(cell.attempt("check_sum", on=[1]), "lost", names=[2])
    cell.recover([0, 1])


@scenario()
def test_the_first_of_two_to_be_killed_is_named(cell):
    """A launcher ends the other ranks once one has died."""
    cell.begin().kill(2)
    time.sleep(0.3)
    killed_at = cell.kill(1)
    cell.expect(cell.attempt("check_sum", on=[0]), "lost", names=[2], since=killed_at)
    cell.recover([0])


@scenario()
def test_a_rank_that_leaves_after_a_death_in_another_group_says_so(cell):
    cell.begin()
    cell.run("split", "near", [0, 1])
    cell.run("split", "far", [1, 2])
    cell.start("check_sum", "near", on=[0])
    cell.start(then_leave, sum_for_ever, "far", on=[1])
    killed_at = cell.kill(2)
    cell.expect(cell.collect([1]), "lost", names=[2], since=killed_at)
    cell.expect(cell.collect([0]), "lost", "after this error", names=[1, 2], since=killed_at)
    cell.recover([0, 1])


def start_owing(me):
    me.state["sum"], me.state["message"] = me.full(LARGE, 1), me.full(5, 7)
    with me.started():
        me.groups["owed"].all_reduce(me.state["sum"])
        me.groups["owed"].batch([("send", me.state["message"], 1)])


def start_owing_and_leave(me):
    start_owing(me)
    me.close("owed")


def claim(me):
    time.sleep(0.3)
    buffer = me.full(LARGE, 1)
    me.groups["owed"].all_reduce(buffer)
    me.check(buffer, np.full(LARGE, 3, "float32"))
    if me.rank == 1:
        time.sleep(0.3)
        me.groups["owed"].batch([("recv", buffer[:5], 0)])
        me.check(buffer[:5], np.full(5, 7, "float32"))


def close_in_own_order(me):
    names = ["a", "b", "c"]
    for name in names:
        me.split(name, [0, 1, 2])
    for name in names[me.rank :] + names[: me.rank]:
        me.close(name)
    me.check_sum()


@scenario()
def test_a_rank_may_destroy_its_groups_alone_and_in_any_order(cell):
    cell.begin().run(close_in_own_order)
    cell.run("split", "owed", [0, 1, 2])
    cell.start(start_owing_and_leave, on=[0])
    cell.run(claim, on=[1, 2])
    cell.succeed([0])
    cell.expect(cell.attempt("check_sum", "owed", on=[1, 2]), "lost", "closed", names=[0])
    cell.recover()


@scenario()
def test_a_script_that_just_exits_is_quiet_and_pays_what_it_owes(cell):
    cell.begin().run("split", "owed", [0, 1, 2])
    cell.start(claim, on=[1, 2])
    cell.run(start_owing, on=[0])
    (ended,) = cell.exit([0])
    assert (ended.exit_code, ended.stderr) == (0, ""), str(ended)
    cell.succeed([1, 2])


def abort_own_wait(me):
    timer = threading.Timer(0.3, me.world.abort)
    timer.start()
    try:
        me.check_sum()
    finally:
        timer.join()


@scenario()
def test_an_abort_from_another_thread_ends_every_wait(cell):
    cell.begin().start("check_sum", on=[1])
    started_at = time.monotonic()
    (own,) = cell.attempt(abort_own_wait, on=[0])
    assert "abort" in own.error, str(own)
    cell.expect(cell.collect([1]), "aborted", names=[0], since=started_at)
    cell.recover()


def wait_for_ctrl_c(me, as_a_c_program):
    if as_a_c_program:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    print("waiting")
    me.check_sum()


@scenario()
def test_ctrl_c_ends_every_wait(cell):
    dies = cell.front == "dropin"
    cell.begin().start("check_sum", on=[1])
    cell.start(wait_for_ctrl_c, dies, on=[0])
    cell.wait_until(lambda: "waiting" in cell.printed(0))
    time.sleep(0.5)
    cell.signal(0, signal.SIGINT)
    pressed_at = time.monotonic()
    (own,) = cell.collect([0])
    assert own.exit_code == -signal.SIGINT if dies else own.error_type == "KeyboardInterrupt", str(
        own
    )
    cell.expect(cell.collect([1]), "lost" if dies else "aborted", names=[0], since=pressed_at)
    cell.recover([1, 2] if dies else None)


def fork_workers(me):
    if (child := os.fork()) == 0:
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    if os.fork() == 0:
        time.sleep(600)  # Outlives its parent, until the harness ends it.
        os._exit(0)


@scenario()
def test_forked_workers_neither_break_the_group_nor_hide_a_death(cell):
    cell.begin().run(fork_workers, on=[1])
    cell.run("check_sum", "world", LARGE)
    cell.start("check_sum", on=[0, 2])
    killed_at = cell.kill(1)
    cell.expect(cell.collect([0, 2]), "lost", names=[1], since=killed_at)
    cell.recover([0, 2])
