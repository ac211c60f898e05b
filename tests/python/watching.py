"""What the tests of dumps, traces and metrics share."""

import collections
import itertools
import json
import os
import time

import numpy as np

import accl
from accl import cli


def join(me, timeout=60):
    """A new group in me.state["comm"], in which one all_reduce has been done."""
    leave(me)
    comm = me.state["comm"] = accl.Communicator.from_env(timeout=timeout)
    comm.all_reduce(np.ones(4, "float32"))


def leave(me):
    for name in list(me.state):
        if isinstance(comm := me.state.pop(name), accl.Communicator):
            comm.abort()
            comm.close()


def reduce(me, count=4, name="comm"):
    me.state[name].all_reduce(np.ones(count, "float32"))


def begin(me, name="comm"):
    """Returns once an all_reduce that cannot finish is under way."""
    me.state["work"] = me.state[name].all_reduce(np.ones(4, "float32"), async_op=True)
    until(lambda: accl.stats()["oldest_call_seconds"] > 0.3)


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return value


def printed_by(ranks, rank):
    """All that a rank has printed, even one that is stuck."""
    with open(f"/proc/{ranks.pid(rank)}/fd/2", errors="replace") as log:  # noqa: PTH123
        return log.read()


def dump_on_signal(ranks, rank, number):
    before = len(printed_by(ranks, rank))
    os.kill(ranks.pid(rank), number)
    return until(lambda: "operations" in (text := printed_by(ranks, rank)[before:]) and text)


def files_of(folder, kind):
    """By rank."""
    return {
        int(path.name.split("-")[0].removeprefix("rank")): json.loads(path.read_bytes())
        for path in folder.glob(f"*.{kind}.json")
    }


def command(capsys, *words):
    status = cli.main([str(word) for word in words])
    return status, *capsys.readouterr()


def spans(events, **wanted):
    """Checks that they follow the Trace Event Format, and that no two of a row overlap."""
    rows = collections.defaultdict(list)
    named = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    for event in events:
        assert event["ph"] in "MX" and all(type(event[key]) is int for key in ("pid", "tid"))
        if event["ph"] == "X":
            assert event["ts"] >= 0 and event["dur"] >= 0 and (event["pid"], event["tid"]) in named
            rows[event["tid"]].append(event)
    for row in rows.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in itertools.pairwise(row))
    found = [event for row in rows.values() for event in row]
    return [event for event in found if (event | event["args"]).items() >= wanted.items()]
