"""The calls that programs from mpi4py need: objects, probes, wildcards, and waits for several."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import accl
from message_cases import CASES, run_cases, split_by_host
from places import failure_of, world
from ranks import Ranks


@pytest.mark.parametrize("case", CASES)
def test_on_one_host(shared_ranks, case):
    shared_ranks(3).run(run_cases, case)


def test_one_host_is_one_group(shared_ranks):
    assert shared_ranks(3).run(split_by_host) == [((0, 0, 0), [2, 1, 0])] * 3


def ones(*counts):
    return [np.ones(count) for count in counts]


# Words of every rank's error, and a call in which `odd` is true on rank 2 alone.
DISAGREEMENTS = {
    "list order": ("list of 2", lambda c, odd: c.all_reduce(ones(4, 8)[:: 1 - 2 * odd])),
    "list length": ("list of 3", lambda c, odd: c.all_reduce(ones(4, 8, *[0] * odd))),
    "units": ("datetime64[ms]", lambda c, odd: c.broadcast(np.zeros(2, f"M8[{'m' * odd}s]"))),
    "bytes for text": ("|S1", lambda c, odd: c.broadcast(np.zeros(2, "u1" if odd else "S1"))),
    "scan op": ("with op max", lambda c, odd: c.scan(np.ones(2), "max" if odd else "sum")),
    "scan count": ("3 elements", lambda c, odd: c.scan(np.ones(2 + odd))),
    "scalar op": ("with op max", lambda c, odd: c.all_reduce(1, "max" if odd else "sum")),
    "object root": ("root 1", lambda c, odd: c.broadcast_object(1, odd)),
    "no pickle": ("be pickled", lambda c, odd: c.all_gather_object((lambda: 0) if odd else 0)),
}


def disagree(me, name):
    with accl.Communicator.from_env(timeout=30) as comm:
        comm.barrier()
        return failure_of(lambda: DISAGREEMENTS[name][1](comm, int(me.rank == 2))).message


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_ranks_that_disagree_are_told_how(shared_ranks, name):
    for message in shared_ranks(3).run(disagree, name):
        assert DISAGREEMENTS[name][0] in message


MISFITS = {
    "4 elements of int64 with tag 3, rank . .* at most 3 elements": lambda c: c.recv(
        np.zeros(3, int), tag=3, partial=True
    ),
    "expected 5 elements of int64 with any tag": lambda c: c.recv(np.zeros(5, int), tag=None),
    "expected an object": lambda c: c.recv_object(),
    "expected any number of elements of float64": lambda c: c.recv_array(dtype=float),
    "expected 4 elements of non-numeric type": lambda c: c.recv(np.zeros(4, "M8[s]"), tag=3),
}


def receive_misfits(me):
    for pattern, receive in MISFITS.items():
        with world(me).split(me.rank) as alone:
            alone.send(np.arange(4), 0, 3)
            with pytest.raises(accl.MismatchError, match=pattern):
                receive(alone)


def test_a_message_that_does_not_fit_is_an_error(shared_ranks):
    shared_ranks(3).run(receive_misfits)


def pass_over_a_receive(me):
    with accl.Communicator.from_env(timeout=30) as comm:
        if me.rank == 1:
            for number in range(30):
                time.sleep(0.04)
                comm.send_object(number, 0)
        if me.rank == 0:
            idle = comm.recv_object(2, async_op=True, timeout=0.6)
            for _ in range(30):
                assert accl.wait_any([idle, comm.recv_object(1, async_op=True)]) == 1
            return failure_of(lambda: accl.wait_any([idle])).kind
        return failure_of(lambda: comm.recv_object(0)).kind


def test_a_receive_times_out_only_if_wait_any_stands_still(shared_ranks):
    assert shared_ranks(3).run(pass_over_a_receive)[0] is accl.TimedOutError


def wait_across_threads(me):
    with ThreadPoolExecutor(1) as pool:
        ours = world(me)
        theirs = pool.submit(accl.Communicator.from_env).result()  # It has another engine.
        with theirs:
            if me.rank == 1:
                time.sleep(0.05)
                theirs.send_object("news", 0)
            if me.rank == 0:
                works = [comm.recv_object(1, async_op=True) for comm in (ours, theirs)]
                assert accl.wait_any(works) == 1 and works[0].cancel()
            ours.barrier()


def test_wait_any_takes_calls_of_groups_that_other_threads_made(shared_ranks):
    shared_ranks(3).run(wait_across_threads)


def probe_a_rank_that_dies(me):
    def poll():
        while not comm.iprobe(1):
            pass

    comm = accl.Communicator.from_env()
    comm.barrier()
    if me.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return failure_of(poll if me.rank == 0 else comm.probe).kind


def test_probes_end_when_a_rank_dies():
    with Ranks(3) as ranks:
        outcomes = ranks.attempt(probe_a_rank_that_dies, timeout=30)
    assert [outcome.value for outcome in outcomes[::2]] == [accl.PeerLostError] * 2
