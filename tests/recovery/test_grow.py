"""Groups take in real processes, some of which die, freeze or do not fit."""

import contextlib
import os
import random
import signal
import time
from pathlib import Path
from unittest import mock

import pytest

import accl
from places import DEVICES, Place
from ranks import Ranks, free_port
from resets import resetting

PROMPTLY = 40
COUNT = 300_000  # Several slices.
TRANSPORTS = ["auto", "tcp"]


@contextlib.contextmanager
def start(members, size, transport="auto", prefix=None, env=lambda rank: {}, timeout=None):
    """`size` processes, of which the first are the members of a group."""

    def environment(rank):
        return {"ACCL_TRANSPORT": transport, "NCCL_SOCKET_IFNAME": "lo", **env(rank)}

    with Ranks(size, environment, prefix) as ranks:
        ranks.run(found, new_id(ranks), members, timeout, on=range(members))
        yield ranks


def found(me, id, size, timeout):
    me.state["comm"] = accl.Communicator(id, me.rank, size, timeout=timeout)


def make_id(me):
    me.state["id"] = accl.unique_id()
    return me.state["id"]


def new_id(ranks, rank=0):
    return ranks.run(make_id, on=[rank])[0]


def add_up(me, name="comm", device="cpu"):
    """The processes that are in the group."""
    comm, place = me.state[name], Place(device)
    array = place.full(COUNT, 1 << me.rank)
    comm.all_reduce(array)
    comm.synchronize()
    (total,) = set(place.get(array).tolist())
    return [process for process in range(me.size) if int(total) >> process & 1]


def own_id(me):
    return me.state.get("id") if me.state["comm"].rank == 0 else None


def grow(me, count, id=None, **options):
    old = me.state["comm"]
    new = old.grow(count, id or own_id(me), **options)
    me.state.update(old=old, comm=new)
    assert (new.rank, new.size) == (old.rank, old.size + count)
    assert new.parent_ranks == tuple(range(old.size))
    return new.name


def join(me, id, **options):
    comm = me.state["comm"] = accl.Communicator.join(id, **options)
    return comm.rank, comm.size, len(comm.parent_ranks), comm.name


def await_newcomers(me, count, id=None):
    while me.state["comm"].count_newcomers(id or own_id(me)) != count:
        time.sleep(0.005)


def refusal(me, function, *arguments, **options):
    with pytest.raises(accl.Error) as caught:
        function(me, *arguments, **options)
    return type(caught.value), str(caught.value)


def on(ranks, chosen, function, *arguments, **options):
    """The value that all the chosen ranks return."""
    first, *others = ranks.run(function, *arguments, on=chosen, timeout=PROMPTLY, **options)
    assert others == [first] * len(others)
    return first


def values(ranks, chosen):
    outcomes = ranks.collect(chosen, PROMPTLY)
    assert all(outcome.ok for outcome in outcomes), "\n".join(map(str, outcomes))
    return [outcome.value for outcome in outcomes]


def connections(me):
    found = set()
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.add(str(entry.readlink()))
    return {name for name in found if name.startswith("socket:")}


def hosts_of(me):
    return me.state["comm"].hosts


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_members_keep_their_ranks_their_connections_and_their_old_group(transport, device):
    with start(2, 4, transport) as ranks:
        assert on(ranks, [0, 1], add_up, device=device) == [0, 1]
        before = on(ranks, [1], connections)
        id = new_id(ranks)
        ranks.start(join, id, on=[2])
        on(ranks, [0, 1], await_newcomers, 1)
        ranks.start(join, id, rank=2, on=[3])
        assert on(ranks, [0, 1], grow, 2) == "world/grown"
        assert values(ranks, [2, 3]) == [(3, 4, 2, "world/grown"), (2, 4, 2, "world/grown")]
        assert on(ranks, range(4), add_up, device=device) == [0, 1, 2, 3]
        assert on(ranks, range(4), hosts_of) == ((0,) * 4 if transport == "auto" else (0, 1, 2, 3))
        assert on(ranks, [0, 1], add_up, "old", device) == [0, 1]
        assert before <= on(ranks, [1], connections)


def shrink(me):
    with me.state["comm"] as old:
        me.state["comm"] = old.shrink()


def blame(me):
    with pytest.raises(accl.PeerLostError) as caught:
        add_up(me)
    return caught.value.ranks, caught.value.global_ranks


def test_rank_0_is_replaced_with_an_id_from_outside_the_group():
    with start(2, 4) as ranks:
        ranks.signal(0, signal.SIGKILL)
        on(ranks, [1], shrink)
        id = new_id(ranks, 3)
        ranks.start(join, id, on=[2])
        assert on(ranks, [1], grow, 1, id) == "world/grown"
        assert values(ranks, [2]) == [(1, 2, 1, "world/grown")]
        assert on(ranks, [1, 2], add_up) == [1, 2]
        kind, message = on(ranks, [1, 2], refusal, grow, 1, id)
        assert kind is accl.PeerLostError
        assert "the id is used up" in message
        ranks.signal(2, signal.SIGKILL)
        assert on(ranks, [1], blame) == ((1,), (2,))  # It has taken no earlier rank's number.


