"""The harness must report failures faithfully, or every test built on it could pass wrongly."""

import os
import signal
import sys
from pathlib import Path

import pytest

from ranks import Ranks


def remember(me, name):
    me.state.setdefault("seen", []).append(os.environ[name])
    return me.state["seen"]


def misbehave(me):
    if me.rank == 0:
        print("about to fail", file=sys.stderr)
        raise KeyError("lost")
    os.kill(os.getpid(), signal.SIGKILL if me.rank == 1 else signal.SIGSTOP)


def test_ranks_keep_state_and_get_their_own_environment_and_prefix():
    with Ranks(2, lambda rank: {"A": f"a{rank}"}, lambda rank: ["env", f"B=b{rank}"]) as ranks:
        ranks.run(remember, "A")
        assert ranks.run(remember, "B") == [["a0", "b0"], ["a1", "b1"]]
        assert [outcome.exit_code for outcome in ranks.exit()] == [0, 0]


def test_failed_killed_and_stopped_ranks_are_reported_and_cleaned_up():
    with Ranks(3) as ranks:
        ranks.start(misbehave)
        failed, killed = ranks.collect([0, 1])
        (stopped,) = ranks.collect([2], timeout=0.2)
        stopped_pid = ranks.pid(2)
        with pytest.raises(AssertionError, match="rank 1: exited with -9"):
            ranks.run(remember, "RANK", on=[0, 1])
    assert (failed.error_type, failed.stderr) == ("KeyError", "about to fail\n")
    assert killed.exit_code == -signal.SIGKILL
    assert stopped.timed_out
    assert not Path(f"/proc/{stopped_pid}").exists()
