"""How calls meet CUDA's streams and kinds of memory, with two ranks on one thread and one GPU."""

import threading
import time
from ctypes import byref, c_int, c_void_p

import numpy as np
import pytest
from libnccl import (
    INT32,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    ON_DEVICE,
    REMOTE_ERROR,
    SUM,
    ask,
    assert_fails,
    call,
    group,
    init_all,
    totals,
)

pytestmark = pytest.mark.gpu

COUNT = 3_000_000
PAGEABLE_MEMORY_ACCESS = 88  # A cudaDeviceAttr.


@pytest.fixture
def on_gpu(shared_ranks):
    ranks = shared_ranks(1, CUDA_DEVICE_MAX_CONNECTIONS="32")
    return lambda *call: ranks.run(with_two_ranks, *call, timeout=25)[0]


def with_two_ranks(me, function, *arguments):
    import cupy

    comms = init_all(2, 0)
    result = function(cupy, comms, *arguments)
    for comm in comms:
        call("CommDestroy", comm)
    return result


def sum_all(comms, arrays, streams):
    with group():
        for comm, array, stream in zip(comms, arrays, streams, strict=True):
            call("AllReduce", array, array, array.size, INT32, SUM, comm, c_void_p(stream.ptr))


def extremes(cupy, arrays):
    cupy.cuda.Device().synchronize()
    return [(int(host.min()), int(host.max())) for host in map(cupy.asnumpy, arrays)]


def on_one_stream(cupy, comms, kind):
    stream = {"null": cupy.cuda.Stream.null, "per-thread": cupy.cuda.Stream.ptds}.get(kind)
    with stream or cupy.cuda.Stream(non_blocking=True) as stream:
        arrays = [cupy.zeros(COUNT, "i4") for _ in comms]
        for _ in range(3):
            for array in arrays:
                array += 1
            sum_all(comms, arrays, [stream] * 2)
        copies = [array + 1 for array in arrays]
    return extremes(cupy, copies)


@pytest.mark.parametrize("kind", ["null", "per-thread", "own"])
def test_ranks_may_share_a_stream(on_gpu, kind):
    assert on_gpu(on_one_stream, kind) == [(15, 15)] * 2


def replay(cupy, comms, shared):
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(1 if shared else 2)]
    arrays = [cupy.ones(1000, "i4") for _ in comms]
    cupy.cuda.Device().synchronize()
    for stream in streams:
        stream.begin_capture()
    sum_all(comms, arrays, streams * 2 if shared else streams)
    graphs = [stream.end_capture() for stream in streams]
    for _ in range(3):
        for graph, stream in zip(graphs, streams, strict=True):
            graph.launch(stream)
    return extremes(cupy, arrays)


@pytest.mark.parametrize("shared", [False, True], ids=["two-graphs", "one-graph"])
def test_a_group_can_be_captured(on_gpu, shared):
    assert on_gpu(replay, shared) == [(8, 8)] * 2


def transfer_on_many_streams(cupy, comms):
    streams = [[cupy.cuda.Stream(non_blocking=True) for _ in range(2)] for _ in comms]
    arrays = [[cupy.zeros(COUNT, "i4") for _ in range(2)] for _ in comms]
    arrays[0][0] += 0  # Loads the kernel, which cannot be done while a stream waits.
    cupy.cuda.Device().synchronize()
    with group():
        for rank, comm in enumerate(comms):
            for name, array, stream in zip(
                ("Recv", "Send"), arrays[rank], streams[rank], strict=True
            ):
                with stream:
                    for _ in range(50):
                        array += rank + 1
                call(name, array, COUNT, INT32, 1 - rank, comm, c_void_p(stream.ptr))
    return extremes(cupy, [received for received, _ in arrays])


def test_a_batch_of_transfers_waits_for_all_its_streams(on_gpu):
    assert on_gpu(transfer_on_many_streams) == [(100, 100), (50, 50)]


def kinds_of_memory(cupy, comms):
    import cupyx

    pinned, streams = cupyx.zeros_pinned(COUNT, "i4"), [cupy.cuda.Stream() for _ in comms]
    on_device = cupy.full(COUNT, 2, "i4")
    pinned[:] = 1
    cupy.cuda.Device().synchronize()
    # A new thread has no CUDA context.
    thread = threading.Thread(target=sum_all, args=(comms, [pinned, on_device], streams))
    thread.start()
    thread.join()
    assert extremes(cupy, [pinned, on_device]) == [(3, 3)] * 2
    assert totals(comms, [3, 4]) == [7, 7]
    assert ask("CuDevice", comms[1]) == 0

    pageable = np.zeros(4, np.int32)
    for comm in comms:
        arguments = (on_device, pageable, 4, INT32, SUM, comm, None)
        assert_fails(INVALID_ARGUMENT, "receive buffer is in pageable", "AllReduce", *arguments)


def test_pinned_and_pageable_memory(on_gpu):
    on_gpu(kinds_of_memory)


WRITE_LATE = """
extern "C" __global__ void write_late(int* target, int value) {
  for (long long start = clock64(); clock64() - start < 300000000;) {}
  *target = value;
}
"""


def write_pageable_memory_late(cupy, comms):
    if not cupy.cuda.runtime.deviceGetAttribute(PAGEABLE_MEMORY_ACCESS, 0):
        return None
    stream, arrays = cupy.cuda.Stream(non_blocking=True), [np.zeros(1, "i4") for _ in comms]
    kernel = cupy.RawKernel(WRITE_LATE, "write_late")
    with stream:
        for value, array in enumerate(arrays, 1):
            kernel((1,), (1,), (np.uint64(array.ctypes.data), np.int32(value)))
    sum_all(comms, arrays, [stream] * 2)
    stream.synchronize()
    return [int(array[0]) for array in arrays]


def test_pageable_memory_that_kernels_reach_is_ordered_on_the_stream(on_gpu):
    if (sums := on_gpu(write_pageable_memory_late)) is None:
        pytest.skip("needs a GPU that can reach pageable memory, through HMM or ATS")
    assert sums == [3, 3]


def capture_a_device_scalar(cupy, comms):
    array, stream, op = cupy.ones(4, "i4"), cupy.cuda.Stream(non_blocking=True), c_int()
    stream.begin_capture()
    for comm in comms:
        call("RedOpCreatePreMulSum", byref(op), array, INT32, ON_DEVICE, comm)
        arguments = (array, array, 4, INT32, op, comm, c_void_p(stream.ptr))
        assert_fails(INVALID_USAGE, "cannot capture", "AllReduce", *arguments)
    stream.end_capture()


def test_a_device_scalar_cannot_be_captured(on_gpu):
    on_gpu(capture_a_device_scalar)


def abort_a_lone_receive(me):
    """Rank 1's abort must not free its memory yet: that would wait for rank 0's stream."""
    import cupy

    comms, array, stream = init_all(2, 0), cupy.zeros(4, "i4"), cupy.cuda.Stream(non_blocking=True)
    call("Recv", array, 4, INT32, 1, comms[0], c_void_p(stream.ptr))
    call("CommAbort", comms[1])
    while ask("GetAsyncError", comms[0]) != REMOTE_ERROR:
        time.sleep(0.01)
    time.sleep(0.1)
    assert not stream.done
    call("CommAbort", comms[0])
    stream.synchronize()


def test_a_failed_call_holds_its_stream_until_the_abort(shared_ranks):
    shared_ranks(1, CUDA_DEVICE_MAX_CONNECTIONS="32").run(abort_a_lone_receive, timeout=25)
