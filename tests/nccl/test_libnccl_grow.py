"""ncclCommGrow and ncclCommRevoke."""

import signal
import threading
import time
from ctypes import byref, c_void_p

import numpy as np
from libnccl import (
    IN_PROGRESS,
    INT32,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    REMOTE_ERROR,
    SUCCESS,
    SUM,
    WITHOUT_GPUS,
    Id,
    ask,
    assert_fails,
    attempt,
    call,
    config,
    group,
    init_all,
    join,
    last_error,
    settle,
    sum_of_ranks,
    total,
    totals,
)

from ranks import Ranks


def grow_id(comm):
    made = Id()
    call("CommGetUniqueId", comm, byref(made))
    return made


def make_pair(me):
    me.state["pair"] = c_void_p()
    call("CommSplit", me.state["comm"], 0 if me.rank < 2 else -1, 0, byref(me.state["pair"]), None)
    return bytes(grow_id(me.state["pair"])) if me.rank == 1 else None


def grow_pair(me, unique, root_passes_it):
    grown, id = c_void_p(), byref(Id.from_buffer_copy(unique))
    if me.rank < 2:
        own = id if me.rank == 1 and root_passes_it else None
        call("CommGrow", me.state["pair"], 3, own, -1, byref(grown), None)
        assert total(me.state["pair"], 1) == 2
        call("CommDestroy", me.state.pop("pair"))
    else:
        call("CommGrow", None, 3, id, 2, byref(grown), None)
    result = ask("UserRank", grown), ask("Count", grown), total(grown, 1 << me.rank)
    call("CommDestroy", grown)
    return result


def test_any_member_may_make_the_id_and_need_not_pass_it(trio):
    for root_passes_it in (True, False):
        unique = trio.run(make_pair)[1]
        assert trio.run(grow_pair, unique, root_passes_it) == [(rank, 3, 7) for rank in range(3)]


def grow_on_one_thread(me):
    members = init_all(2)
    id, grown = byref(grow_id(members[0])), [c_void_p() for _ in range(4)]
    with group():
        for rank in (3, 2):
            call("CommGrow", None, 4, id, rank, byref(grown[rank]), None)
        for rank in (0, 1):
            call("CommGrow", members[rank], 4, None, -1, byref(grown[rank]), None)
    result = [ask("UserRank", comm) for comm in grown], totals(grown, [1, 2, 4, 8])
    for comm in members + grown:
        call("CommDestroy", comm)
    return result


def test_one_thread_drives_the_members_and_the_newcomers(alone):
    assert alone(grow_on_one_thread) == ([0, 1, 2, 3], [15] * 4)


def refuse_and_abort(me):
    (member,) = init_all(1)
    id, grown, newcomer = byref(grow_id(member)), c_void_p(), c_void_p()
    for cause, arguments in [
        ("cannot grow to 1", (member, 1, id, -1, byref(grown))),
        ("must pass -1", (member, 2, id, 0, byref(grown))),
        ("null pointer", (member, 2, id, -1, None)),
        ("null pointer", (None, 2, None, 1, byref(grown))),
        ("rank", (None, 2, id, 2, byref(grown))),
        ("rank", (None, 2, id, -1, byref(grown))),
    ]:
        assert_fails(INVALID_ARGUMENT, cause, "CommGrow", *arguments, None)
        assert grown.value is None
    assert_fails(INVALID_ARGUMENT, "null pointer", "CommGetUniqueId", member, None)

    # A newcomer that expects another size, and then one that gives up.
    assert attempt("CommGrow", None, 3, id, 1, byref(newcomer), config(blocking=0)) == IN_PROGRESS
    assert_fails(
        INVALID_USAGE, "expects 3 ranks", "CommGrow", member, 2, id, -1, byref(grown), None
    )
    assert settle(newcomer) == INVALID_USAGE
    call("CommAbort", newcomer)
    assert attempt("CommGrow", None, 3, id, 1, byref(newcomer), config(blocking=0)) == IN_PROGRESS
    time.sleep(0.5)
    call("CommAbort", newcomer)
    assert_fails(
        REMOTE_ERROR, "has died or given up", "CommGrow", member, 3, id, -1, byref(grown), None
    )
    assert total(member, 5) == 5
    call("CommDestroy", member)


