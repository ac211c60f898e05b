"""A run of operations with no fault, in which a rank's usage must stay flat."""

from ranks import Ranks
from soak import usage, values
from soak.workload import Workload, layout_of, new_id

STRETCHES = 10
TIMEOUT = 60
# A group caches the plan for each kind of call. Two ranks open up to 32 data connections each way
# as traffic needs them, and each has a buffer.
PLANS_KIB, SOCKET_KIB = 2048, 40
# An encrypted connection's buffers grow with its traffic, so a few older ones may still be growing.
TLS_SOCKET_KIB, TLS_STILL_GROWING = 450, 10
MOST_SOCKETS = (values.RANKS - 1) * 2 * 32


def run(seed: int, operations: int, device: str) -> usage.Usage:
    """Returns how much the worst rank grew, from the run's first third to its last."""
    with Ranks(values.RANKS) as ranks:
        before = ranks.run(_measure)
        (id,) = ranks.run(new_id, on=[0])
        ranks.run(_begin, id, seed, device)
        samples = []
        for stretch in range(STRETCHES):
            count = len(range(stretch, operations, STRETCHES))
            samples.append(ranks.run(_go_on, count, timeout=2 * TIMEOUT + count / 20))
        ranks.run(_end)
        after = ranks.run(_measure)
    left = [last.sockets - first.sockets for first, last in zip(before, after, strict=True)]
    # The CUDA driver keeps sockets of its own.
    assert device == "cuda" or not any(left), f"after closing, ranks have {left} sockets more"
    grown = usage.worst([usage.growth(own[:3], own[-3:]) for own in zip(*samples, strict=True)])
    buffers_kib = SOCKET_KIB * grown.sockets
    if layout_of(seed).endswith("TLS"):
        buffers_kib = TLS_SOCKET_KIB * (grown.sockets + TLS_STILL_GROWING)
    usage.check(grown, usage.Usage(PLANS_KIB + buffers_kib, 0, MOST_SOCKETS, 0, 0))
    return grown


def _begin(me, id, seed, device):
    workload = me.state["workload"] = Workload(id, me.rank, seed, device, TIMEOUT)
    for members in workload.groups:
        if me.rank in members:
            values.work_out(members)


def _go_on(me, operations):
    me.state["workload"].run(operations)
    me.state["workload"].meet()
    return usage.measure()


def _measure(me):
    return usage.measure()


def _end(me):
    me.state.pop("workload").close()
