import threading
from ctypes import byref, c_int, c_void_p

import numpy as np
from libnccl import (
    FLOAT32,
    IMMEDIATE,
    INT32,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    SUM,
    SYSTEM_ERROR,
    WITHOUT_GPUS,
    Id,
    ask,
    assert_fails,
    attempt,
    call,
    config,
    group,
    init_all,
    last_error,
    library,
    settle,
    total,
    totals,
    unique_id,
)

from ranks import Ranks


def refuse_all(table):
    for cause, *arguments in table:
        assert_fails(INVALID_ARGUMENT, cause, *arguments)


def bad_data_calls(me):
    comm, data, op = me.state["comm"], np.zeros(64, np.int32), c_int()
    call("RedOpCreatePreMulSum", byref(op), np.ones(1, np.float32), FLOAT32, IMMEDIATE, comm)
    other = data[32:]
    calls = [
        ("send buffer is a null", "AllReduce", None, data, 1, INT32, SUM),
        ("receive buffer is a null", "AllGather", data, None, 1, INT32),
        ("send buffer is a null", "Send", None, 1, INT32, 0),
        ("receive buffer is a null", "Recv", None, 1, INT32, 0),
        ("12 is not a data type", "AllReduce", data, data, 1, 12, SUM),
        ("-1 is not a data type", "Send", data, 1, -1, 0),
        ("-3 is not a reduction op", "ReduceScatter", data, other, 1, INT32, -3),
        ("99999 is not a reduction op", "AllReduce", data, data, 1, INT32, 99999),
        ("created for float32, but the data is int32", "AllReduce", data, data, 1, INT32, op),
        ("root 3 is out of range", "Broadcast", data, data, 1, INT32, 3),
        ("root -1 is out of range", "Reduce", data, data, 1, INT32, SUM, -1),
        ("root 3 is out of range", "Gather", data, other, 1, INT32, 3),
        ("root 3 is out of range", "Scatter", data, other, 1, INT32, 3),
        ("peer 3 is out of range", "Send", data, 1, INT32, 3),
        ("peer -1 is out of range", "Recv", data, 1, INT32, -1),
        ("over the limit", "AlltoAll", data, other, -1, INT32),
        ("overlap", "AllReduce", data, data[1:], 8, INT32, SUM),
    ]
    refuse_all((*row, comm, None) for row in calls)
    call("RedOpDestroy", op, comm)
    return total(comm, 1)


def test_a_call_that_all_ranks_get_wrong_does_no_harm(trio):
    assert trio.run(bad_data_calls) == [3] * 3


def bad_handles(me):
    (comm,), (gone,) = init_all(1), init_all(1)
    call("CommDestroy", gone)
    data, number, pointer = np.zeros(1, np.int32), byref(c_int()), byref(c_void_p())
    stranger = "is not a communicator"
    for handle, cause in [(None, "is a null pointer"), (gone, stranger), (data, stranger)]:
        refuse_all(
            [
                (cause, "AllReduce", data, data, 1, INT32, SUM, handle, None),
                (cause, "Send", data, 1, INT32, 0, handle, None),
                (cause, "CommCount", handle, number),
                (cause, "CommGetAsyncError", handle, number),
                (cause, "CommSplit", handle, 0, 0, pointer, None),
                (cause, "CommRegister", handle, data, 4, pointer),
                (cause, "RedOpCreatePreMulSum", number, data, INT32, IMMEDIATE, handle),
            ]
        )
    for name in ("CommFinalize", "CommDestroy", "CommAbort"):
        call(name, None)
        assert_fails(INVALID_ARGUMENT, stranger, name, gone)
    create = "RedOpCreatePreMulSum"
    refuse_all(
        [
            ("null", "GetVersion", None),
            ("null", "GetUniqueId", None),
            ("null", "CommCount", comm, None),
            ("null", "CommUserRank", comm, None),
            ("null", "CommCuDevice", comm, None),
            ("null", "CommGetAsyncError", comm, None),
            ("null", "MemAlloc", None, 4),
            ("did not come from ncclMemAlloc", "MemFree", data),
            ("the buffer is a null", "CommRegister", comm, None, 4, pointer),
            ("null", "CommWindowRegister", comm, data, 4, None, 0),
            ("regist", "CommDeregister", comm, data),
            ("null", create, None, data, INT32, IMMEDIATE, comm),
            ("scalar is a null", create, number, None, INT32, IMMEDIATE, comm),
            ("not a data type", create, number, data, 40, IMMEDIATE, comm),
            ("2 is not a scalar residence", create, number, data, INT32, 2, comm),
            ("not an op that this communicator has created", "RedOpDestroy", SUM, comm),
        ]
    )
    assert_fails(SYSTEM_ERROR, "cannot allocate", "MemAlloc", pointer, 1 << 62)
    call("CommDestroy", comm)


def test_bad_handles_and_pointers(alone):
    alone(bad_handles)