def test_a_grow_that_fails_says_why_and_leaves_the_communicator_sound(alone):
    alone(refuse_and_abort)


def check_revoked(comm):
    array = np.zeros(1, np.int32)
    assert ask("GetAsyncError", comm) == SUCCESS
    assert_fails(INVALID_USAGE, "revoked", "AllReduce", array, array, 1, INT32, SUM, comm, None)
    assert_fails(INVALID_USAGE, "revoked", "Send", array, 1, INT32, 0, comm, None)
    assert_fails(INVALID_ARGUMENT, "revoked", "CommFinalize", comm)
    assert_fails(INVALID_ARGUMENT, "already been revoked", "CommRevoke", comm, 0)


def revoke_when_idle(me):
    comm = me.state["comm"]
    assert_fails(INVALID_ARGUMENT, "NCCL_REVOKE_DEFAULT", "CommRevoke", comm, 1)
    call("CommRevoke", None, 0)
    call("CommRevoke", comm, 0)
    check_revoked(comm)


def revoke_a_call(me):
    """The call waits for a rank that will not make it."""
    comm, array, codes = me.state["comm"], np.zeros(1, np.int32), []

    def wait():
        codes.append((attempt("AllReduce", array, array, 1, INT32, SUM, comm, None), last_error()))

    waiting = threading.Thread(target=wait)
    waiting.start()
    waiting.join(0.3)
    call("CommRevoke", comm, 0)
    waiting.join()
    ((code, message),) = codes
    assert code != SUCCESS
    assert "revoked" in message
    check_revoked(comm)


def split_and_add(me):
    child = c_void_p()
    call("CommSplit", me.state["comm"], me.rank % 2, 0, byref(child), None)
    result = total(child, 1 << me.rank)
    call("CommDestroy", child)
    return result


def state_of(me):
    return ask("GetAsyncError", me.state["comm"])


def test_an_idle_rank_s_revocation_is_its_own_business(trio):
    assert trio.run(sum_of_ranks) == [3] * 3
    trio.run(revoke_when_idle, on=[0])
    assert trio.run(state_of) == [SUCCESS] * 3
    assert trio.run(split_and_add) == [5, 2, 5]


def test_a_revoked_call_ends_and_all_can_split_whether_they_revoke_or_not(trio):
    trio.run(revoke_a_call, on=[0])
    trio.run(revoke_when_idle, on=[1])
    assert trio.run(split_and_add) == [5, 2, 5]
    assert trio.run(split_and_add) == [5, 2, 5]


def shrink_past_rank_0(me):
    parent, child = me.state["comm"], c_void_p()
    call("CommShrink", parent, np.int32([0]), 1, byref(child), None, 0)
    call("CommDestroy", parent)
    me.state["comm"] = child
    return bytes(grow_id(child)) if me.rank == 1 else None


def replace_rank_0(me, unique):
    grown = c_void_p()
    if me.rank == 0:
        call("CommGrow", None, 3, byref(Id.from_buffer_copy(unique)), 2, byref(grown), None)
    else:
        call("CommGrow", me.state["comm"], 3, None, -1, byref(grown), None)
    return ask("UserRank", grown), total(grown, 1 << me.rank)


def test_a_frozen_rank_is_replaced_by_revoke_shrink_and_grow():
    with Ranks(3, WITHOUT_GPUS) as ranks:
        join(ranks).signal(0, signal.SIGSTOP)
        ranks.run(revoke_a_call, on=[1], timeout=30)
        ranks.run(revoke_when_idle, on=[2], timeout=30)
        unique, _ = ranks.run(shrink_past_rank_0, on=[1, 2], timeout=30)
        ranks.replace(0)
        assert ranks.run(replace_rank_0, unique, timeout=30) == [(2, 7), (0, 7), (1, 7)]
