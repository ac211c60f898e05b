"""Ranks join, leave and die at random moments, while the others check one sum after another."""

import collections
import contextlib
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np

import accl
from ranks import Ranks
from resets import reset_connections
from soak import usage

SLOTS = 6
# It is never killed, and its connections and threads outlast the jobs, so its leaks add up.
ANCHOR = SLOTS - 1
HANG = 40.0
TIMEOUT = 2 * HANG  # So that no timeout can end a hang unnoticed.
CHANGES_PER_JOB = 25
ALLOWED = usage.Usage(heap_kib=512, shared_kib=0, sockets=0, other_descriptors=0, threads=0)
LAYOUTS = {
    "one host": lambda slot: {},
    "TCP alone": lambda slot: {"ACCL_TRANSPORT": "tcp"},
    "three hosts": lambda slot: {"NCCL_HOSTID": "aabbbc"[slot]},
    "TCP with TLS": lambda slot: {"ACCL_TRANSPORT": "tcp", "ACCL_SECRET": "a secret for the soak"},
}

# The columns of the board, a file in which each slot has a row.
MEMBERS, STEP, PHASE, ORDER = range(4)
OUTSIDE, JOINING, SUMMING, GROWING, SHRINKING = range(5)
STAY, CLOSE, ANNOUNCE = range(3)


def layout_of(seed: int) -> str:
    return list(LAYOUTS)[seed % len(LAYOUTS)]


