"""What a job gets under `accl run`, for each way of asking torch for a group."""

import os
import sys
import time
import warnings
from datetime import timedelta
from importlib.metadata import entry_points
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import accl
from ranks import Ranks

TIMEOUT = timedelta(seconds=20)
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
BOTH = "cpu:gloo,cuda:nccl"


@pytest.fixture(scope="module")
def pool(adapter):
    started = []
    yield started
    for ranks in started:
        ranks.close()


@pytest.fixture
def run(pool, tmp_path):
    """Calls `function(me, start, ...)` on three ranks, which are replaced if it fails."""
    if pool and not pool[0].sound:
        pool.pop().close()
    if not pool:
        env = {"NCCL_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"}
        pool.append(Ranks(3, env, lambda rank: [sys.executable, "-m", "accl", "run"]))
    return lambda function, *args: pool[0].run(call, function, tmp_path / "store", args, timeout=60)


def call(me, function, path, args):
    def start(backend, **options):
        store = dist.FileStore(str(path))
        dist.init_process_group(backend, store=store, rank=me.rank, world_size=me.size, **options)

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        result = function(me, start, *args)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    return result


def carrier(group=None, device=CPU):
    """The name of what really moves the group's tensors, once it has added some."""
    group = group or dist.group.WORLD
    total = torch.tensor([dist.get_rank() + 1.0], device=device)
    dist.all_reduce(total, group=group)
    assert total.item() == sum(rank + 1 for rank in dist.get_process_group_ranks(group))
    return group._get_backend(device).name()


def pass_round(me, start):
    start("gloo")
    received = torch.zeros(1)
    send, receive = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, torch.tensor([me.rank + 1.0]), (me.rank + 1) % me.size),
            dist.P2POp(dist.irecv, received, (me.rank - 1) % me.size),
        ]
    )
    receive.wait()
    send.wait()
    return received.item()


def test_a_batch_in_a_gloo_group_gives_a_work_for_each_transfer(run):
    assert run(pass_round) == [3, 1, 2]


def move_bytes(me, start):
    start("gloo")
    flags = torch.tensor([True, False]) if me.rank == 0 else torch.full((2,), 7, dtype=torch.uint8)
    dist.broadcast(flags, 0)
    assert flags.tolist() == [1, 0]

    dtype = (torch.float32, torch.int32, torch.uint8)[me.rank]

    def number(value):
        return torch.tensor([float(value)]).view(dtype)

    def values(tensors):
        return torch.cat(tensors).view(torch.float32).tolist()

    outputs = [number(9) for _ in range(3)]
    dist.all_gather(outputs, number(me.rank))
    assert values(outputs) == [0, 1, 2]
    dist.gather(number(me.rank + 3), outputs if me.rank == 1 else None, 1)
    dist.scatter(own := number(9), outputs if me.rank == 1 else None, 1)
    assert values([own]) == [me.rank + 3]
    dist.all_to_all_single(whole := torch.cat(outputs), torch.cat([own] * 3))
    assert values([whole]) == [3, 4, 5]


def test_a_gloo_group_moves_bytes_whatever_their_type(run):
    run(move_bytes)


def mix_types(me, start, backend, call):
    start(backend)
    group = dist.new_group()
    dist.barrier()
    tensor = torch.ones(2, dtype=torch.float32 if me.rank else torch.int32)
    with pytest.raises(dist.DistBackendError, match=r"int32.*float32|float32.*int32"):
        dist.broadcast(tensor, 0, group) if call == "broadcast" else dist.all_reduce(
            tensor, group=group
        )


@pytest.mark.parametrize(("backend", "call"), [("accl", "broadcast"), ("gloo", "all_reduce")])
def test_types_must_agree_in_other_groups_and_in_reductions(run, backend, call):
    run(mix_types, backend, call)


def ask_for(me, start, backend):
    start(backend)
    inherited = dist.new_group()
    assert dist.get_backend(inherited) == dist.get_backend()
    assert dist.get_backend_config() == str(dist.BackendConfig(dist.get_backend()))
    return dist.get_backend(), carrier(), carrier(inherited)


