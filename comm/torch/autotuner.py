"""Runs the search on a DDP model's own steps.

A tuner acts only at the end of a backward pass that reduced gradients, and decides only from counts
of those passes and from times that the ranks have summed. So all ranks switch together.
"""

import itertools
import time
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch

from accl.torch import build, compression, models
from accl.torch.knobs import Choice, Knobs
from accl.torch.search import Search

STEPS = 400
WARM_UP = 4  # By then DDP has rebuilt its buckets, and the optimizer has made its state.
# A trial's first step pays for the switch. Of the other two the faster counts, since one may
# include an evaluation or a checkpoint.
TRIAL_STEPS = 3
# The steps that a model waits for one that has the turn, and has stopped training.
TIMEOUT_STEPS = 50


@dataclass(frozen=True)
class AutotuneStatus:
    done: bool
    steps: int  # Those spent on tuning.
    chosen: dict[str, int | str]  # The best so far, where it differs from the start.
    speedup: float  # Of a step, as measured while tuning.


class _Clock:
    """Times steps where they run: a GPU may be far behind the CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.marks: list[Any] = []

    def mark(self) -> None:
        if self._device.type != "cuda":
            return self.marks.append(time.perf_counter_ns())
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._device))
        self.marks.append(event)

    def take_nanoseconds(self) -> list[int]:
        marks, self.marks = self.marks, []
        if self._device.type != "cuda":
            return [end - start for start, end in itertools.pairwise(marks)]
        marks[-1].synchronize()
        return [round(start.elapsed_time(end) * 1e6) for start, end in itertools.pairwise(marks)]


class Tuner:
    def __init__(self, model: Any, budget: int) -> None:
        self._model = weakref.ref(model, lambda _: self._unwatch())
        self._group = weakref.ref(model.process_group)
        self._backend = models.backend_of(model)
        self._clock = _Clock(model.device)
        self._budget = budget
        self._steps = 0
        self._waited = 0  # Other models' steps since this one's last.
        self._done = False
        self._ousted = False
        self._knobs: Knobs | None = None
        self._search = Search(Choice(), [])
        self._trials = self._search.trials()
        self._watch = build.load_reducer().StepWatch(model.reducer, models.untraced(self.step))

    def status(self) -> AutotuneStatus:
        chosen = self._knobs.changes(self._search.best) if self._knobs else {}
        return AutotuneStatus(self._done, self._steps, chosen, self._search.speedup)

    def step(self) -> None:
        model = self._model()
        if self._done or model is None:
            return
        if model.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return self.abandon("a CUDA graph has captured its buckets")
        if self._ousted:
            return self.finish()
        if not self._take_turn(model):
            return
        self._steps += 1
        if self._knobs and not self._knobs.buckets_fixed and compression.fixes_buckets(model):
            # The hook has seen these buckets, so only the layers below can go back to the best.
            self._search.best = replace(self._search.best, buckets=self._knobs.buckets)
            self._knobs.apply_rule(self._search.best)
            return self._stop_early("it was given a comm hook")
        if self._steps >= self._budget:
            return self.finish()
        if self._steps < WARM_UP:
            return
        seconds: Any = None
        if self._knobs is None:
            self._knobs = Knobs(model)
            self._search = Search(Choice(), self._knobs.all())
            self._trials = self._search.trials()
        else:
            self._clock.mark()
            if len(self._clock.marks) < TRIAL_STEPS:
                return
            seconds = self._agreed_seconds()
        try:
            choice = self._trials.send(seconds)
        except StopIteration:
            return self.finish()
        self._knobs.apply(choice)

    def finish(self) -> None:
        """A collective, which leaves the best choice in force."""
        if self._done:
            return
        model: Any = self._model()
        if self._knobs:
            self._knobs.apply(self._search.best)
        self._end()
        status = self.status()
        chosen = " ".join(f"{name}={value}" for name, value in status.chosen.items())
        verdict = f"chose {chosen}, at {status.speedup:.2f} times the speed"
        verdict = verdict if chosen else "changed nothing: no choice was clearly faster"
        name = type(model.module).__name__
        message = f"autotuning {name} took {status.steps} steps, and {verdict}"
        models.say(model.process_group, message, "info")

    def finish_if_moving_buckets(self) -> None:
        if self._knobs and not self._knobs.buckets_fixed:
            self.finish()

    def abandon(self, reason: str) -> None:
        """Local. It leaves the present trial in force, which is sound but may not be the best."""
        if not self._done:
            self._knobs, self._search = None, Search(Choice(), [])
            self._stop_early(reason)

    def _stop_early(self, reason: str) -> None:
        self._end()
        model: Any = self._model()
        message = f"autotuning of a DDP model stopped early, because {reason}"
        models.say(model.process_group, message)

    def _take_turn(self, model: Any) -> bool:
        """The models of a group share its rules, and each other's time, so they go one by one."""
        holder = _turns.setdefault(model.process_group, self)
        if holder is not self:
            holder._waited += 1
            if holder._waited < TIMEOUT_STEPS:
                return False
            # Its buckets may be in use, so they must wait for its own next step.
            holder._ousted = True
            if holder._knobs:
                holder._knobs.apply_rule(holder._search.best)
            _turns[model.process_group] = self
        self._waited = 0
        return True

    def _agreed_seconds(self) -> float:
        sums = torch.tensor(self._clock.take_nanoseconds(), device="cpu")
        self._backend.allreduce([sums]).wait()
        return float(max(int(sums.min()), 1) / self._backend.size() / 1e9)

    def _unwatch(self) -> None:
        self._watch = None

    def _end(self) -> None:
        self._done = True
        self._unwatch()
        if (group := self._group()) is not None and _turns.get(group) is self:
            del _turns[group]


tuners: weakref.WeakKeyDictionary[Any, Tuner] = weakref.WeakKeyDictionary()
# It keeps a tuner whose model is gone, since ranks do not collect garbage at the same step.
_turns: weakref.WeakKeyDictionary[Any, Tuner] = weakref.WeakKeyDictionary()


def begin(model: Any, budget: int) -> bool:
    """Local, unless the model is being tuned already. Returns whether it can be tuned."""
    reason = models.obstacle(model)
    if reason is None and model.mixed_precision is not None:
        reason = "it uses DDP's own mixed precision"
    if reason:
        message = f"autotuning is off for a DDP model, because {reason}"
        models.warn_once(model.process_group, message)
        return False
    if earlier := tuners.get(model):
        earlier.finish()
    tuners[model] = Tuner(model, budget)
    return True
