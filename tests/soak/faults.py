"""Trials in which one rank is killed, frozen or has its connections reset, at a random moment."""

import os
import random
import re
import signal
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import accl
from ranks import Outcome, Ranks
from resets import reset_connections
from soak import usage, values
from soak.workload import Workload, layout_of, new_id

# After a kill, survivors either leave all their groups, or go on with those that still work.
KINDS = ("kill", "reset", "short freeze", "kill, and go on", "long freeze")
OPERATIONS = 150
TIMEOUT = 30.0
FREEZE_TIMEOUT = 3.0
HANG = 90.0
ALLOWED = usage.Usage(heap_kib=2048, shared_kib=0, sockets=0, other_descriptors=0, threads=0)


@dataclass(frozen=True)
class Trial:
    seed: int
    kind: str
    victim: int
    after: int  # Operations, and then
    delay: float  # seconds.
    pause: float  # How long a short freeze lasts.

    @classmethod
    def draw(cls, seed: int) -> "Trial":
        draw = random.Random(f"fault {seed}")
        kind = KINDS[seed % len(KINDS)]
        if kind == "reset" and layout_of(seed) == "one host":
            kind = "kill"
        victim, after = draw.randrange(values.RANKS), draw.randrange(OPERATIONS * 2 // 3)
        return cls(seed, kind, victim, after, draw.uniform(0, 0.003), draw.uniform(0.01, 2.5))

    def __str__(self) -> str:
        return f"{self.kind}: rank {self.victim}, after operation {self.after}"


class Seen(NamedTuple):
    """An error that a rank got."""

    members: tuple[int, ...]
    kind: str
    message: str
    blamed: tuple[int, ...]
    at: float


class Testbed:
    """Ranks that go through one trial after another. Only the dead are replaced."""

    def __init__(self, device: str):
        self._device = device
        self._ranks: Ranks | None = None
        self._samples: dict[int, list[usage.Usage]] = {}

    def run(self, trial: Trial) -> float | None:
        """Returns how long the last survivor took to hear of a kill."""
        self._ranks = self._ranks or Ranks(values.RANKS)
        try:
            return self._run(self._ranks, trial)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._ranks:
            self._ranks.close()
        self._ranks = None

    def _run(self, ranks: Ranks, trial: Trial) -> float | None:
        (id,) = ranks.run(new_id, on=[0])
        ranks.run(_begin, id, trial, self._device)
        pid = ranks.pid(trial.victim)
        others = [rank for rank in range(ranks.size) if rank != trial.victim]
        ranks.start(_suffer, trial)
        slowest = None
        if trial.kind.startswith("kill"):
            (victim,) = ranks.collect([trial.victim], HANG)
            assert victim.exit_code == -signal.SIGKILL, victim
            errors = _errors_of(ranks.collect(others, HANG))
            _check_blame(errors, trial, pid)
            slowest = max(seen[0].at for seen in errors.values()) - victim.ended_at
            assert slowest < TIMEOUT / 2, f"only the timeout revealed the death: {errors}"
            ranks.replace(trial.victim)
        elif trial.kind == "long freeze":
            _check_blame(_errors_of(ranks.collect(others, HANG)), trial, pid)
            ranks.signal(trial.victim, signal.SIGCONT)
            woken = _errors_of(ranks.collect([trial.victim], HANG))
            assert woken[trial.victim], "the frozen rank woke, and noticed nothing"
        else:
            if trial.kind == "short freeze":
                _await_stop(pid)
                time.sleep(trial.pause)
                ranks.signal(trial.victim, signal.SIGCONT)
            errors = _errors_of(ranks.collect(None, HANG))
            assert not any(errors.values()), f"it should have done no harm:\n{_list(errors)}"
        for rank, sample in zip(others, ranks.run(_measure, on=others), strict=True):
            samples = self._samples.setdefault(ranks.pid(rank), [])
            samples.append(sample)
            if len(samples) >= 5:
                usage.check(usage.growth(samples[:3], samples[-2:]), ALLOWED)
        return slowest


def _errors_of(outcomes: list[Outcome]) -> dict[int, list[Seen]]:
    if not all(outcome.ok for outcome in outcomes):
        details = (f"{outcome}{outcome.value or ''}" for outcome in outcomes)
        raise AssertionError("\n".join(["a hang, a crash or a wrong result", *details]))
    return {outcome.rank: outcome.value for outcome in outcomes}


def _list(errors: dict[int, list[Seen]]) -> str:
    return "\n".join(
        f"rank {rank}, in {each.members}: {each.kind} for {each.blamed}: {each.message}"
        for rank, seen in errors.items()
        for each in seen
    )


def _check_blame(errors: dict[int, list[Seen]], trial: Trial, pid: int) -> None:
    """A process id names a rank whatever the group, and so its number, is."""
    unaware = [rank for rank, seen in errors.items() if not seen]
    assert not unaware, f"ranks {unaware} got no error:\n{_list(errors)}"

    def is_right(seen: Seen) -> bool:
        if trial.victim in seen.members and seen.blamed != (seen.members.index(trial.victim),):
            return False
        return re.search(rf"\bpid {pid}\b", seen.message) is not None

    wrong = {rank: [e for e in seen if not is_right(e)] for rank, seen in errors.items()}
    assert not any(wrong.values()), f"these do not blame pid {pid}:\n{_list(wrong)}"
    if trial.kind == "kill, and go on":
        spoiled = [e for seen in errors.values() for e in seen if trial.victim not in e.members]
        assert not spoiled, f"a group without the victim failed:\n{_list(errors)}"


def _await_stop(pid: int) -> None:
    deadline = time.monotonic() + HANG
    while Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "T":
        assert time.monotonic() < deadline, "the victim never reached its moment"
        time.sleep(0.005)


def _begin(me, id, trial, device):
    seen = me.state["seen"] = []

    def note(error):
        details = type(error).__name__, str(error), error.ranks
        seen.append(Seen(workload.current, *details, time.monotonic()))

    workload = Workload(
        id,
        me.rank,
        trial.seed,
        device,
        TIMEOUT,
        call_timeout=FREEZE_TIMEOUT if trial.kind == "long freeze" else None,
        regroups=trial.kind in ("kill", "short freeze"),
        on_error=note if trial.kind == "kill, and go on" else None,
    )
    me.state.update(workload=workload, note=note)


def _suffer(me, trial):
    workload, note = me.state.pop("workload"), me.state.pop("note")
    struck = []
    timer = threading.Timer(trial.delay, lambda: struck.append(_strike(trial)))
    try:
        workload.run(trial.after)
        if me.rank == trial.victim:
            timer.start()
        workload.run(OPERATIONS - trial.after)
        if me.rank == trial.victim:
            timer.join()
            assert struck == [True], "the fault did not happen"
        workload.meet()
    except accl.Error as error:
        note(error)
        workload.close(error)
    else:
        workload.close()
    return me.state.pop("seen")


def _measure(me):
    values.forget()
    return usage.measure()


def _strike(trial: Trial) -> bool:
    if trial.kind != "reset":
        os.kill(os.getpid(), signal.SIGSTOP if "freeze" in trial.kind else signal.SIGKILL)
        return True
    return reset_connections(os.getpid(), random.Random(trial.seed) if trial.seed % 2 else None) > 0