def test_newcomers_beyond_the_count_are_told_or_wait_at_an_address():
    with start(1, 4) as ranks:
        id = new_id(ranks)
        ranks.start(join, id, on=[1])
        on(ranks, [0], await_newcomers, 1)
        ranks.start(refusal, join, id, on=[2])
        on(ranks, [0], await_newcomers, 2)
        on(ranks, [0], grow, 1)
        _, (kind, message) = values(ranks, [1, 2])
        assert kind is accl.PeerLostError
        assert "has grown without this process" in message

        id = accl.id_at(f"127.0.0.1:{free_port()}")
        ranks.start(join, id, on=[2])
        on(ranks, [0, 1], await_newcomers, 1, id)
        ranks.start(join, id, on=[3])
        on(ranks, [0, 1], await_newcomers, 2, id)
        on(ranks, [0, 1], grow, 1, id)
        values(ranks, [2])
        on(ranks, [0, 1, 2], grow, 1, id)
        values(ranks, [3])
        assert on(ranks, range(4), add_up) == [0, 1, 2, 3]


def test_newcomers_that_die_or_freeze_harm_nobody():
    # A grow's waits are longer than the old group's timeout, which they must not trip.
    with start(2, 6, "tcp", env=lambda rank: {"ACCL_TIMEOUT": "2"}) as ranks:
        id = new_id(ranks)
        ranks.start(join, id, wait=PROMPTLY, on=[2, 3, 4])
        on(ranks, [0, 1], await_newcomers, 3)
        ranks.signal(4, signal.SIGKILL)
        kind, message = on(ranks, [0, 1], refusal, grow, 3, wait=PROMPTLY)
        assert kind is accl.PeerLostError
        assert f"pid {ranks.pid(4)}) has died" in message
        assert on(ranks, [0, 1], add_up) == [0, 1]

        on(ranks, [0, 1], await_newcomers, 2)
        ranks.signal(3, signal.SIGSTOP)
        kind, message = on(ranks, [0, 1], refusal, grow, 2, patience=2.5)
        assert kind is accl.TimedOutError
        assert "did not join" in message
        assert on(ranks, [0, 1], add_up) == [0, 1]

        ranks.start(join, id, wait=PROMPTLY, on=[5])
        on(ranks, [0, 1], grow, 2, wait=PROMPTLY)
        values(ranks, [2, 5])
        assert on(ranks, [0, 1, 2, 5], add_up) == [0, 1, 2, 5]


def hurry(me):
    me.state["comm"] = me.state["comm"].split(0, timeout=1)


def test_a_member_that_freezes_is_named_without_a_wait_for_the_newcomers():
    with start(3, 3) as ranks:
        id = new_id(ranks)
        ranks.run(hurry)
        ranks.start(refusal, grow, 1, id, wait=600)
        assert ranks.ready(range(3), 1.5) == []
        ranks.signal(0, signal.SIGSTOP)
        for kind, message in values(ranks, [1, 2]):
            assert kind is accl.TimedOutError
            assert f"pid {ranks.pid(0)}) gave no answer" in message


def grow_and_go_on(me, count):
    """What a program does, whoever dies and whenever."""
    try:
        grow(me, count)
        me.state.pop("old").close()
    except (accl.PeerLostError, accl.AbortedError):
        pass
    return go_on(me)


def join_and_go_on(me, id):
    try:
        join(me, id, wait=1)
    except (accl.PeerLostError, accl.TimedOutError, accl.AbortedError):
        return None
    return go_on(me)


def go_on(me):
    while True:
        with me.state["comm"] as old:
            me.state["comm"] = old.shrink(min_size=1)  # Which would let a split show.
        with contextlib.suppress(accl.PeerLostError, accl.AbortedError):
            if me.state["victim"] not in (members := add_up(me)):
                return members


def set_up_trial(me, id, victim):
    for name in ("comm", "old"):
        if name in me.state:
            me.state.pop(name).close()
    me.state["victim"] = victim
    if me.rank < 3:
        found(me, id, 3, None)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_members_stay_together_whoever_dies_at_whatever_moment(transport):
    draw = random.Random(transport)
    with start(3, 4, transport) as ranks:
        for victim in (0, 3, 2):
            ranks.run(set_up_trial, new_id(ranks), victim)
            ranks.start(join_and_go_on, new_id(ranks), on=[3])
            on(ranks, range(3), await_newcomers, 1)
            ranks.start(grow_and_go_on, 1, on=range(3))
            time.sleep(draw.uniform(0, 0.02))
            ranks.signal(victim, signal.SIGKILL)
            others = [rank for rank in range(4) if rank != victim]
            groups = values(ranks, others)
            inside = [rank for rank, group in zip(others, groups, strict=True) if group]
            assert set(inside) >= set(others) - {3}
            assert [group for group in groups if group] == [inside] * len(inside)
            ranks.replace(victim)


