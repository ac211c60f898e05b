"""Across hosts, `accl verdict` tells a slow link from a slow rank, and `accl top` sees all."""

import contextlib
import io
import subprocess
import time

import numpy as np
import pytest

import accl
from accl import cli
from placing import leave_world
from watching import command

pytestmark = pytest.mark.slow


def train(me, slow_rank):
    world = me.state["world"] = accl.Communicator.from_env()
    for _ in range(5):
        time.sleep(0.3 * (me.rank == slow_rank))
        world.all_to_all(np.ones(3 << 18, "int8"), np.ones(3 << 18, "int8"))


def throttle(network, host, target):
    """To 3 Mbit/s, which a busy machine cannot mimic, for what one host sends to one other."""
    rules = f"""qdisc replace dev eth0 root handle 9: htb
        class add dev eth0 parent 9: classid 9:1 htb rate 3mbit burst 20k
        filter add dev eth0 parent 9: protocol ip u32 match ip dst 198.18.0.{target + 1} flowid 9:1
    """
    tc = ["tc", "-n", network.namespace(host), "-batch", "-"]
    subprocess.run(tc, input=rules.strip() + "\n", text=True, check=True, timeout=30)


def look(me):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        cli.main(["top", "--interval", "0.01"])
    return out.getvalue()


def test_a_slow_rank_and_a_slow_link_are_told_apart(new_network, ranks_on, tmp_path, capsys):
    network = new_network(3)

    def verdict(slow_rank):
        folder = tmp_path / str(slow_rank)
        ranks = ranks_on(
            network, [0, 1, 2], ACCL_DUMP_DIR=str(folder), NCCL_HOSTID=[*"abc"], ACCL_LOSSLESS="0"
        )
        ranks.run(train, slow_rank)
        (view,) = ranks.run(look, on=[1])  # Each host has Unix sockets of its own.
        assert view.startswith("a job of 3 ranks on 3 hosts") and "gave no answer" not in view
        ranks.run(leave_world)
        return command(capsys, "verdict", folder)[1].splitlines()

    first, _, third, *_ = verdict(slow_rank=1)
    assert first.startswith("rank 1 (host b, ") and " is slow, and held the others up for " in first
    assert third.endswith("and not a link")
    throttle(network, 2, target=0)
    first, second, *_ = verdict(slow_rank=None)
    assert first.startswith("the link from rank 2 (host c, ") and " to rank 0 (host a, " in first
    assert second.endswith("and not a late rank")