def run(seed: int, changes: int) -> tuple[collections.Counter[str], usage.Usage]:
    """Returns what happened, and how much the anchor grew after the first of its jobs."""
    jobs = max(2, -(-changes // CHANGES_PER_JOB))
    environment = LAYOUTS[layout_of(seed)]
    with tempfile.TemporaryDirectory() as folder, Ranks(SLOTS, environment) as ranks:
        director = _Director(ranks, Path(folder), random.Random(f"membership {seed}"))
        ranks.run(_keep_worker, on=[ANCHOR])
        director.run_job(changes // jobs)
        first = director.measure()
        for job in range(2, jobs + 1):
            director.run_job(changes * job // jobs)
        grown = usage.growth([first], [director.measure()])
    usage.check(grown, ALLOWED)
    return director.counts, grown


def _open_board(folder: Path) -> np.ndarray:
    return np.memmap(folder / "board", np.int64, "r+", shape=(SLOTS, 4))


def _fingerprint(pids) -> int:
    return hash(tuple(sorted(map(int, pids))))


class _Director:
    def __init__(self, ranks: Ranks, folder: Path, draw: random.Random):
        self._ranks, self._folder, self._draw = ranks, folder, draw
        (folder / "board").write_bytes(bytes(SLOTS * 4 * 8))
        self._board = _open_board(folder)
        self._inside: set[int] = set()  # Those that are to be members once all has settled.
        self._leaving: set[int] = set()
        self._killed: set[int] = set()
        self._changes = 0
        self.counts: collections.Counter[str] = collections.Counter()

    def run_job(self, until: int) -> None:
        """One rank starts it, and the anchor is the last to leave."""
        self._enter(0, founds=True)
        self._enter(ANCHOR)
        self._settle()
        while self._changes < until:
            self._strike_a_few(until)
            self._settle()
        if ANCHOR not in self._inside:
            self._enter(ANCHOR)
            self._settle()
        for slot in self._inside - {ANCHOR}:
            self._kill(slot)
        self._settle()
        self._leave(ANCHOR, CLOSE)
        self._settle()

    def measure(self) -> usage.Usage:
        for slot in range(ANCHOR):
            self._ranks.replace(slot)
        time.sleep(1.5)  # Links find out that their peers have died.
        (sample,) = self._ranks.run(_measure, on=[ANCHOR])
        return sample

    def _strike_a_few(self, until: int) -> None:
        draw = self._draw
        spared = draw.choice(sorted(self._inside))
        for _ in range(draw.randint(1, 4)):
            outside = sorted(set(range(SLOTS)) - self._inside - self._leaving - self._killed)
            others = sorted(self._inside - {spared})
            if self._changes == until or not (outside or others):
                return
            self._changes += 1
            if outside and (not others or draw.random() < 0.55):
                self._enter(draw.choice(outside))
                self.counts["joins"] += 1
                if draw.random() < 0.7:
                    self._await_phase(GROWING)
            else:
                self._remove(draw.choice(others))
            if draw.random() < 0.1:
                pid = self._ranks.pid(draw.choice(sorted(self._inside)))
                self.counts["connections reset"] += reset_connections(pid, draw)
            time.sleep(10 ** draw.uniform(-4, -1.3))

    def _remove(self, slot: int) -> None:
        phases = self._board[sorted(self._inside), PHASE].tolist()
        role = "newcomer" if self._board[slot, PHASE] in (OUTSIDE, JOINING) else "member"
        if slot == ANCHOR or self._draw.random() < 0.3:
            order = self._draw.choice([CLOSE, ANNOUNCE])
            self._leave(slot, order)
            self.counts["leaves by close" if order == CLOSE else "leaves by a list"] += 1
            return
        self._kill(slot)
        during = (
            " during a grow" if GROWING in phases else " during a shrink" * (SHRINKING in phases)
        )
        self.counts[f"kills of a {role}{during}"] += 1

    def _await_phase(self, phase: int) -> None:
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline:
            if phase in self._board[sorted(self._inside), PHASE]:
                return
            time.sleep(0.0002)

    def _enter(self, slot: int, founds: bool = False) -> None:
        self._board[slot] = 0
        self._ranks.start(_take_part, self._folder, founds, on=[slot])
        self._inside.add(slot)

    def _leave(self, slot: int, order: int) -> None:
        self._board[slot, ORDER] = order
        self._inside.remove(slot)
        self._leaving.add(slot)

    def _kill(self, slot: int) -> None:
        self._ranks.signal(slot, signal.SIGKILL)
        self._inside.remove(slot)
        self._killed.add(slot)

    def _settle(self) -> None:
        """Waits until those inside are one group, and have each checked more sums in it."""
        ranks, inside = self._ranks, sorted(self._inside)
        for outcome in ranks.collect(sorted(self._killed), HANG):
            if outcome.exit_code != -signal.SIGKILL:
                self._fail(f"a rank had failed before it was killed:\n{outcome}")
        for outcome in ranks.collect(sorted(self._leaving), HANG):
            if not outcome.ok:
                self._fail(f"a rank could not leave:\n{outcome}")
        wanted = _fingerprint(map(ranks.pid, inside))
        steps, deadline = None, time.monotonic() + HANG
        while inside:
            if not (self._board[inside, MEMBERS] == wanted).all():
                steps = None
            elif steps is None:
                steps = self._board[inside, STEP].copy()
            elif (self._board[inside, STEP] > steps + 1).all():
                break
            if ranks.ready(inside, 0.005):
                self._fail("a rank has failed")
            if time.monotonic() > deadline:
                self._fail(f"slots {inside} hang, or have not become one group")
        for slot in self._killed:
            ranks.replace(slot)
        self._killed.clear()
        self._leaving.clear()

    def _fail(self, what: str) -> None:
        pids = [self._ranks.pid(slot) for slot in range(SLOTS)]
        outcomes = self._ranks.collect(sorted(self._inside), 0.1)
        details = [
            f"after change {self._changes}: {what}",
            f"pids {pids}",
            str(self._board.tolist()),
        ]
        raise AssertionError("\n".join([*details, *(str(one)[-2500:] for one in outcomes)]))


def _keep_worker(me):
    me.state["alone"] = accl.Communicator(accl.unique_id(), 0, 1)


def _measure(me):
    # With one unused id each time, whether or not this rank has been rank 0.
    me.state["alone"].count_newcomers(me.state.get("id") or _new_id(me))
    time.sleep(0.2)
    return usage.measure()


def _new_id(me) -> bytes:
    me.state["id"] = accl.unique_id()
    return me.state["id"]


def _take_part(me, folder: Path, founds: bool) -> None:
    row = _open_board(folder)[me.rank]
    row[PHASE] = JOINING
    comm = accl.Communicator(accl.unique_id(), 0, 1, timeout=TIMEOUT) if founds else None
    while comm is None:
        if row[ORDER] != STAY:
            return
        # The id is missing, used up, or that of a rank 0 which has gone.
        with contextlib.suppress(
            FileNotFoundError, accl.PeerLostError, accl.TimedOutError, accl.AbortedError
        ):
            comm = accl.Communicator.join((folder / "id").read_bytes(), wait=0.5, timeout=TIMEOUT)
    while comm is not None:
        with comm as old:
            try:
                comm = _work_until_change(me, old, folder, row)
            except (accl.PeerLostError, accl.AbortedError, accl.MismatchError) as error:
                print(error)
                row[PHASE] = SHRINKING
                comm = _shrink(old)
    row[PHASE] = OUTSIDE


def _shrink(comm: accl.Communicator) -> accl.Communicator:
    while True:
        # A rank may have been in a shrink with a list. With no majority, a split would show.
        with contextlib.suppress(accl.MismatchError):
            return comm.shrink(min_size=1, patience=HANG)


def _work_until_change(me, comm, folder: Path, row: np.ndarray) -> accl.Communicator | None:
    row[PHASE] = SUMMING
    pids, steps = _exchange(comm, os.getpid(), row[STEP])
    row[MEMBERS], row[STEP] = _fingerprint(pids), steps.max()
    id = None
    if comm.rank == 0:
        id = me.state.get("id") or _new_id(me)
        (folder / f"id.{me.rank}").write_bytes(id)
        (folder / f"id.{me.rank}").replace(folder / "id")
    while row[ORDER] != CLOSE:
        _check_sum(comm, pids, int(row[STEP]))
        row[STEP] += 1
        (orders,) = _exchange(comm, row[ORDER])
        if leaving := np.flatnonzero(orders == ANNOUNCE).tolist():
            row[PHASE] = SHRINKING
            return None if comm.rank in leaving else comm.shrink(leaving)
        if count := comm.count_newcomers(id):
            row[PHASE] = GROWING
            try:
                grown = comm.grow(count, id, wait=HANG, patience=HANG)
            except (accl.PeerLostError, accl.AbortedError, accl.TimedOutError) as error:
                # Only a newcomer's own short wait may run out.
                if isinstance(error, accl.TimedOutError) and "has admitted it" not in str(error):
                    raise
                print(error)  # If it was a member that died, the next call fails.
                row[PHASE] = SUMMING
                continue
            assert (grown.rank, grown.size) == (comm.rank, comm.size + count)
            if id:
                del me.state["id"]
            return grown
        time.sleep(0.002)
    return None


def _exchange(comm: accl.Communicator, *numbers: int) -> np.ndarray:
    table = np.empty((comm.size, len(numbers)), np.int64)
    comm.all_gather(np.array(numbers, np.int64), table)
    return table.T


def _check_sum(comm: accl.Communicator, pids: np.ndarray, step: int) -> None:
    ramp = np.arange(int(10 ** random.Random(step).uniform(0, 5.3))) + step
    array = ramp * os.getpid()
    comm.all_reduce(array)
    assert np.array_equal(array, ramp * pids.sum()), f"a wrong sum at step {step}"