def test_a_stranger_is_refused_and_connections_are_reset_all_through_a_grow(hosts):
    network = hosts(2)
    env = {"NCCL_SOCKET_IFNAME": "eth0", "ACCL_SECRET": "the secret of this job"}
    with start(2, 4, "auto", lambda rank: network.prefix(rank // 2), lambda rank: env) as ranks:
        assert on(ranks, [0, 1], add_up) == [0, 1]
        id = new_id(ranks)
        stranger = {"ACCL_SECRET": "the secret of another job"}
        kind, message = on(ranks, [3], refusal, join_with, id, stranger)
        assert (kind, "ACCL_SECRET" in message) == (accl.MismatchError, True), message
        with resetting([ranks.pid(rank) for rank in range(4)], 1, easing=1.01) as resets:
            ranks.start(join, id, on=[2, 3])
            on(ranks, [0, 1], await_newcomers, 2)
            while sum(resets) < 4:
                time.sleep(0.01)
            on(ranks, [0, 1], grow, 2, patience=PROMPTLY)
            values(ranks, [2, 3])
        assert on(ranks, range(4), add_up) == [0, 1, 2, 3]
        assert on(ranks, range(4), hosts_of) == (0, 0, 1, 1)


def grow_by_rank(me, counts, ids):
    me.state["comm"].grow(counts[me.rank], ids[me.rank])


def join_with(me, id, settings, **options):
    with mock.patch.dict(os.environ, settings):
        join(me, id, **options)


def test_bad_calls_name_their_cause_and_leave_the_group_sound():
    with start(2, 3) as ranks:
        id, other = new_id(ranks, 1), new_id(ranks)
        for counts, ids, wanted, cause in [
            ((1, 2), (id, None), accl.MismatchError, "grows the group by 2"),
            ((0, 0), (id, None), accl.InvalidArgumentError, "count must be 1 to 4094, not 0"),
            ((1, 1), (None, None), accl.InvalidArgumentError, "no member passed the id"),
            ((1, 1), (id, other), accl.MismatchError, "passed different ids"),
            ((1, 1), (None, bytes(128)), accl.InvalidArgumentError, "not a unique id"),
            ((1, 1), ("text", b"short"), accl.InvalidArgumentError, "accl.unique_id()"),
        ]:
            kind, message = on(ranks, [0, 1], refusal, grow_by_rank, counts, ids)
            assert (kind, cause in message) == (wanted, True), message
        kind, message = on(ranks, [0, 1], refusal, grow, 1, id, wait=0.1)
        assert (kind, "0 of 1 newcomers" in message) == (accl.TimedOutError, True), message
        kind, message = on(ranks, [2], refusal, join, id, wait=0.1)
        assert (kind, "no group has admitted" in message) == (accl.TimedOutError, True), message

        for settings, rank, cause in [
            ({"ACCL_DETERMINISTIC": "1"}, 2, "ACCL_DETERMINISTIC=1"),
            ({"ACCL_TIMEOUT": "soon"}, 2, "ACCL_TIMEOUT=soon"),
            ({"ACCL_SECRET": "the secret of another job"}, 2, "the same ACCL_SECRET"),
            ({}, 1, "asks to be rank 1, and the group grows from 2 ranks to 3"),
        ]:
            ranks.start(refusal, join_with, id, settings, rank=rank, on=[2])
            assert cause in on(ranks, [0, 1], refusal, grow, 1, id)[1]
            assert cause in values(ranks, [2])[0][1]
        assert "rank must be 1 to" in on(ranks, [2], refusal, join, id, rank=0)[1]

        ranks.start(join, id, on=[2])
        on(ranks, [0, 1], grow, 1, id)
        values(ranks, [2])
        assert on(ranks, range(3), add_up) == [0, 1, 2]


def interrupted(me, function, *arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        function(me, *arguments)


def test_ctrl_c_ends_the_wait_of_a_newcomer_and_of_a_member():
    with start(2, 3) as ranks:
        id = new_id(ranks)
        ranks.start(interrupted, join, id, on=[2])
        on(ranks, [0, 1], await_newcomers, 1)
        ranks.signal(2, signal.SIGINT)
        values(ranks, [2])
        on(ranks, [0, 1], await_newcomers, 0)

        ranks.start(interrupted, grow, 2, on=[0])
        ranks.start(refusal, grow, 2, on=[1])
        assert ranks.ready([0, 1], 1.0) == []
        ranks.signal(0, signal.SIGINT)
        assert values(ranks, [0, 1])[1][0] is accl.AbortedError
