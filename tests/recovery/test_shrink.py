"""Survivors of real kills, freezes and cuts go on in the same processes."""

import os
import random
import signal
import threading
import time

import numpy as np
import pytest

import accl
from places import DEVICES, Place
from ranks import Ranks

PROMPTLY = 40
COUNT = 300_000  # Several slices.
TRANSPORTS = ["auto", "tcp"]


def start(size, transport="auto", device="cpu", timeout=None, prefix=None, **env):
    ranks = Ranks(size, {"ACCL_TRANSPORT": transport, "NCCL_SOCKET_IFNAME": "lo", **env}, prefix)
    try:
        ranks.run(join, device, timeout)
    except BaseException:
        ranks.close()
        raise
    return ranks


def join(me, device, timeout):
    me.state["place"] = Place(device)
    me.state["comm"] = accl.Communicator.from_env(timeout=timeout)
    me.state["members"] = list(range(me.size))
    add_up(me)
    me.state["comm"].barrier()


def add_up(me, timeout=None):
    comm, place = me.state["comm"], me.state["place"]
    array = place.full(COUNT, 1 << me.rank)
    comm.all_reduce(array, timeout=timeout)
    comm.synchronize()
    place.check(array, np.full(COUNT, sum(1 << rank for rank in me.state["members"]), "float32"))


def blamed(me, timeout=None):
    with pytest.raises(accl.Error) as caught:
        add_up(me, timeout)
    return type(caught.value), caught.value.ranks


def shrink(me, *arguments, **options):
    with me.state["comm"] as old:
        new = me.state["comm"] = old.shrink(*arguments, **options)
    me.state["members"] = [me.state["members"][rank] for rank in new.parent_ranks]
    assert me.state["members"][new.rank] == me.rank
    return me.state["members"]


def recover(me, *arguments, **options):
    members = shrink(me, *arguments, **options)
    add_up(me)
    me.state["comm"].barrier()
    return members


def refusal(me, *arguments, **options):
    with pytest.raises(accl.Error) as caught:
        me.state["comm"].shrink(*arguments, **options)
    return type(caught.value), caught.value.ranks, str(caught.value)


def on(ranks, chosen, function, *arguments, **options):
    """The value that all the chosen ranks return."""
    first, *others = ranks.run(function, *arguments, on=chosen, timeout=PROMPTLY, **options)
    assert others == [first] * len(others)
    return first


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_survivors_go_on_after_each_death_of_rank_0(transport, device):
    with start(4, transport, device) as ranks:
        ranks.signal(0, signal.SIGKILL)
        assert on(ranks, [1, 2, 3], blamed) == (accl.PeerLostError, (0,))
        assert on(ranks, [1, 2, 3], recover) == [1, 2, 3]
        ranks.signal(1, signal.SIGKILL)
        assert on(ranks, [2, 3], blamed) == (accl.PeerLostError, (0,))
        assert on(ranks, [2, 3], recover, [0]) == [2, 3]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transport", ["auto", pytest.param("tcp", marks=pytest.mark.slow)])
def test_a_frozen_rank_is_left_out_and_told_when_it_wakes(transport, device):
    with start(3, transport, device) as ranks:
        ranks.signal(0, signal.SIGSTOP)
        if device == "cuda":  # So that the survivors' streams hold a call that has failed.
            assert on(ranks, [1, 2], blamed, 1) == (accl.TimedOutError, (0,))
        assert on(ranks, [1, 2], recover, patience=1) == [1, 2]
        ranks.signal(0, signal.SIGCONT)
        on(ranks, [0], blamed)
        for form in ({"min_size": 1}, {"exclude": [1, 2]}):
            kind, culprits, message = on(ranks, [0], refusal, **form)
            assert (kind, culprits) == (accl.AbortedError, (0,))
            assert "was left out when ranks 1-2 shrank" in message
        on(ranks, [1, 2], add_up)


@pytest.mark.slow
def test_a_rank_that_wakes_after_the_others_have_gone_does_not_go_on_alone():
    with start(3) as ranks:
        ranks.signal(0, signal.SIGSTOP)
        time.sleep(1.2)
        for rank in (1, 2):  # It cannot tell this from their having finished the job.
            ranks.signal(rank, signal.SIGKILL)
        ranks.collect([1, 2])
        ranks.signal(0, signal.SIGCONT)
        kind, culprits, message = on(ranks, [0], refusal)
        assert (kind, culprits) == (accl.PeerLostError, (1, 2))
        assert "min_size" in message
        assert on(ranks, [0], recover, min_size=1) == [0]


def test_the_last_rank_of_a_host_needs_no_majority():
    with start(2) as ranks:
        ranks.signal(0, signal.SIGKILL)
        assert on(ranks, [1], recover) == [1]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_leader_dies_while_it_waits_for_a_rank_that_has_noticed_nothing(transport):
    with start(5, transport) as ranks:
        ranks.signal(3, signal.SIGKILL)
        ranks.start(recover, on=[0, 1, 2])
        time.sleep(0.3)
        ranks.signal(0, signal.SIGKILL)
        assert on(ranks, [4], recover) == [1, 2, 4]
        assert [outcome.value for outcome in ranks.collect([1, 2], PROMPTLY)] == [[1, 2, 4]] * 2


@pytest.mark.slow
def test_a_late_rank_is_awaited_unless_a_timeout_has_blamed_it():
    with start(3) as ranks:
        ranks.start(recover, on=[1, 2], patience=1)
        time.sleep(1.5)
        assert on(ranks, [0], recover) == [0, 1, 2]
        assert all(outcome.ok for outcome in ranks.collect([1, 2], PROMPTLY))

        assert on(ranks, [1, 2], blamed, 0.5) == (accl.TimedOutError, (0,))
        assert on(ranks, [1, 2], recover, patience=1) == [1, 2]
        assert on(ranks, [0], refusal)[:2] == (accl.AbortedError, (0,))


