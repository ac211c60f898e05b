"""Kinds of arrays, and their layouts."""

import array as array_module
import time
from pathlib import Path

import numpy as np
import pytest

import accl
from places import DEVICES, Exported, Place, failure_of, world

SHAPE = (6, 10)
# Each takes a flat buffer of bytes to a float32 view of SHAPE, in NumPy or in CuPy.
LAYOUTS = [
    lambda raw: raw[:240].view("float32").reshape(SHAPE),
    lambda raw: raw[:720].view("float32")[::3].reshape(SHAPE),
    lambda raw: raw[:240].view("float32").reshape(10, 6).T,
    lambda raw: raw[:960].view("float32").reshape(12, 20)[::-2, 3:13],
    lambda raw: raw[1:241].view("float32").reshape(SHAPE),
    lambda raw: raw[3:483].view("float32").reshape(6, 20)[:, ::2],
]


def contribution(rank):
    return np.arange(60, dtype="float32").reshape(SHAPE) * (rank + 1)


def laid_out(layout, values):
    raw = np.full(1000, 0xAB, np.uint8)
    layout(raw)[...] = values
    return raw


def reduce_in_every_layout(me, device):
    comm, place = world(me), Place(device)
    total = sum(map(contribution, range(me.size)))
    for turn in range(len(LAYOUTS)):
        layout, other = (LAYOUTS[(turn + me.rank + step) % len(LAYOUTS)] for step in (0, 2))
        raw, out = place.put(laid_out(layout, contribution(me.rank))), place.put(laid_out(other, 0))
        comm.all_reduce(layout(raw), out=other(out))
        place.check(raw, laid_out(layout, contribution(me.rank)))
        place.check(out, laid_out(other, total))

        comm.all_reduce(layout(raw), async_op=True).wait()
        place.check(raw, laid_out(layout, total))

        raw = place.put(laid_out(layout, contribution(me.rank)))
        comm.all_to_all(layout(raw), async_op=True)  # Dropped: synchronize() must deliver it.
        comm.synchronize()
        blocks = [np.split(contribution(rank), me.size)[me.rank] for rank in range(me.size)]
        place.check(raw, laid_out(layout, np.concatenate(blocks)))


@pytest.mark.parametrize("device", DEVICES)
def test_ranks_may_differ_in_layout_and_gaps_are_untouched(shared_ranks, device):
    shared_ranks(2).run(reduce_in_every_layout, device)


class ExportedUnversioned(Exported):
    def __init__(self, tensor):
        super().__init__(tensor)
        self.__dlpack__ = lambda stream=None: tensor.__dlpack__(stream=stream)


def reduce_through_dlpack(me, device):
    place = Place(device)
    total = sum(map(contribution, range(me.size)))
    for export in (Exported, ExportedUnversioned):
        for layout in LAYOUTS[:3]:
            raw = place.put(laid_out(layout, contribution(me.rank)))
            world(me).all_reduce(export(layout(raw)))
            place.check(raw, laid_out(layout, total))


@pytest.mark.parametrize("device", DEVICES)
def test_dlpack_tensors(shared_ranks, device):
    shared_ranks(2).run(reduce_through_dlpack, device)


def reduce_torch_tensors(me, device):
    import torch

    comm = world(me)
    values = torch.tensor([[1.0, 2, 4], [8, 16, 32]])
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        for wrap in (lambda tensor: tensor, Exported):
            if wrap is Exported and device == "cuda" and dtype.itemsize < 4:
                continue  # CuPy would make the strided copy, and it lacks these types.
            tensor = values.to(dtype).to(device, copy=True)
            comm.all_reduce(wrap(tensor))
            comm.all_reduce(wrap(tensor[:, 1]))
            assert tensor.cpu().float().tolist() == [[2, 8, 8], [16, 64, 64]]

    parameter = torch.nn.Parameter((values * (me.rank + 1)).to(device).t())
    comm.broadcast(parameter, root=1)
    assert torch.equal(parameter.cpu(), values.t() * 2)

    freed = torch.ones(8, device=device)[4:]
    freed.untyped_storage().resize_(0)
    for message, tensor in {
        "no memory of its own": freed,
        "share memory": torch.ones(1, device=device).expand(4),
        "not a dense": torch.ones(4).to_sparse(),
        "meta": torch.ones(4, device="meta"),
    }.items():
        with pytest.raises(accl.InvalidArgumentError, match=message):
            comm.all_reduce(tensor)