def bad_start_ups(me):
    comms, unique, made = init_all(2), Id.from_buffer_copy(unique_id()), c_void_p()
    place, comm, with_config = byref(made), comms[0], "CommInitRankConfig"
    refuse_all(
        [
            ("null", "CommInitRank", None, 1, unique, 0),
            ("at least one rank, not 0", "CommInitRank", place, 0, unique, 0),
            ("4096 ranks, not 5000", "CommInitRank", place, 5000, unique, 0),
            ("rank 2 is out of range", "CommInitRank", place, 2, unique, 2),
            ("rank -1 is out of range", "CommInitRank", place, 2, unique, -1),
            ("not a unique id", "CommInitRank", place, 1, Id(), 0),
            ("NCCL_CONFIG_INITIALIZER", with_config, place, 1, unique, 0, config(magic=0)),
            ("0 or 1, not 2", with_config, place, 1, unique, 0, config(blocking=2)),
            ("unique ids, not 0", "CommInitRankScalable", place, 1, 0, 0, byref(unique), None),
            ("null", "CommInitRankScalable", place, 1, 0, 1, None, None),
            ("null", "CommInitAll", None, 1, None),
            ("at least one rank", "CommInitAll", place, -1, None),
            ("is to use GPU 0", "CommInitAll", place, 1, np.int32([0])),
            ("rank 2 is out of range", "CommShrink", comm, np.int32([2]), 1, place, None, 0),
            ("must not make this call", "CommShrink", comm, np.int32([0]), 1, place, None, 0),
            ("excluded twice", "CommShrink", comm, np.int32([1, 1]), 2, place, None, 0),
            ("null", "CommShrink", comm, None, 1, place, None, 0),
            ("not a shrink flag", "CommShrink", comm, np.int32([1]), 1, place, None, 4),
            *(("color", "CommSplit", each, -2, 0, place, None) for each in comms),
            *(("null", "CommSplit", each, 0, 0, None, None) for each in comms),
        ]
    )
    assert made.value is None
    assert totals(comms, [1, 2]) == [3, 3]

    attempt(with_config, place, 1, Id(), 0, config(blocking=0))
    assert settle(made) == INVALID_ARGUMENT
    assert "not a unique id" in last_error()
    call("CommDestroy", made)
    unique = Id.from_buffer_copy(unique_id())  # The bad ranks have failed the first id's group.
    call(with_config, place, 1, unique, 0, config(size=24, name=1))  # An old release's has no name.
    for each in [made, *comms]:
        call("CommDestroy", each)


def test_bad_start_ups(alone):
    alone(bad_start_ups)


def bad_groups(me):
    assert_fails(INVALID_USAGE, "no group open", "GroupEnd")
    comms, data = init_all(2), np.ones(1, np.int32)
    call("GroupStart")
    call("GroupStart")
    call("AllReduce", data, data, 1, INT32, SUM, comms[0], None)
    assert_fails(INVALID_ARGUMENT, "data type", "AllReduce", data, data, 1, 50, SUM, comms[1], None)
    call("GroupEnd")
    assert_fails(INVALID_ARGUMENT, "50 is not a data type", "GroupEnd")
    assert_fails(INVALID_USAGE, "no group open", "GroupEnd")

    call("GroupStart")
    call("AllReduce", data, data, 1, INT32, SUM, comms[0], None)
    assert_fails(INVALID_USAGE, "does not implement", "GroupSimulateEnd", None)
    assert_fails(INVALID_USAGE, "no group open", "GroupEnd")
    assert data[0] == 1
    assert totals(comms, [1, 2]) == [3, 3]

    seen = []
    with group():  # Groups belong to a thread.
        reader = threading.Thread(target=lambda: seen.extend([last_error(), attempt("GroupEnd")]))
        reader.start()
        reader.join()
    assert seen == [last_error(), INVALID_USAGE]
    for comm in comms:
        call("CommDestroy", comm)


def test_unbalanced_and_spoiled_groups(alone):
    alone(bad_groups)


def disagree(me, count, dtype):
    comm, data = me.state["comm"], np.zeros(16, np.int32)
    own = (count, dtype) if me.rank == 1 else (8, INT32)
    code = attempt("AllReduce", data, data, *own, SUM, comm, None)
    if code == INVALID_ARGUMENT:
        code = attempt("AllReduce", data, data, 8, INT32, SUM, comm, None)
    return code, ask("GetAsyncError", comm), last_error()


def test_ranks_that_disagree_all_get_an_error(trio):
    for code, state, message in trio.run(disagree, 10, INT32):
        assert code == state == INVALID_USAGE
        assert "10 elements" in message
        assert "8" in message


def test_one_ranks_bad_call_is_not_paired_with_its_next(trio):
    for code, state, message in trio.run(disagree, 8, 77):
        assert code == state == INVALID_USAGE
        assert "77 is not a data type" in message


def fail_in_a_named_communicator(me):
    comm, data, unique = c_void_p(), np.zeros(4, np.int32), Id.from_buffer_copy(unique_id())
    call("CommInitRankConfig", byref(comm), 1, unique, 0, config(name=b"dp"))
    attempt("AllReduce", data, data[1:], 2, INT32, SUM, comm, None)
    return [library().ncclGetErrorString(code) for code in range(-1, 9)]


def test_nccl_debug_prints_errors():
    with Ranks(1, {"NCCL_DEBUG": "WARN", **WITHOUT_GPUS}) as ranks:
        (outcome,) = ranks.attempt(fail_in_a_named_communicator)
    assert 'ACCL warning: ncclAllReduce: all_reduce in group "dp"' in outcome.stderr
    assert len(set(outcome.value)) == 9
