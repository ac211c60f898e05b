"""What the device executor computes, on each of its paths, and the same plans on host memory."""

import re

import numpy as np
import pytest

import accl
import reference
import result_cases as cases
from layouts import LAYOUTS
from places import DEVICES

gpu = pytest.mark.gpu
# Past two turns of the GPU slots, and of the ring of host slots.
LARGE = 10_000_019
WITH_TREES = [name for name, layout in LAYOUTS.items() if layout.links and name != "processes"]


def make_every_call(comm, place, counts):
    for seed, call in enumerate(cases.CALLS):
        if call is not cases.shift:
            for count in counts:
                call(cases.Trial(comm, place, [seed, count or 0], count))
            call(cases.Trial(comm, place, seed, 200_003, "float32", "sum"))
    cases.all_reduce(
        cases.Trial(comm, place, 0, LARGE if place.on_gpu else 900_001, "float32", "sum")
    )
    for dtype, op in (("float16", "avg"), ("int8", "avg"), ("float32", "premul_sum")):
        for call in (cases.all_reduce, cases.reduce_scatter):
            call(cases.Trial(comm, place, 0, 270_001, dtype, op))


@gpu
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_call_matches_numpy(in_layout, name):
    layout = LAYOUTS[name]
    counts = (0, 1, None, None, None) if layout.threads > 1 else (0, None)
    _, log = in_layout(name)(make_every_call, counts)
    assert re.search(rf"all_reduce from 33554432 bytes uses .*{layout.chosen}", log), log


@pytest.mark.parametrize("name", WITH_TREES)
def test_the_same_plans_run_on_host_memory(in_layout, name):
    _, log = in_layout(name, "cpu", ACCL_ALGO="ntrees")(make_every_call, (0, 1, None, None))
    assert re.search(r"all_reduce from \d+ bytes uses (ntrees|.* trees inside islands)", log), log


def cross_the_limits_of_the_relay(comm, place):
    """One block copies a small call, several a larger one, and copy engines the largest."""
    for seed, call in enumerate(cases.CALLS):
        for count in (9_001, 33_001, 690_001, 4_200_001) if call is not cases.shift else ():
            call(cases.Trial(comm, place, seed, count, "float32", "sum"))
    cases.all_reduce(cases.Trial(comm, place, 0, 3_000_001, "int8", "max"))


@gpu
@pytest.mark.parametrize("queues", ["32", "1"])
def test_cpu_reduce_by_one_kernel_and_by_copy_engines(in_layout, queues):
    run = in_layout("threads without peer access", CUDA_DEVICE_MAX_CONNECTIONS=queues)
    run(cross_the_limits_of_the_relay)


def compress(comm, place):
    rows = np.random.default_rng(0).integers(-40, 40, (comm.size, 3 * 400_001)).astype("float32")
    for compression in ("fp16", "bf16"):
        array, share = place.put(rows[comm.rank]), place.full(400_001, 0)
        comm.reduce_scatter(array, share, compression=compression)
        comm.all_reduce(array, compression=compression)
        place.check(share, np.split(rows.sum(0), 3)[comm.rank])
        place.check(array, rows.sum(0))


@pytest.mark.parametrize("device", DEVICES)
def test_compression_follows_an_island_stage(in_layout, device):
    settings = {} if device == "cuda" else {"ACCL_ALGO": "ntrees"}
    in_layout("processes on two hosts", device, **settings)(compress)


