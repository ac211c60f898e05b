"""Takes a model from watching its first steps, through trials and agreement, to its mode."""

import contextlib
import gc
import os
import platform
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from accl._text import count, log
from accl.train import _models, _stages
from accl.train.compiler import cuda_graphs, regions, remembered
from accl.train.compiler.agreement import Agreement, Decision, Report
from accl.train.compiler.modes import EAGER, WITH_CUDA_GRAPHS, Settings
from accl.train.compiler.replay import DOUBLE_BACKWARD
from accl.train.compiler.search import Known, Search

# By then the optimizer has its memory, DDP has its buckets, and varying shapes have shown.
WATCHED_STEPS = 2
# Dynamic shapes are worth their compilation once this many steps, and this share, ran eagerly.
LEAST_MISSES, LEAST_MISSED_SHARE = 3, 0.1
MOST_RECOMPILATIONS = 4

_held = 0


@dataclass(frozen=True)
class CompileStatus:
    done: bool  # False while it watches, tries, or waits for other ranks' times.
    modes: dict[str, str]  # For the model, or for each kind of its blocks.
    seconds: dict[str, dict[str, float]]  # A step's, in each of those, by mode.
    blocks: bool
    dynamic: bool
    remembered: bool  # Whether an earlier run made the choice.
    reason: str | None  # Why a mode was ruled out, or given up.


@contextlib.contextmanager
def held() -> Iterator[None]:
    """For passes that measure a model, and are not steps of the job."""
    global _held
    _held += 1
    try:
        yield
    finally:
        _held -= 1


class _Pass:
    """Lives as long as a forward pass's graph does."""