@pytest.mark.parametrize(
    "backend", ["nccl", "GLOO", None, BOTH, "cuda:nccl,cpu:gloo", "cpu:gloo", "accl"]
)
def test_group_gets_accl_and_keeps_its_name(run, backend):
    assert run(ask_for, backend) == [((backend or "undefined").lower(), "accl", "accl")] * 3


def ask_for_other_nccl(me, start, backend):
    start(backend)
    assert (dist.get_backend(), carrier(), carrier(dist.new_group())) == (backend, "accl", "accl")
    cuda = dist.group.WORLD._get_backend(CUDA)
    assert cuda.name() == "accl"
    assert cuda.supports_coalescing  # As NCCL does, and Gloo does not.


# Newer releases list theirs. In a pair, any release takes any name.
LISTED = entry_points(group="torch.distributed.backends").names
OTHER_NCCLS = sorted(name for name in LISTED if name.startswith("nccl") and name != "nccl")


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:nccl2", *OTHER_NCCLS])
def test_torchs_other_nccl_backends_get_accl(run, backend):
    run(ask_for_other_nccl, backend)


def make_subgroups(me, start):
    start("nccl", timeout=TIMEOUT)
    for backend in ("gloo", "nccl", BOTH):
        group = dist.new_group([0, 2], backend=backend, pg_options=dist.ProcessGroupGloo._Options())
        if me.rank == 1:
            assert group == dist.GroupMember.NON_GROUP_MEMBER
        else:
            assert (dist.get_backend(group), carrier(group)) == (backend, "accl")
            dist.destroy_process_group(group)
    overrides = {"rows": "gloo", "columns": "nccl"}
    mesh = init_device_mesh("cpu", (3, 1), mesh_dim_names=(*overrides,), backend_override=overrides)
    assert [carrier(group) for group in mesh.get_all_groups()] == ["accl"] * 2


def test_subgroups_and_meshes(run):
    run(make_subgroups)


def train(me, start, backend):
    start(backend)
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([[3.0 * me.rank]])).backward()
    return model.module.weight.grad.item()


@pytest.mark.parametrize("backend", ["nccl", "gloo", BOTH])
def test_ddp(run, backend):
    assert run(train, backend) == [3] * 3


def leave_the_switch(me, start, value):
    with mock.patch.dict(os.environ, ACCL_ENABLE=value):
        start("gloo")
        with pytest.raises(accl.InvalidArgumentError, match=r'too late.*"gloo"'):
            accl.enable()
        return carrier(), carrier(dist.new_group())


@pytest.mark.parametrize("value", ["", "0", "off"])
def test_with_the_switch_off_gloo_is_gloo(run, value):
    assert run(leave_the_switch, value) == [("gloo", "gloo")] * 3


def misspell_the_switch(me, start):
    with mock.patch.dict(os.environ, ACCL_ENABLE="please"):
        with pytest.raises(accl.InvalidArgumentError, match="ACCL_ENABLE=please"):
            start("gloo")
        dist.distributed_c10d._world.group_count = 0


def test_bad_value_is_an_error(run):
    run(misspell_the_switch)


def ask_for_another(me, start):
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers "fake")

    start("gloo")
    accl.enable()  # Not too late, since there is nothing left to do.
    return dist.new_group(backend="fake")._get_backend(CPU).name()


def test_other_backends_are_left_alone(run):
    assert run(ask_for_another) == ["fake"] * 3


def wait_outside_accl(me, group):
    """For rank 0. In a call of ACCL's, the others would count as held up and not as missing."""
    if me.rank == 0:
        group.get_group_store().set("over", "")
    group.get_group_store().wait(["over"])


def monitor(me, start):
    start("nccl", timeout=TIMEOUT)
    group = dist.new_group(backend="gloo", timeout=timedelta(days=10000))  # As Lightning does.
    time.sleep(1.5 * (me.rank == 0))  # Only rank 0 keeps time.
    dist.monitored_barrier(group, timedelta(seconds=1))
    dist.barrier()
    if me.rank == 0:
        with pytest.raises(RuntimeError, match=r"ranks 1-2 did not make this call"):
            dist.monitored_barrier(group, timedelta(seconds=0.2), wait_all_ranks=True)
    wait_outside_accl(me, group)


def test_monitored_barrier_names_the_missing(run):
    run(monitor)


