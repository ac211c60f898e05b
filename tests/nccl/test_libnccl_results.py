import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_void_p

import numpy as np
import pytest
from libnccl import (
    FLOAT32,
    IMMEDIATE,
    INT32,
    ON_DEVICE,
    SUM,
    TYPES,
    WITHOUT_GPUS,
    call,
    group,
    init_all,
    init_rank,
    join,
    total,
    totals,
    unique_id,
)
from libnccl_cases import Gpu, Host, cases

PLACES = [
    pytest.param(Host, WITHOUT_GPUS, id="host"),
    pytest.param(Gpu, {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}, id="gpu", marks=pytest.mark.gpu),
]
on_each_place = pytest.mark.parametrize(("place", "env"), PLACES)


def in_batches(items, size):
    items = iter(items)
    while batch := list(itertools.islice(items, size)):
        yield batch


def one_by_one(me, place, exact_floats=True):
    memory, made = place(), 0
    for case in cases(me.size, exact_floats):
        start, check = case.prepare(me.size, me.rank, memory)
        start(me.state["comm"])
        check()
        made += 1
    return made


@on_each_place
def test_every_collective_type_and_op(shared_ranks, place, env):
    assert join(shared_ranks(3, **env)).run(one_by_one, place) == [288] * 3


def test_across_tcp(shared_ranks):
    ranks = join(shared_ranks(2, ACCL_TRANSPORT="tcp", **WITHOUT_GPUS))
    assert ranks.run(one_by_one, Host, False) == [216] * 2


def from_one_thread(me, place):
    comms = init_all(3, None if place is Host else 0)
    memories = [place() for _ in comms]
    for batch in in_batches(cases(3), 5):
        calls = [
            (comm, *case.prepare(3, rank, memories[rank]))
            for rank, comm in enumerate(comms)
            for case in batch
        ]
        with group(), group():
            for comm, start, _ in calls:
                start(comm)
        for _, _, check in calls:
            check()
    for comm in comms:
        call("CommDestroy", comm)


@on_each_place
def test_one_thread_drives_all_ranks_in_groups(shared_ranks, place, env):
    shared_ranks(1, **env).run(from_one_thread, place)


def exchange(me, place):
    """Every rank sends twice to every rank, itself too, before it receives."""
    memory, comm = place(), me.state["comm"]

    def message(source, target, turn):
        count = [0, 3, 3_000_000][(source + 2 * target + turn) % 3]
        return np.arange(count, dtype=np.int32) + 100 * source + 10 * target + turn

    pairs = list(itertools.product(range(me.size), range(2)))
    sent = [memory.put(message(me.rank, peer, turn)) for peer, turn in pairs]
    wanted = [message(peer, me.rank, turn) for peer, turn in pairs]
    got = [memory.put(np.zeros_like(array)) for array in wanted]
    with group():
        for name, arrays in (("Send", sent), ("Recv", got)):
            for (peer, _), array in zip(pairs, arrays, strict=True):
                call(name, array, array.size // 4, INT32, peer, comm, memory.stream)
    for array, expected in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(memory.get(array).view(np.int32), expected)


@on_each_place
def test_a_group_of_sends_and_receives_cannot_deadlock(shared_ranks, place, env):
    join(shared_ranks(3, **env)).run(exchange, place)


def ring_of_pairs(me, place):
    """Each link is a communicator of its own, and every rank names its send first."""
    memory, links = place(), []
    for link in range(me.size):
        links.append(c_void_p())
        key = (me.rank - link) % me.size
        call("CommSplit", me.state["comm"], 0 if key < 2 else -1, key, byref(links[-1]), None)
    count = 5_000_000
    sent, got = (memory.put(np.full(count, value, np.int32)) for value in (me.rank, -1))
    with group():
        call("Send", sent, count, INT32, 1, links[me.rank], memory.stream)
        call("Recv", got, count, INT32, 0, links[me.rank - 1], memory.stream)
    result = np.unique(memory.get(got).view(np.int32)).tolist()
    for link in links:
        call("CommDestroy", link)
    return result


@on_each_place
def test_a_group_may_span_communicators(shared_ranks, place, env):
    assert join(shared_ranks(3, **env)).run(ring_of_pairs, place) == [[2], [0], [1]]


def lone_transfer(me):
    array = np.full(4, me.rank, np.int32)
    call("Send" if me.rank == 2 else "Recv", array, 4, INT32, 2 - me.rank, me.state["comm"], None)
    return array.tolist()


def test_a_host_transfer_outside_a_group_blocks(trio):
    assert trio.run(lone_transfer, on=[0, 2]) == [[2] * 4] * 2


def on_threads(me):
    unique = unique_id()

    def rank(number):
        comm = init_rank(4, unique, number)
        result = total(comm, number + 1)
        call("CommDestroy", comm)
        return result

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(rank, range(4)))


