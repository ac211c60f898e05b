"""Starting, restarting, dying and exiting. Each test here needs processes of its own."""

import os
import signal
import threading
import time
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import accl
from ranks import Ranks
from torch_ranks import LOOPBACK, TIMEOUT, fails, join, same, sample

LARGE = 3_000_000


def start(me, path, rank=None, size=None, backend="accl", timeout=TIMEOUT):
    # A FileStore that is never dropped keeps its keys, as torchrun's store does.
    store = me.state.setdefault(path, dist.FileStore(str(path)))
    rank = me.rank if rank is None else rank
    dist.init_process_group(backend, None, timeout, size or me.size, rank, store)


def add_and_leave(me):
    tensor = sample(me.rank)
    dist.all_reduce(tensor)
    same(tensor, sum(map(sample, range(me.size))))
    dist.destroy_process_group()


def restart_often(me, path):
    for turn in range(12):
        time.sleep(0.4 * (turn == me.rank))  # Each rank is late once.
        start(me, path)
        add_and_leave(me)


def test_same_store_serves_one_group_after_another(shared_ranks, tmp_path):
    shared_ranks(2, **LOOPBACK).run(restart_often, tmp_path / "store")


def start_after_failed_attempts(me, path):
    for alone in range(me.size):
        if me.rank == alone:
            with fails(f"rank {1 - alone}"):
                start(me, path, timeout=timedelta(seconds=0.3))
            dist.distributed_c10d._world.group_count = 0  # As in a new process.
            me.state[path].set(f"turn {alone}", "over")
        else:
            me.state.setdefault(path, dist.FileStore(str(path))).wait([f"turn {alone}"])
    time.sleep(0.2 * (me.rank == 0))  # Rank 1 finds only what the failed attempts left.
    start(me, path)
    add_and_leave(me)


def test_keys_of_failed_attempts_do_no_harm(shared_ranks, tmp_path):
    shared_ranks(2, **LOOPBACK).run(start_after_failed_attempts, tmp_path / "store")


def start_wrongly(me, path, ranks, sizes, pattern):
    with fails(pattern):
        start(me, path, ranks[me.rank], sizes[me.rank])
    dist.distributed_c10d._world.group_count = 0


@pytest.mark.parametrize(
    ("ranks", "sizes", "pattern"),
    [([0, 0], [2, 2], "two processes .* rank 0"), ([0, 1], [3, 2], r"3.*2|2.*3")],
)
def test_wrong_ranks_are_an_error_at_start_up(shared_ranks, tmp_path, ranks, sizes, pattern):
    shared_ranks(2, **LOOPBACK).run(start_wrongly, tmp_path / "store", ranks, sizes, pattern)


def test_one_rank_twice_is_an_error(tmp_path):
    with Ranks(3, LOOPBACK) as ranks:
        ranks.run(start_wrongly, tmp_path / "store", [0, 1, 1], [3, 3, 3], "rank 1")


def start_on_a_bad_machine(me, path):
    with mock.patch.dict(os.environ, ACCL_TOPO_FILE=str(path.with_name("missing.xml"))):
        with pytest.raises(accl.InvalidArgumentError, match=r"ACCL_TOPO_FILE.*missing\.xml"):
            start(me, path)
        dist.distributed_c10d._world.group_count = 0


def test_topology_file_is_read_when_a_group_is_made(shared_ranks, tmp_path):
    shared_ranks(2, **LOOPBACK).run(start_on_a_bad_machine, tmp_path / "store")


def name_group(me, path, backend):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        start(me, path, backend=backend)
        name = dist.group.WORLD.name()
        add_and_leave(me)
    return name


# Newer releases of torch name a pair after its GPU half.
@pytest.mark.parametrize(
    ("backend", "names"),
    [("cpu:gloo", ["gloo"]), ("cpu:gloo,cuda:accl", ["gloo", "custom"]), ("cpu:accl", ["custom"])],
)
def test_groups_keep_their_names(shared_ranks, tmp_path, backend, names):
    first, second = shared_ranks(2, **LOOPBACK).run(name_group, tmp_path / "store", backend)
    assert first == second and first in names


def interrupt_a_wait(me, path, async_op):
    start(me, path, timeout=timedelta(minutes=10))
    dist.barrier()
    if me.rank == 0:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            work = dist.all_reduce(torch.ones(3), async_op=async_op)
            work.wait()
    else:
        with fails("rank 0"):
            dist.recv(torch.ones(3), 0)
    dist.destroy_process_group()


@pytest.mark.parametrize("async_op", [False, True])
def test_ctrl_c_ends_a_wait(shared_ranks, tmp_path, async_op):
    shared_ranks(2, **LOOPBACK).run(interrupt_a_wait, tmp_path / "store", async_op, timeout=30)


def add_ones(me, kind):
    tensor = join(me, kind).put(torch.ones(3))
    dist.all_reduce(tensor)
    return tensor.tolist()


def fork_workers(me):
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)
    me.state["loader"] = loader
    return [int(item) for item in loader]


def test_killed_rank_is_named_though_its_workers_live():
    with Ranks(3, LOOPBACK) as ranks:
        ranks.run(add_ones, "cpu")
        assert ranks.run(fork_workers) == [[0, 1, 2, 3]] * 3
        assert ranks.run(add_ones, "cpu") == [[3, 3, 3]] * 3
        ranks.start(add_ones, "cpu", on=[0, 1])
        ranks.signal(2, signal.SIGKILL)
        for outcome in ranks.collect([0, 1], timeout=10):
            assert outcome.error_type == "DistBackendError", outcome
            assert "rank 2" in outcome.error
        for outcome in ranks.exit([0, 1], timeout=20):
            assert outcome.exit_code == 0, outcome


@pytest.mark.gpu
def test_failed_cuda_call_ends_the_process():
    with Ranks(2, LOOPBACK) as ranks:
        assert ranks.run(add_ones, "cuda", timeout=60) == [[2, 2, 2]] * 2
        ranks.start(add_ones, "cuda", on=[0])
        time.sleep(1)  # Until the call is on the stream.
        ranks.signal(1, signal.SIGKILL)
        (outcome,) = ranks.collect([0], timeout=10)
        assert outcome.exit_code == 1, outcome
        assert "rank 1" in outcome.stderr and "ending the process" in outcome.stderr, outcome


def leave_calls_pending(me, kind):
    rank = join(me, kind)
    tensor = rank.put(sample(me.rank, LARGE))
    if me.rank == 1:
        time.sleep(0.5)
        dist.all_reduce(tensor)
        same(tensor, sample(0, LARGE) + sample(1, LARGE))
        return
    me.state["never matched"] = dist.irecv(torch.ones(1), 1)
    future = dist.all_reduce(tensor, async_op=True).get_future()
    me.state["future"] = future.then(lambda _: print("the callback ran"))


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_script_that_just_exits_pays_what_it_owes(kind):
    with Ranks(2, LOOPBACK) as ranks:
        ranks.run(add_ones, kind, timeout=60)
        ranks.start(leave_calls_pending, kind)
        (started,) = ranks.collect([0], timeout=30)
        assert started.ok, started
        (first,) = ranks.exit([0], timeout=30)
        (summed,) = ranks.collect([1], timeout=30)
        assert summed.ok, summed
        (second,) = ranks.exit([1], timeout=30)
        assert (first.exit_code, second.exit_code) == (0, 0), f"{first}\n{second}"
        assert "the callback ran" in started.stderr + first.stderr
        assert first.stderr.replace("the callback ran\n", "") + second.stderr == ""
