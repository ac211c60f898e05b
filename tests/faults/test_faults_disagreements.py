"""Ranks that disagree, and ranks that only seem to."""

import os
from pathlib import Path

import numpy as np
import pytest

import accl
from accl import _paths
from matrix import scenario

# Words that every rank's error must hold, and a call of (me, odd) where `odd` is true on rank 2.
DISAGREEMENTS = {
    "two elements": (
        ["409598", "409600"],
        lambda me, odd: me.world.all_reduce(me.full(409598 + 2 * odd, 1)),
    ),
    "a thousandfold": (
        ["777", "777000"],
        lambda me, odd: me.world.all_reduce(me.full(777000 if odd else 777, 1)),
    ),
    "empty": (["0", "64"], lambda me, odd: me.world.all_reduce(me.full(0 if odd else 64, 1))),
    "dtypes": (
        ["int32", "float32"],
        lambda me, odd: me.world.all_reduce(me.full(64, 1, "int32" if odd else "float32")),
    ),
    "ops": (
        ["max", "sum"],
        lambda me, odd: me.world.all_reduce(me.full(64, 1), "max" if odd else "sum"),
    ),
    "roots": (["root 0", "root 1"], lambda me, odd: me.world.broadcast(me.full(64, 1), int(odd))),
    "collectives": (
        ["broadcast", "all_reduce", r"#\d+"],
        lambda me, odd: me.world.broadcast(me.full(8, 1), 0) if odd else me.check_sum(),
    ),
}


def disagree(me, name):
    DISAGREEMENTS[name][1](me, me.rank == 2)


@pytest.mark.parametrize("name", DISAGREEMENTS)
@scenario()
def test_all_get_an_error_with_both_sides(cell, name):
    words = [rf"(?<!\w){word}(?!\w)" for word in DISAGREEMENTS[name][0]]
    cell.expect(cell.begin().attempt(disagree, name), "mismatch", r"rank 2 \(", *words)
    cell.recover()


def broadcast_from(me, root):
    me.world.broadcast(me.full(8, 1), root)


@scenario()
def test_the_call_after_a_rejected_one_is_not_paired_with_it(cell):
    cell.begin().start(broadcast_from, 0, on=[0, 2])
    cell.expect(cell.attempt(broadcast_from, 7, on=[1]), "invalid", "root 7")
    cell.start(broadcast_from, 0, on=[1])
    cell.expect(cell.collect(), "mismatch", r"rank 1 \(.*bad call", "root 7")
    cell.recover()


def set_variable(me, name, value):
    if value is None:
        del os.environ[name]
    else:
        os.environ[name] = value


@pytest.mark.parametrize(
    ("ranks", "sizes", "setting", "pattern"),
    [
        ([0, 1, 2], [3, 4, 4], None, "size 4.*size 3|size 3.*size 4"),
        ([0, 1, 1], [3, 3, 3], None, "rank 1 was started twice"),
        (
            [0, 1, 2],
            [3, 3, 3],
            "ACCL_DETERMINISTIC",
            r"rank 1 \([^)]*\) has [^(]*ACCL_DETERMINISTIC=1",
        ),
    ],
    ids=["sizes", "one rank twice", "settings"],
)
@scenario()
def test_ranks_that_do_not_fit_fail_at_start_up(cell, ranks, sizes, setting, pattern):
    ticket = cell.place().ticket()
    if setting:
        cell.run(set_variable, setting, "1", on=[1])
    for rank in range(3):
        cell.start("join", ticket, ranks[rank], sizes[rank], on=[rank])
    cell.expect(cell.collect(), "mismatch", pattern)
    if setting:
        cell.run(set_variable, setting, None, on=[1])
    cell.recover()


@scenario()
def test_another_version_fails_at_start_up(cell):
    own, other = accl.__version__, "9" + accl.__version__[1:]
    library = (_paths.lib_dir() / "libaccl.so").read_bytes()
    copy = Path(cell.folder, f"{cell.front}-{cell.transport}.so")
    copy.write_bytes(library.replace(f"{own}\0".encode(), f"{other}\0".encode()))
    cell.reusable = False
    ticket = cell.place(fresh={2: {"LD_PRELOAD": str(copy)}}).ticket()
    for rank in range(3):
        cell.start("join", ticket, rank, 3, on=[rank])
    cell.expect(cell.collect(), "mismatch", "runs ACCL", own, other)


