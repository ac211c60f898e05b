"""Steps and checks for tests of failures between hosts."""

import signal
import time

import accl
import lifetime_cases as cases
from places import Place, failure_of, world

HOST = Place("cpu")


def kill(ranks, victim):
    ranks.signal(victim, signal.SIGKILL)
    return [rank for rank in range(ranks.size) if rank != victim], time.monotonic()


def assert_lost(outcomes, victim, killed_at):
    cases.assert_lost(outcomes, f"{victim} (", killed_at)


def sum_large(me, timeout=None):
    array = HOST.full(2 << 20, me.rank)
    world(me).all_reduce(array, timeout=timeout)
    HOST.check(array, HOST.full(2 << 20, sum(range(me.size))))


def time_out(me):
    failure = failure_of(lambda: sum_large(me, timeout=1))
    assert failure.kind is accl.TimedOutError, failure
    return failure.message


def assert_all_ok(outcomes):
    assert all(outcome.ok for outcome in outcomes), "\n".join(map(str, outcomes))