@pytest.mark.parametrize("device", DEVICES)
def test_torch_tensors(shared_ranks, device):
    pytest.importorskip("torch")
    shared_ranks(2).run(reduce_torch_tensors, device)


def use_lazy_views(me, device):
    import torch

    comm = world(me)
    values = torch.tensor([1 + 2j, 3 - 4j], device=device)
    for view in (lambda x: x.conj(), lambda x: x.conj().imag, lambda x: x[:1].conj().imag):
        memory = values * (me.rank + 1)
        comm.all_reduce(view(memory))
        assert view(memory).tolist() == view(values * 3).tolist()

        # Lazy on one rank alone, and made in a mode that has ended.
        with torch.inference_mode():
            tensor = view(values * (me.rank + 1))
            tensor = tensor.clone() if me.rank else tensor
            outputs = [view(values * 0) for _ in range(2)]
        comm.all_gather(tensor, outputs, async_op=True).wait()
        assert [out.tolist() for out in outputs] == [view(values * n).tolist() for n in (1, 2)]


@pytest.mark.parametrize("device", DEVICES)
def test_lazily_conjugated_and_negated_tensors(shared_ranks, device):
    pytest.importorskip("torch")
    shared_ranks(2).run(use_lazy_views, device)


def read_on_an_unknown_stream(me):
    place = Place("cuda")
    array = place.full(1000, me.rank + 1)
    world(me).all_reduce(array)
    world(me).synchronize()
    with place.cupy.cuda.Stream(non_blocking=True):
        time.sleep(0.3 * me.rank)
        world(me).all_reduce(Exported(array))
        place.check(array, np.full(1000, 6, "float32"))


@pytest.mark.gpu
def test_a_dlpack_tensor_is_ready_for_any_stream(shared_ranks):
    shared_ranks(2).run(read_on_an_unknown_stream)


def use_odd_arrays(me):
    comm = world(me)
    scalar = np.array(me.rank + 1.0)
    comm.all_reduce(scalar)
    assert scalar == 3

    numbers = array_module.array("i", [me.rank, 5])
    comm.all_reduce(numbers)
    assert list(numbers) == [1, 10]

    text = b"hello" if me.rank == 0 else bytearray(5)
    comm.broadcast(text)
    assert text == b"hello"

    out = np.zeros(4, "complex128")
    comm.all_reduce(np.broadcast_to(np.complex128(1 + 2j), 2), out=out[::2])
    assert out.tolist() == [2 + 4j, 0, 2 + 4j, 0]


def test_scalars_buffers_and_read_only_inputs(shared_ranks):
    shared_ranks(2).run(use_odd_arrays)


def mix_devices(me):
    place = Place("cuda")
    return failure_of(lambda: world(me).all_reduce(place.full(4, 1), out=np.zeros(4, "float32")))


@pytest.mark.gpu
def test_host_and_cuda_arrays_in_one_call_are_an_error(shared_ranks):
    for failure in shared_ranks(2).run(mix_devices):
        assert failure.kind is accl.InvalidArgumentError


def reduce_over_two_billion(me, device):
    place, count = Place(device), 2**31 + 1001
    array = (place.cupy if place.on_gpu else np).full(count, me.rank + 1, "int16")
    array[-1] = 100
    world(me).all_reduce(array)
    return int(array[:-1].min()), int(array[:-1].max()), int(array[-1])


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_more_than_2_31_elements_and_4_gib(shared_ranks, device):
    if device == "cpu" and available_gib() < 9:
        pytest.skip("needs 9 GiB of free memory")
    assert shared_ranks(2).run(reduce_over_two_billion, device, timeout=600) == [(3, 3, 200)] * 2


def available_gib():
    fields = Path("/proc/meminfo").read_text().split()
    return int(fields[fields.index("MemAvailable:") + 1]) / 2**20
