import os
import threading
import time
from ctypes import byref, c_void_p
from pathlib import Path

import numpy as np
import pytest
from libnccl import (
    IN_PROGRESS,
    INT32,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    NO_COLOR,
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
    init_rank,
    join,
    last_error,
    settle,
    sum_of_ranks,
    total,
    totals,
    unique_id,
)

from ranks import Ranks


def usage():
    return tuple(len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd"))


def comes_down_to(limit):
    deadline = time.monotonic() + 10
    while any(now > most for now, most in zip(usage(), limit, strict=True)):
        assert time.monotonic() < deadline, (usage(), limit)
        time.sleep(0.01)


def start_rank(size, unique, rank, **fields):
    comm, unique = c_void_p(), Id.from_buffer_copy(unique)
    options = config(blocking=0, **fields)
    assert attempt("CommInitRankConfig", byref(comm), size, unique, rank, options) == IN_PROGRESS
    return comm


def without_blocking(me):
    unique, array = unique_id(), np.zeros(1, np.int32)
    first = start_rank(2, unique, 0)
    assert ask("GetAsyncError", first) == IN_PROGRESS
    arguments = (array, array, 1, INT32, SUM, first, None)
    assert_fails(INVALID_ARGUMENT, "not ready", "AllReduce", *arguments)
    assert_fails(INVALID_ARGUMENT, "not ready", "CommDestroy", first)
    comms = [first, start_rank(2, unique, 1)]
    assert [settle(comm) for comm in comms] == [SUCCESS] * 2

    children = [c_void_p(), c_void_p()]
    for rank, comm in enumerate(comms):
        assert attempt("CommSplit", comm, 0, -rank, byref(children[rank]), None) == IN_PROGRESS
        assert rank == 1 or ask("GetAsyncError", comm) == IN_PROGRESS
    assert [settle(comm) for comm in comms] == [SUCCESS] * 2
    assert [ask("UserRank", child) for child in children] == [1, 0]
    assert totals(comms, [1, 2]) == totals(children, [2, 1]) == [3, 3]

    call("GroupStart")
    for comm in comms + children:
        call("CommFinalize", comm)
    assert attempt("GroupEnd") == IN_PROGRESS
    assert [settle(comm) for comm in comms + children] == [SUCCESS] * 4
    assert_fails(INVALID_USAGE, "finalized", "AllReduce", *arguments)
    for comm in comms + children:
        call("CommDestroy", comm)


def test_non_blocking_mode(alone):
    alone(without_blocking)


def start_in_opposite_orders(me, uniques):
    turns = [0, 1] if me.rank else [1, 0]
    comms = {turn: start_rank(me.size, uniques[turn], me.rank) for turn in turns}
    assert [settle(comm) for comm in comms.values()] == [SUCCESS] * 2
    results = [total(comms[turn], turn + 1) for turn in (0, 1)]
    for comm in comms.values():
        call("CommDestroy", comm)
    return results


def test_non_blocking_start_ups_need_no_common_order(trio):
    uniques = trio.run(unique_id, on=[0, 1])
    assert trio.run(start_in_opposite_orders, uniques) == [[3, 6]] * 3


def form_and_split_in_groups(me):
    before = usage()
    unique = unique_id()
    with group():
        comms = [init_rank(4, unique, rank) for rank in range(4)]
    halves, most = [c_void_p() for _ in comms], [c_void_p(1) for _ in comms]
    with group():
        for rank, comm in enumerate(comms):
            call("CommSplit", comm, rank % 2, 0, byref(halves[rank]), None)
            call("CommSplit", comm, 5 if rank else NO_COLOR, 0, byref(most[rank]), config())
    assert most[0].value is None
    assert [ask("Count", comm) for comm in halves + most[1:]] == [2] * 4 + [3] * 3
    assert ask("CuDevice", comms[0]) == -1
    assert totals(halves, [1, 2, 4, 8]) == [5, 10, 5, 10]
    arrays = [np.ones(1, np.int32) for _ in comms]
    with group():
        for comm, array in zip(comms, arrays, strict=True):
            call("AllReduce", array, array, 1, INT32, SUM, comm, None)
        for comm in comms + halves + most:
            call("CommDestroy", comm)
    assert np.concatenate(arrays).tolist() == [4] * 4
    comes_down_to(before)


def test_one_thread_forms_splits_and_destroys_in_groups(alone):
    alone(form_and_split_in_groups)


def make_many(me):
    comms = init_all(2)
    totals(comms, [0, 0])
    time.sleep(0.1)
    threads, descriptors = usage()
    for _ in range(5):
        unique = unique_id()
        pair = [start_rank(2, unique, rank) for rank in (1, 0)]
        assert [settle(comm) for comm in pair] == [SUCCESS] * 2
        assert totals(pair, [1, 2]) == [3, 3]
        comms += pair
    comes_down_to((threads, descriptors))
    for comm in comms:
        call("CommDestroy", comm)


def test_later_communicators_share_threads_and_connections(alone):
    alone(make_many)


def init_scalable(me, uniques):
    comm, ids = c_void_p(), (Id * len(uniques))(*map(Id.from_buffer_copy, uniques))
    call("CommInitRankScalable", byref(comm), me.size, me.rank, len(ids), ids, config())
    result = total(comm, me.rank)
    call("CommDestroy", comm)
    comes_down_to(me.state["usage"])
    return result


def note_usage(me):
    me.state["usage"] = usage()


def test_scalable_start_up_leaves_no_rendezvous_open(trio):
    trio.run(note_usage)
    assert trio.run(init_scalable, trio.run(unique_id, on=[2, 0])) == [3] * 3


def abort_waits(me):
    before = usage()
    starting = start_rank(2, unique_id(), 0)
    time.sleep(0.3)  # A rendezvous stays open until a rank has come.
    call("CommAbort", starting)

    comm = c_void_p()
    threading.Timer(0.2, call, ["CommAbort", comm]).start()
    unique = Id.from_buffer_copy(unique_id())
    assert_fails(REMOTE_ERROR, "aborted", "CommInitRank", byref(comm), 2, unique, 0)
    assert comm.value is None

    array = np.zeros(1, np.int32)
    for name, before_comm, after_comm in [
        ("AllReduce", (array, array, 1, INT32, SUM), (None,)),
        ("Recv", (array, 1, INT32, 1), (None,)),
        ("CommSplit", (), (0, 0, byref(comm), None)),
    ]:
        first, second = init_all(2)
        threading.Timer(0.2, call, ["CommAbort", first]).start()
        assert attempt(name, *before_comm, first, *after_comm) == REMOTE_ERROR, last_error()
        assert_fails(REMOTE_ERROR, "rank 0", "Recv", array, 1, INT32, 0, second, None)
        call("CommDestroy", second)
    comes_down_to(before)


def test_abort_from_another_thread_ends_every_wait(alone):
    alone(abort_waits)


def use_in_a_child(me):
    if (child := os.fork()) == 0:
        refused = attempt("CommDestroy", me.state["comm"]) == INVALID_ARGUMENT
        os._exit(0 if refused and totals(init_all(2), [1, 2]) == [3, 3] else 1)
    return os.waitpid(child, 0)[1]


def test_a_forked_child_starts_afresh(trio):
    assert trio.run(use_in_a_child, on=[1]) == [0]
    assert trio.run(sum_of_ranks) == [3] * 3


def send_or_receive(me):
    comm, array = me.state["comm"], np.array([me.rank + 7], np.int32)
    call("Recv" if me.rank else "Send", array, 1, INT32, 1 - me.rank, comm, None)
    time.sleep(0.5 * me.rank)
    return int(array[0]), ask("GetAsyncError", comm)


def abort(me):
    call("CommAbort", me.state["comm"])


@pytest.mark.parametrize("aborts", [False, True])
def test_a_rank_that_has_finished_may_just_exit_or_abort(aborts):
    with Ranks(2, WITHOUT_GPUS) as ranks:
        join(ranks).run(send_or_receive, on=[0])
        if aborts:
            ranks.run(abort, on=[0])
        assert ranks.exit(on=[0], timeout=30)[0].exit_code == 0
        assert ranks.run(send_or_receive, on=[1]) == [(7, SUCCESS)]


def query_properties(me):
    def blank(size, magic=0xCAFEBEEF):
        words = np.full(64, -1, np.int32)
        words[:4].view(np.uint32)[:] = size, 0, magic, 23207
        return words

    answers = []
    for size in (44, 144):  # An early release's struct, and a later one's.
        call("CommQueryProperties", me.state["comm"], words := blank(size))
        assert words[:4].tolist() == blank(size)[:4].tolist() and (words[size // 4 :] == -1).all()
        assert words[4:8].tolist() == [me.rank, 3, -1, -1]
        assert (words[8] & 0xFFFF, words[9], words[10]) == (0, 0, 3)
        answers.append(words)
    assert (answers[1][11] & 0xFF, answers[1][12]) == (0, 0) and not answers[1][16:36].any()
    for bad in (blank(144, magic=0), blank(8)):
        assert_fails(INVALID_ARGUMENT, "INITIALIZER", "CommQueryProperties", me.state["comm"], bad)
    assert_fails(INVALID_ARGUMENT, "null", "CommQueryProperties", me.state["comm"], None)
    return answers[1][14:16].tobytes()


def test_properties_fit_the_callers_struct_and_offer_no_device_api(trio):
    (first,) = set(trio.run(query_properties))
    assert set(join(trio).run(query_properties)) != {first}