def refuse_own_list(me):
    return refusal(me, [3] if me.rank else [2, 3])[0]


@pytest.mark.slow
def test_lists_that_differ_or_miss_a_death_are_refused_and_no_list_then_works():
    with start(4) as ranks:
        ranks.signal(3, signal.SIGKILL)
        on(ranks, [0, 1, 2], blamed)
        assert on(ranks, [0, 1, 2], refusal, [])[:2] == (accl.PeerLostError, (3,))
        assert on(ranks, [0, 1], refuse_own_list) is accl.MismatchError
        assert on(ranks, [0, 1, 2], recover) == [0, 1, 2]


def use_parent_and_child(me):
    comm = me.state["comm"]
    for bad, cause in [
        ({"exclude": [3]}, "out of range"),
        ({"exclude": [me.rank]}, "must not make this call"),
        ({"exclude": [(me.rank + 1) % 3] * 2}, "twice"),
        ({"exclude": 1}, "list of ranks"),
        ({"min_size": 4}, "min_size must be"),
        ({"exclude": [], "min_size": 1}, "beside a list"),
    ]:
        with pytest.raises(accl.InvalidArgumentError, match=cause):
            comm.shrink(**bad)
    for gone in (0, 2, 0):
        if me.rank != gone:
            with comm.shrink([gone]) as child:
                assert child.parent_ranks == tuple(rank for rank in range(3) if rank != gone)
                child.barrier()
    add_up(me)


def interrupt_a_shrink(me):
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        me.state["comm"].shrink([2])


def differ(me):
    with pytest.raises(accl.MismatchError) as caught:
        me.state["comm"].all_reduce(np.zeros(5 if me.rank == 1 else 4))
    return caught.value.ranks


def test_a_list_leaves_a_sound_group_sound_and_no_list_renews_a_failed_one():
    with start(3) as ranks:
        on(ranks, [0], interrupt_a_shrink)
        on(ranks, range(3), use_parent_and_child)
        assert on(ranks, range(3), differ) == (1,)
        assert on(ranks, range(3), recover) == [0, 1, 2]


def work_until_left_with(me, size, delay, **options):
    """The loop that a program would have. With a `delay`, the rank dies that long into a shrink."""
    history = []
    while True:
        try:
            add_up(me)
            if me.state["comm"].size == size:
                me.state["comm"].barrier()
                return history
        except accl.Error:
            if delay is not None:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            history.append(shrink(me, **options))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SHRINK_SEEDS", 2))))
def test_a_second_death_at_any_moment_leaves_all_with_the_same_groups(seed):
    chance = random.Random(seed)
    first, second = chance.sample([0, 1, 2], 2)
    rest = sorted({*range(5)} - {first, second})
    with start(5, TRANSPORTS[seed % 2]) as ranks:
        ranks.start(work_until_left_with, 3, None, on=rest)
        ranks.start(work_until_left_with, 3, 10 ** chance.uniform(-3.5, -1), on=[second])
        ranks.signal(first, signal.SIGKILL)
        outcomes = ranks.collect(rest, PROMPTLY)
        assert all(outcome.ok for outcome in outcomes), "\n".join(map(str, outcomes))
        histories = [outcome.value for outcome in outcomes]
        assert histories == [histories[0]] * 3
        assert histories[0][-1] == rest


@pytest.mark.slow
def test_a_rank_that_freezes_just_after_it_has_agreed_holds_nobody_for_the_timeout():
    with start(4) as ranks:
        ranks.start(shrink_and_work, 3, on=[0, 1, 2])
        time.sleep(0.3)
        ranks.signal(1, signal.SIGSTOP)
        on(ranks, [3], shrink_and_work, 3)
        assert all(outcome.ok for outcome in ranks.collect([0, 2], PROMPTLY))


def shrink_and_work(me, size):
    shrink(me, patience=1)
    work_until_left_with(me, size, None, patience=1)
    assert me.state["members"] == [0, 2, 3]


@pytest.mark.slow
def test_only_one_side_of_a_cut_network_goes_on(hosts):
    network, layout = hosts(3), [0, 0, 1, 2, 2]
    env = {"NCCL_SOCKET_IFNAME": "eth0", "MASTER_ADDR": "198.18.0.1", "LOCAL_WORLD_SIZE": "1"}
    with start(5, prefix=lambda rank: network.prefix(layout[rank]), **env) as ranks:
        network.set_cut(0, True)
        ranks.start(refusal, on=[0, 1], patience=1)
        assert on(ranks, [2, 3, 4], recover, patience=1) == [2, 3, 4]
        assert [outcome.value[1] for outcome in ranks.collect([0, 1], PROMPTLY)] == [(2, 3, 4)] * 2


def join_anew(me, id, survivors):
    me.state["comm"].close()
    me.state["comm"] = accl.Communicator(id, survivors.index(me.rank), len(survivors))
    me.state["members"] = survivors
    add_up(me)


def make_id(me):
    return accl.unique_id()


@pytest.mark.parametrize("device", DEVICES)
def test_survivors_can_form_a_group_from_a_new_id(device):
    with start(3, device=device) as ranks:
        ranks.signal(0, signal.SIGKILL)
        on(ranks, [1, 2], blamed)
        on(ranks, [1, 2], join_anew, on(ranks, [1], make_id), [1, 2])
