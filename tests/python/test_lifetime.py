"""Ranks that die, stall, fork, leave or are interrupted."""

import contextlib
import os
import re
import signal
import threading
import time
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import accl
from lifetime_cases import assert_lost, join, join_by_id, make_id, meet, owe_data, reduce_for_ever
from places import DEVICES, Place, assert_works, world
from ranks import Ranks

HOST = Place("cpu")
PROMPTLY = 20  # Seconds. Far below the groups' timeout of 600, and safe on a busy machine.


def regroup(me, id, device):
    world(me).close()
    with accl.Communicator(id, me.rank // 2, 2) as comm:
        assert_works(comm, Place(device))


@pytest.mark.parametrize("device", DEVICES)
def test_a_rank_killed_mid_call_is_named_and_the_rest_can_regroup(device):
    with Ranks(3) as ranks:
        ranks.run(join, device)
        ranks.start(reduce_for_ever, device)
        time.sleep(0.2)
        ranks.signal(1, signal.SIGKILL)
        killed_at = time.monotonic()
        assert_lost(ranks.collect([0, 2], PROMPTLY), 1, killed_at)
        (id,) = ranks.run(make_id, on=[0])
        ranks.run(regroup, id, device, on=[0, 2], timeout=PROMPTLY)


def test_rank_0_killed_while_idle_is_named():
    with Ranks(3) as ranks:
        ranks.run(join)
        ranks.signal(0, signal.SIGKILL)
        killed_at = time.monotonic()
        assert_lost(ranks.attempt(meet, on=[1, 2], timeout=PROMPTLY), 0, killed_at)


def test_a_rank_killed_at_start_up_is_named():
    with Ranks(4) as ranks:
        (id,) = ranks.run(make_id, on=[0])
        ranks.run(make_id)  # Every rank has now imported ACCL.
        ranks.start(join_by_id, id, on=[0, 1, 2])
        time.sleep(0.5)
        ranks.signal(2, signal.SIGKILL)
        killed_at = time.monotonic()
        assert_lost(ranks.collect([0, 1], PROMPTLY), 2, killed_at)


def test_a_frozen_rank_does_no_harm_until_the_timeout_and_is_then_named():
    with Ranks(3) as ranks:
        ranks.run(join)
        ranks.signal(2, signal.SIGSTOP)
        ranks.start(join)
        time.sleep(0.3)
        ranks.signal(2, signal.SIGCONT)
        assert all(outcome.ok for outcome in ranks.collect())

        ranks.signal(2, signal.SIGSTOP)
        for outcome in ranks.attempt(meet_briefly, on=[0, 1], timeout=PROMPTLY):
            assert outcome.error_type == "TimedOutError", outcome
            assert "rank 2" in outcome.error


def meet_briefly(me):
    world(me).barrier(timeout=0.5)


def wait_on_work(me):
    world(me).barrier(async_op=True).wait()


def join_alone(me):
    accl.Communicator(accl.unique_id(), 0, 2)


@pytest.mark.parametrize("wait", [meet, wait_on_work, join_alone])
def test_ctrl_c_ends_a_wait(wait):
    with Ranks(2) as ranks:
        ranks.run(join)
        ranks.start(wait, on=[0])
        time.sleep(0.3)
        ranks.signal(0, signal.SIGINT)
        (outcome,) = ranks.collect([0], PROMPTLY)
        assert outcome.error_type == "KeyboardInterrupt", outcome
        if wait is not join_alone:
            (peer,) = ranks.attempt(wait_for_a_message, on=[1], timeout=PROMPTLY)
            assert peer.error_type == "AbortedError", peer
            assert "rank 0" in peer.error


def interrupt_a_call_that_has_started(me):
    comm = world(me)
    with mock.patch("accl._staging.functools") as functools:
        functools.partial.return_value.side_effect = KeyboardInterrupt
        comm.all_reduce(np.ones(8)[::2], async_op=True)  # Its copy back is left to a later call.
    time.sleep(0.1)
    array = np.zeros(4)
    alive = weakref.ref(array)
    with contextlib.suppress(KeyboardInterrupt):
        comm.recv(array, 0, async_op=True)
    del array
    assert alive() is not None
    array = alive()
    comm.send(np.ones(4), 0)
    comm.synchronize()
    return array.tolist()


def test_ctrl_c_leaves_a_started_call_its_arrays():
    with Ranks(1) as ranks:
        assert ranks.run(interrupt_a_call_that_has_started) == [[1] * 4]


def wait_for_a_message(me):
    world(me).recv(np.zeros(1), 1 - me.rank)


def make_a_group_and_a_brief_one(me):
    me.state["brief"] = accl.Communicator.from_env(timeout=2)
    world(me)


def receive_from_any(me, name):
    return me.state[name].recv(np.zeros(1))


def send_to_first(me):
    world(me).send(np.ones(1), 0)


def test_a_receive_from_any_rank_outlasts_ranks_that_leave_unheard_but_not_a_death():
    with Ranks(4, {"ACCL_TRANSPORT": "tcp"}) as ranks:
        ranks.run(make_a_group_and_a_brief_one)
        ranks.exit([3])
        ranks.start(receive_from_any, "world", on=[0])
        time.sleep(2.5)  # It asks after all ranks within two seconds.
        ranks.run(send_to_first, on=[1])
        assert ranks.collect([0])[0].value == 1

        (late,) = ranks.attempt(receive_from_any, "brief", on=[0])
        assert late.error_type == "TimedOutError", late
        assert re.search("rank 3 .*cannot be reached", late.error), late

        ranks.signal(2, signal.SIGKILL)
        killed_at = time.monotonic()
        assert_lost(ranks.attempt(receive_from_any, "world", on=[0]), 2, killed_at)


def fork_workers(me):
    if (child := os.fork()) == 0:
        raise SystemExit(7)  # Runs the exit handlers and destructors.
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if os.fork() == 0:
        time.sleep(600)  # Outlives its parent, until the harness ends it.
        os._exit(0)
    return status


def test_forked_children_neither_break_the_group_nor_hide_a_death():
    with Ranks(2) as ranks:
        ranks.run(join)
        assert ranks.run(fork_workers, timeout=PROMPTLY) == [7, 7]
        ranks.run(join)
        ranks.signal(1, signal.SIGKILL)
        killed_at = time.monotonic()
        assert_lost(ranks.attempt(meet, on=[0], timeout=PROMPTLY), 1, killed_at)


@pytest.mark.parametrize("device", DEVICES)
def test_a_script_that_just_exits_is_quiet_and_pays_what_it_owes(device):
    with Ranks(2) as ranks:
        ranks.run(join, device)
        ranks.start(owe_data, device)
        assert ranks.collect([0])[0].ok
        (first,) = ranks.exit([0], PROMPTLY)
        (result,) = ranks.collect([1], PROMPTLY)
        assert result.ok, result
        for outcome in (first, *ranks.exit([1], PROMPTLY)):
            assert (outcome.exit_code, outcome.stderr) == (0, "")


def leave_a_thread_waiting(me):
    def wait():
        with contextlib.suppress(accl.Error):
            wait_for_a_message(me)

    threading.Thread(target=wait, daemon=True).start()
    time.sleep(0.1)


def test_a_waiting_daemon_thread_does_not_spoil_the_exit():
    with Ranks(2) as ranks:
        ranks.run(join)
        ranks.run(leave_a_thread_waiting, on=[0])
        (outcome,) = ranks.exit([0], PROMPTLY)
        assert outcome.exit_code == 0, outcome


def raise_with_a_call_pending(me):
    with world(me) as comm:
        comm.all_reduce(np.ones(4), async_op=True)
        raise KeyError("the user's bug")


def test_an_exception_does_not_wait_for_calls_that_peers_may_never_make():
    with Ranks(2) as ranks:
        ranks.run(join)
        (outcome,) = ranks.attempt(raise_with_a_call_pending, on=[0], timeout=PROMPTLY)
        assert outcome.error_type == "KeyError", outcome
        (peer,) = ranks.attempt(wait_for_a_message, on=[1], timeout=PROMPTLY)
        assert "the user's bug" in peer.error


def churn_groups(me):
    def held():
        maps = Path("/proc/self/maps").read_text().count("memfd:")
        return [len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task")] + [maps]

    def churn(count):
        groups = [world(me).split(0) for _ in range(count)]
        for group in groups:
            assert_works(group, HOST)
        during = held()
        for group in groups[:: 1 if me.rank else -1]:
            group.close()
        world(me).barrier()
        return during

    churn(1)
    return held(), churn(200), held()


def test_many_groups_are_cheap_and_leave_nothing_behind():
    with Ranks(2) as ranks:
        for before, during, after in ranks.run(churn_groups):
            assert during[:2] == before[:2]
            assert after == before