class Tuner(_stages.Stage):
    order = _stages.Order.COMPILE

    def __init__(self, settings: Settings):
        self._settings = settings
        self._steps = self._misses = 0
        self._first: Hashable = None  # The first step's signature.
        self._dynamic = self._done = self._was_known = False
        self._graphs = True
        self._reason: str | None = None
        self._unfinished: weakref.WeakSet[_Pass] = weakref.WeakSet()
        self._search: Search | None = None
        self._agreement: Agreement | None = None
        self._seconds: dict[str, dict[str, float]] = {}
        self._key = ""

    def status(self) -> CompileStatus:
        search = self._search
        kinds = search.kinds if search else {}
        return CompileStatus(
            done=self._done,
            modes={name: kind.mode for name, kind in kinds.items()},
            seconds=self._seconds,
            blocks=bool(search and search.split_because),
            dynamic=self._dynamic,
            remembered=self._was_known,
            reason=self._reason,
        )

    def __call__(self, module: Any, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or _held:
            return forward(*args, **kwargs)
        if torch._C._current_graph_task_id() != -1:  # A checkpoint is running it again.
            return self._run(module, forward, args, kwargs)
        self._steps += 1
        # A checkpoint must find the code that it ran before, so modes change only between steps.
        if not self._unfinished:
            self._advance(module)
        if self._search or self._done:
            outputs = self._run(module, forward, args, kwargs)
        else:
            outputs = self._watch_or_try(module, forward, args, kwargs)
        self._follow(module, outputs)
        return outputs

    def _run(self, module: nn.Module, forward: _stages.Forward, args: Any, kwargs: Any) -> Any:
        whole = self._search and self._search.whole
        return whole.run(module, forward, args, kwargs) if whole else forward(*args, **kwargs)

    def _watch_or_try(self, module: Any, forward: _stages.Forward, args: Any, kwargs: Any) -> Any:
        signature = regions.signature(module, args, kwargs)
        self._first = self._first or signature
        self._dynamic |= signature != self._first
        if self._steps <= WATCHED_STEPS:
            return forward(*args, **kwargs)
        names = [_models.kind_of(module), *(name for name, _ in module.named_parameters())]
        self._key = self._describe_job(module, signature)
        self._agreement = agreement = Agreement(regions.digest(names))
        known = agreement.first("known", remembered.load(self._key))
        self._was_known = known is not None
        self._search = search = Search(
            self._settings, self._dynamic, self._graphs, known and Known(*known)
        )
        try:
            return search.run(module, forward, args, kwargs)
        finally:
            agreement.post(Report(agreement.rank, search.report(), search.faults))

    def _advance(self, module: nn.Module) -> None:
        if self._search is None:
            return
        if self._agreement:
            if decision := self._agreement.poll():
                self._adopt(module, self._search, decision, self._agreement.rank)
            return
        kinds = self._search.kinds.values()
        runners = [runner for kind in kinds for runner in kind.candidates.values()]
        if reason := next(filter(None, (runner.outgrown for runner in runners)), None):
            self._give_up(module, reason)
            return
        self._misses += any(kind.missed for kind in kinds)
        for kind in kinds:
            kind.missed = False
        churns = any(
            runner.compilations > len(kind.signatures) + MOST_RECOMPILATIONS
            for kind in kinds
            for runner in kind.candidates.values()
        )
        if churns and self._dynamic:
            self._give_up(module, "it keeps recompiling, even with dynamic shapes")
        elif churns or self._misses >= max(LEAST_MISSES, LEAST_MISSED_SHARE * self._steps):
            self._drop_code()
            self._search, self._done, self._dynamic, self._misses = None, False, True, 0

    def _adopt(self, module: nn.Module, search: Search, decision: Decision, rank: int) -> None:
        for name, kind in search.kinds.items():
            kind.choose(decision.choice.get(name, EAGER))
        if search.whole and search.whole.mode in WITH_CUDA_GRAPHS:
            cuda_graphs.enroll(module)
        gc.collect()  # The other modes' code may hold GPU memory.
        self._agreement, self._done = None, True
        self._seconds, self._reason = decision.seconds, decision.fault
        # A fault may be mended by the next run, and should be reported again if it is not.
        if not decision.fault and not self._was_known:
            remembered.save(self._key, Known(decision.choice, search.eager_masks))
        if rank == decision.speaker:
            text = f"compile: {_models.kind_of(module)} {self._summarize(search, decision)}"
            log(text, "warning" if decision.fault else "info")

    def _summarize(self, search: Search, decision: Decision) -> str:
        chosen = {kind: mode for kind, mode in decision.choice.items() if mode != EAGER}
        if not chosen:
            why = "an earlier run found it quickest" if self._was_known else "no mode is quicker"
            return f"stays in eager mode: {decision.fault or why}"
        eager = sum(decision.seconds[kind][EAGER] for kind in chosen)
        ours = sum(decision.seconds[kind][mode] for kind, mode in chosen.items())
        text = f"runs in mode {' and '.join(sorted(set(chosen.values())))}"
        if search.split_because:
            blocks = sum(kind.count for name, kind in search.kinds.items() if name in chosen)
            text += f", in {count(blocks, 'block')} ({search.split_because})"
        text += ", with dynamic shapes" * self._dynamic + ", as remembered" * self._was_known
        text += f": {ours * 1e3:.1f} ms against {eager * 1e3:.1f} ms in eager mode"
        return f"{text}; {decision.fault}" if decision.fault else text

    def _follow(self, module: nn.Module, outputs: Any) -> None:
        """Learns when the job runs this pass's backward, and how."""
        this = _Pass()

        def on_backward(_: torch.Tensor) -> None:
            self._unfinished.discard(this)
            self._graphs &= not torch._C._autograd._get_current_graph_task_keep_graph()
            if torch.is_grad_enabled() and not self._done:
                self._give_up(module, DOUBLE_BACKWARD)

        for output in _models.tensors_in(outputs):
            if output.grad_fn:
                output.register_hook(on_backward)  # type: ignore[no-untyped-call]
                self._unfinished.add(this)

    def _give_up(self, module: nn.Module, reason: str) -> None:
        self._drop_code()
        self._agreement, self._done, self._reason = None, True, reason
        _models.say(f"compile: {_models.kind_of(module)} stays in eager mode: {reason}", "warning")

    def _drop_code(self) -> None:
        for kind in self._search.kinds.values() if self._search else ():
            kind.choose(EAGER)

    def _describe_job(self, module: nn.Module, signature: Any) -> str:
        """A digest of all that could change which mode is quickest."""
        device, settings = _models.device_of(module), self._settings
        cores = platform.machine(), os.cpu_count(), torch.get_num_threads()
        return regions.digest(
            [
                str(module),
                [(each.dtype, each.requires_grad) for each in module.parameters()],
                [_stages.orders(each) for each in module.modules()],
                signature[:2] if self._dynamic else signature,
                torch.cuda.get_device_name(device) if device.type == "cuda" else cores,
                dist.get_world_size() if dist.is_initialized() else 1,
                (torch.__version__, settings.modes, getattr(settings.backend, "__name__", "")),
                self._graphs,
            ]
        )
