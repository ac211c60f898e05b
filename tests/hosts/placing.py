"""Moves running ranks between test hosts, which is far quicker than starting new ones."""

import ctypes
import gc
import os
import uuid
from pathlib import Path

from ranks import Ranks

CLONE_NEWNET = 0x40000000
PROMPTLY = 30  # Seconds. Far below the groups' timeout of 600, and safe on a busy machine.


def leave_world(me):
    if comm := me.state.pop("world", None):
        comm.close()
    gc.collect()  # A group that a traceback still holds would keep its sockets on the old host.


def _move(me, namespaces, variables):
    leave_world(me)
    with Path("/run/netns", namespaces[me.rank]).open() as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "setns")
    clean = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    os.environ.clear()
    os.environ.update(me.state.setdefault("environment", clean), **variables[me.rank])


# For a test whose data must take its time on a slow wire.
UNCOMPRESSED = {"ACCL_LOSSLESS": "0"}


def place(ranks, network, layout, **env):
    """Puts rank r on host `layout[r]`. A variable is a string, or a list with one a rank.

    None in a list leaves it unset.
    """
    job = uuid.uuid4().hex
    variables = [
        {
            "MASTER_ADDR": f"198.18.0.{layout[0] + 1}",
            "MASTER_PORT": "29500",
            "TORCHELASTIC_RUN_ID": job,
            "LOCAL_RANK": str(layout[:rank].count(host)),
            "LOCAL_WORLD_SIZE": str(layout.count(host)),
            **{name: one if isinstance(one, str) else one[rank] for name, one in env.items()},
        }
        for rank, host in enumerate(layout)
    ]
    variables = [{name: one for name, one in own.items() if one is not None} for own in variables]
    ranks.run(_move, [network.namespace(host) for host in layout], variables)
    return ranks


class Pool:
    """One set of ranks of each size, replaced after a failure."""

    def __init__(self):
        self._ranks = {}

    def __call__(self, network, layout, **env):
        size = len(layout)
        if size in self._ranks and not self._ranks[size].sound:
            self._ranks.pop(size).close()
        if size not in self._ranks:
            self._ranks[size] = Ranks(size)
        return place(self._ranks[size], network, layout, **env)

    def leave_groups(self):
        for ranks in self._ranks.values():
            if ranks.sound:
                ranks.attempt(leave_world, timeout=PROMPTLY)

    def close(self):
        for ranks in self._ranks.values():
            ranks.close()