def shorten_the_timeout(me, start):
    start("nccl", timeout=TIMEOUT)
    group = dist.new_group(timeout=timedelta(hours=1))
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), group)
    dist.barrier()
    if me.rank == 0:
        with pytest.raises(dist.DistBackendError, match="ranks 1-2"):
            dist.all_reduce(torch.ones(1), group=group)
    wait_outside_accl(me, group)


def test_timeouts_can_be_changed_and_errors_are_not_hidden(run):
    run(shorten_the_timeout)


def use_halves_in_any_order(me, start):
    start(BOTH, timeout=TIMEOUT)
    world = dist.group.WORLD
    for group in (world, world.split_group([0, 1, 2], TIMEOUT, None, "split", "all")):
        # ACCL's CUDA half takes CPU tensors too, which lets this run with no GPU.
        host, gpu = group._get_backend(CPU), group._get_backend(CUDA)
        calls = [(host, torch.ones(2)), (gpu, torch.ones(5))]
        order = calls[:: -1 if me.rank else 1]
        for work in [half.allreduce([tensor]) for half, tensor in order]:
            work.wait()
        assert [tensor.tolist() for _, tensor in calls] == [[3] * 2, [3] * 5]


def test_gloo_and_nccl_halves_stay_independent(run):
    run(use_halves_in_any_order)


def save_while_training(me, start, folder, device):
    import torch.distributed.checkpoint as checkpoint

    start(BOTH, timeout=TIMEOUT)
    group = None if device == CUDA else dist.new_group(backend="gloo")
    state = {f"weight {me.rank}": torch.full((1000,), me.rank)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        saving = checkpoint.async_save(state, checkpoint_id=folder, process_group=group)
        assert {carrier(device=device) for _ in range(50)} == {"accl"}
        saving.result()
        loaded = {f"weight {rank}": torch.full((1000,), -1) for rank in range(me.size)}
        checkpoint.load(loaded, checkpoint_id=folder, process_group=group)
    assert [tensor.unique().item() for tensor in loaded.values()] == [0, 1, 2]


@pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=str)
def test_checkpoint_is_saved_on_another_thread(run, tmp_path, device):
    run(save_while_training, tmp_path / "checkpoint", device)


def use_nccl_options(me, start, backend, device_id):
    torch.cuda.set_device(CUDA)
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    start(backend, pg_options=options, device_id=device_id, timeout=TIMEOUT)
    names = ("rows", "columns")
    overrides = {"rows": options, "columns": ("nccl", options)}
    groups = [
        dist.group.WORLD,
        dist.new_group([0, 2], backend="nccl", pg_options=options),
        dist.new_group([1, 2], backend="gloo"),
        *init_device_mesh("cuda", (3, 1), mesh_dim_names=names).get_all_groups(),
        *init_device_mesh(
            "cuda", (3, 1), mesh_dim_names=names, backend_override=overrides
        ).get_all_groups(),
    ]
    if device_id:
        groups.append(dist.split_group(split_ranks=[[0, 1], [2]], pg_options=options))
    joined = [group for group in groups if group != dist.GroupMember.NON_GROUP_MEMBER]
    assert {carrier(group, CUDA) for group in joined} == {"accl"}


@pytest.mark.gpu
@pytest.mark.parametrize("device_id", [None, CUDA], ids=["lazy", "bound"])
@pytest.mark.parametrize("backend", ["nccl", BOTH, None])
def test_cuda_groups_with_nccl_options(run, backend, device_id):
    run(use_nccl_options, backend, device_id)


def meet_with_a_stream_waiting(me, start):
    start("nccl", device_id=CUDA, timeout=TIMEOUT)
    gloo = dist.new_group(backend="gloo", timeout=TIMEOUT)
    carrier(device=CUDA)
    total = torch.ones(1, device=CUDA)
    steps = [lambda: dist.all_reduce(total), lambda: dist.barrier(gloo)]
    for step in steps[:: -1 if me.rank else 1]:
        step()
    return total.item()


@pytest.mark.gpu
def test_gloo_barrier_does_not_wait_for_other_groups_streams(run):
    assert run(meet_with_a_stream_waiting) == [3] * 3