def pass_round(comm, place):
    comm.attach_device(0)
    for step in range(min(comm.size, 3)):
        for counts in ([5], [200_003], [LARGE // 2, 7, 600_011]):
            target, source = (comm.rank + step) % comm.size, (comm.rank - step) % comm.size
            sent = [place.put(np.arange(count, dtype="int32") + comm.rank) for count in counts]
            received = [place.full(count, 0, "int32") for count in counts]
            # Transfers are not paced, and a thread that waits inside a copy to pageable memory
            # keeps its siblings from starting theirs.
            comm.barrier()
            comm.batch(
                [accl.Send(a, target) for a in sent] + [accl.Recv(a, source) for a in received]
            )
            comm.synchronize()
            for array, count in zip(received, counts, strict=True):
                place.check(array, np.arange(count, dtype="int32") + source)


@gpu
@pytest.mark.parametrize("name", ["5 threads", "threads on a mesh", "processes"])
def test_transfers_between_linked_gpus(in_layout, name):
    in_layout(name)(pass_round)


def relay_round_a_ring(comm, place):
    """The first rank's receive cannot begin until its send has ended."""
    comm.attach_device(0)
    data = np.arange(LARGE, dtype="int32")
    sent, received = place.put(data), place.full(LARGE, 0, "int32")
    comm.barrier()
    if comm.rank == 0:
        comm.batch([accl.Send(sent, 1), accl.Recv(received, comm.size - 1)])
    else:
        comm.recv(received, comm.rank - 1)
        comm.send(received, (comm.rank + 1) % comm.size)
    comm.synchronize()
    comm.barrier()
    place.check(received, data)


@gpu
@pytest.mark.parametrize("name", ["2 threads", "threads without peer access"])
def test_a_receive_may_depend_on_a_send_of_its_batch(in_layout, name):
    in_layout(name)(relay_round_a_ring)


def compare_bits_with_the_cpu(comm, place):
    """Any bits at all: NaNs, infinities, denormals and overflowing integers among them."""
    for dtype in reference.NUMPY_TYPES:
        for op in reference.ops_for(dtype):
            for count in (1001, 150_001)[: 2 if op in ("sum", "avg") else 1]:
                size = count * np.dtype(dtype).itemsize
                raw = np.random.default_rng(0).integers(
                    0, 2 if dtype == "bool" else 256, (comm.size, size), np.uint8
                )
                inputs = list(raw.view(dtype))
                reduction = {"op": op, "factor": 3} if op == "premul_sum" else {"op": op}
                wanted = np.empty_like(inputs[0])
                accl.reduce_local(inputs, wanted, **reduction)
                array = place.put(inputs[comm.rank])
                comm.all_reduce(array, **reduction)
                assert place.get(array).tobytes() == wanted.tobytes(), (dtype, op, count)


@gpu
def test_kernels_and_the_cpu_agree_bit_for_bit(in_layout):
    in_layout("5 threads")(compare_bits_with_the_cpu)


def use_odd_addresses(comm, place):
    for dtype in ("int8", "float16", "float32"):
        for count in (37, 100_003):
            start = 1 + comm.rank
            whole = place.full(count + 9, comm.rank + 1, dtype)
            comm.all_reduce(whole[start : start + count])
            wanted = np.full(count + 9, comm.rank + 1, dtype)
            wanted[start : start + count] = comm.size * (comm.size + 1) // 2
            place.check(whole, wanted)


@gpu
@pytest.mark.parametrize("name", ["5 threads", "threads on a mesh", "threads on bridged pairs"])
def test_ranks_may_be_aligned_differently(in_layout, name):
    in_layout(name)(use_odd_addresses)


def use_registered_arrays(comm, place):
    count, ranks = 300_001, comm.size
    data = np.random.default_rng(1).integers(0, 99, (ranks, ranks * count)).astype("float32")
    total, mine = data.sum(0), slice(comm.rank * count, (comm.rank + 1) * count)
    pool = place.full(2 * ranks * count + 8, 0)
    array = pool[comm.rank % 2 :][: ranks * count]
    out = pool[ranks * count + 4 :][: ranks * count]
    # No rank, one rank alone, every rank, and one rank fewer. A mapping takes a call to arrive.
    for turn in range(6):
        if turn == (1 if comm.rank == 0 else 2):
            comm.register(pool)
        if turn == 5 and comm.rank == 1:
            comm.deregister(pool)
        array.set(data[comm.rank])
        comm.reduce_scatter(array, out[mine])
        comm.all_gather(out[mine], out)
        place.check(out, total)
        comm.all_reduce(array, "avg", out=out)
        place.check(out, total / np.float32(ranks))
        comm.all_reduce(array)
        place.check(array, total)


@gpu
@pytest.mark.parametrize("name", ["2 threads", "5 threads", "processes"])
def test_registered_arrays_give_the_same_results(in_layout, name):
    in_layout(name)(use_registered_arrays)


def register_badly(comm, place):
    array = place.full(8, 1)
    with pytest.raises(accl.InvalidArgumentError, match="not contiguous"):
        comm.register(array[::2])
    with pytest.raises(accl.InvalidArgumentError, match="is a list"):
        comm.register([1.0])
    comm.register(array)
    comm.deregister(array)
    with pytest.raises(accl.InvalidArgumentError, match="not registered"):
        comm.deregister(array)


def test_a_bad_registration_names_its_cause(in_layout):
    in_layout("2 threads", "cpu")(register_badly)


def leave_out_a_gpu(comm, place, left_out):
    rest = comm.split(None if comm.rank == left_out else 0, name="rest")
    if rest is not None:
        cases.all_reduce(cases.Trial(rest, place, 0, 1 << 20, "float32", "sum"))
        rest.close()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize(("left_out", "chosen"), [(1, "ntrees"), (2, "trees inside islands")])
def test_a_sub_group_keeps_its_gpus_of_the_file(in_layout, device, left_out, chosen):
    _, log = in_layout("threads on a mesh", device, ACCL_ALGO="ntrees")(leave_out_a_gpu, left_out)
    assert re.search(rf"all_reduce from \d+ bytes uses .*{chosen}", log), log