def sum_in_own_order(me):
    names = ["a", "b", "c"]
    for name in names:
        me.split(name, [0, 1, 2])
    buffers = {name: me.full(1 << 20, index + me.rank) for index, name in enumerate(names)}
    with me.started():
        for name in names[me.rank :] + names[: me.rank]:
            me.groups[name].all_reduce(buffers[name])
    for index, name in enumerate(names):
        me.groups[name].finish()
        me.check(buffers[name], np.full(1 << 20, 3 * index + 3, "float32"))


@scenario(memories=["host"])
def test_groups_may_run_in_different_orders(cell):
    cell.begin().run(sum_in_own_order)


def send_first(me):
    def message(source, target, turn):
        count = [3, 0, 1_000_000][(source + 2 * target + turn) % 3]
        return np.arange(count, dtype="int32") + 100 * source + 10 * target + turn

    pairs = [(peer, turn) for turn in range(2) for peer in range(me.size)]
    sends = [("send", me.put(message(me.rank, peer, turn)), peer) for peer, turn in pairs]
    wanted = [message(peer, me.rank, turn) for peer, turn in pairs]
    receives = [
        ("recv", me.put(0 * one), peer) for one, (peer, _) in zip(wanted, pairs, strict=True)
    ]
    me.world.batch(sends + receives)
    for (_, buffer, _), one in zip(receives, wanted, strict=True):
        me.check(buffer, one)


@scenario()
def test_every_rank_may_send_first_and_to_itself(cell):
    cell.begin().run(send_first)


def pass_round(me, kind):
    """Rank 2 gets to its transfer with rank 0 only once rank 1 is done with its own."""

    def message(peer):
        return np.arange(3_000_000, dtype="int32") + peer  # More than all of a peer's slots.

    def buffer(peer, sends):
        return me.put(message(peer) * sends)

    sends = (kind == "send") == (me.rank == 0)
    buffers = {peer: buffer(peer, sends) for peer in ([2, 1] if me.rank == 0 else [me.rank])}
    if me.rank == 2:
        me.world.batch([("recv", me.full(1, 0), 1)])
    way = "send" if sends else "recv"
    me.world.batch([(way, one, 0 if me.rank else peer) for peer, one in buffers.items()])
    if me.rank == 1:
        me.world.batch([("send", me.full(1, 0), 2)])
    for peer, one in buffers.items():
        me.check(one, message(peer))


@pytest.mark.parametrize("kind", ["send", "recv"])
@scenario(transports=("shm", "tcp", "mixed"))
def test_a_late_peer_holds_up_no_other_in_its_batch(cell, kind):
    cell.begin().run(pass_round, kind)


def cross_tags(me):
    buffers = [me.full(5, tag * (me.rank == 0)) for tag in (1, 2)]
    if me.rank == 0:
        me.world.batch([("send", buffers[0], 1, 1), ("send", buffers[1], 1, 2)])
    elif me.rank == 1:
        me.world.batch([("recv", buffers[1], 0, 2), ("recv", buffers[0], 0, 1)])
    me.check_sum()
    return [me.get(buffer)[0] for buffer in buffers]


@scenario(fronts=("communicator", "torch"))
def test_tags_match_on_the_host_and_must_not_differ_on_cuda(cell):
    if cell.on_gpu:
        cell.expect(cell.begin().attempt(cross_tags), "mismatch", "tag 1", "tag 2")
        cell.recover()
    else:
        assert cell.begin().run(cross_tags)[1] == [1, 2]


def receive_too_little(me):
    if me.rank < 2:
        me.world.batch(
            [("recv" if me.rank else "send", me.full(100 - 10 * me.rank, 1), 1 - me.rank)]
        )
    me.check_sum()


@scenario()
def test_a_receive_of_another_size_is_an_error(cell):
    cell.expect(cell.begin().attempt(receive_too_little), "mismatch", "100 elem", "90 elem")
    cell.recover()