def test_ranks_may_be_threads(alone):
    assert alone(on_threads) == [10] * 4


def cross_groups_on_threads(me):
    """The two groups that wait share rank 1's threads, and the last thread ends the later first."""
    first, second = init_all(3), init_all(3)
    with ThreadPoolExecutor(2) as pool:
        waiting = []
        for comms in (first, second):
            waiting.append(pool.submit(totals, comms[:2], [1, 2]))
            time.sleep(0.1)
        results = [total(second[2], 10), total(first[2], 20), *(one.result() for one in waiting)]
    for comm in first + second:
        call("CommDestroy", comm)
    return results


def test_one_threads_group_does_not_hold_up_anothers(alone):
    assert alone(cross_groups_on_threads) == [13, 23, [23, 23], [13, 13]]


def scale_ones_by_every_scalar(me):
    (comm,) = init_all(1)
    op = c_int()
    for name in ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16"):
        width, dtype = np.dtype(name).itemsize, TYPES.index(name)
        scalars = np.arange(0, 256**width, 1 if width == 1 else 32).astype(f"u{width}").view(name)
        results = np.ones_like(scalars)
        for index in range(scalars.size):
            call("RedOpCreatePreMulSum", byref(op), scalars[index:], dtype, IMMEDIATE, comm)
            call("AllReduce", results[index:], results[index:], 1, dtype, op, comm, None)
            call("RedOpDestroy", op, comm)
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(results.astype("f4"), scalars.astype("f4"), name)
    call("CommDestroy", comm)


def test_narrow_scalars_are_read_exactly(alone):
    alone(scale_ones_by_every_scalar)


def scale_by_a_large_integer(me, name, scalar):
    (comm,) = init_all(1)
    op, dtype, array = c_int(), TYPES.index(name), np.ones(1, name)
    call("RedOpCreatePreMulSum", byref(op), np.array([scalar], name), dtype, IMMEDIATE, comm)
    call("AllReduce", array, array, 1, dtype, op, comm, None)
    call("CommDestroy", comm)
    assert array.tolist() == [scalar]


def test_wide_scalars_are_read_exactly(alone):
    alone(scale_by_a_large_integer, "int64", -(2**53) - 1)
    alone(scale_by_a_large_integer, "uint64", 2**63 + 1)


def change_the_scalar_late(me, place):
    memory, comm, op = place(), me.state["comm"], c_int()
    scalar, array = memory.put(np.zeros(1, np.float32)), memory.put(np.ones(5, np.float32))
    call("RedOpCreatePreMulSum", byref(op), scalar, FLOAT32, ON_DEVICE, comm)
    scalar[:] = memory.put(np.float32([me.rank + 0.5]))
    if place is Gpu:
        memory.cupy.cuda.Device().synchronize()
    call("AllReduce", array, array, 5, FLOAT32, op, comm, memory.stream)
    call("RedOpDestroy", op, comm)
    return memory.get(array).view(np.float32).tolist()


@on_each_place
def test_a_device_scalar_is_read_at_the_call(shared_ranks, place, env):
    assert join(shared_ranks(3, **env)).run(change_the_scalar_late, place) == [[4.5] * 5] * 3


def use_registered_memory(me, place, register, deregister, flags):
    comm, pointer, handle, count = me.state["comm"], c_void_p(), c_void_p(), 1 << 20
    memory = place()
    ones, result = memory.put(np.ones(count, np.int32)), memory.put(np.zeros(count, np.int32))
    call("MemAlloc", byref(pointer), 4 * count)
    call(register, comm, pointer, 4 * count, byref(handle), *flags)
    assert handle.value
    for source, target in ((ones, pointer), (pointer, pointer), (pointer, result)):
        call("AllReduce", source, target, count, INT32, SUM, comm, memory.stream)
    values = np.unique(memory.get(result).view(np.int32)).tolist()
    if place is Host:
        assert c_int.from_address(pointer.value).value == 9
    call(deregister, comm, handle)
    call("MemFree", pointer)
    return values


@on_each_place
@pytest.mark.parametrize(
    "calls",
    [("CommRegister", "CommDeregister", []), ("CommWindowRegister", "CommWindowDeregister", [1])],
    ids=["buffer", "window"],
)
def test_allocated_and_registered_memory(shared_ranks, place, env, calls):
    assert join(shared_ranks(3, **env)).run(use_registered_memory, place, *calls) == [[27]] * 3
