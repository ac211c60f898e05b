"""One rank's trials of every mode, on the whole model or else on its blocks."""

import gc
import time
from typing import Any, NamedTuple

import torch
from torch import nn

from accl.train import _models, _stages
from accl.train.compiler import cuda_graphs, regions
from accl.train.compiler.modes import CHANNELS_LAST, EAGER, ChannelsLast, Compiled, Runner, Settings
from accl.train.compiler.regions import Block, Kind
from accl.train.compiler.trial import Trial, Unfit

Choice = dict[str, str]  # A mode for each kind of region.
AUTOTUNING_COST = 3  # Its compilation takes about this many times as long as another mode's.


class Known(NamedTuple):
    modes: Choice
    eager_masks: bool


class Search:
    def __init__(self, settings: Settings, dynamic: bool, graphs: bool, known: Known | None):
        """With `known`, which an earlier run chose, it tries only that."""
        self._settings, self._dynamic, self._graphs = settings, dynamic, graphs
        self._known = known.modes if known else None
        # Once a mode has drawn other masks anyway, the rest may use the compiler's quicker way.
        self.eager_masks = known.eager_masks if known else True
        self._deadline = time.monotonic() + settings.seconds
        self._longest_mode = 0.0
        self.kinds: dict[str, Kind] = {}
        self.whole: Kind | None = None
        self.faults: list[str] = []  # Why modes were ruled out.
        self.split_because: str | None = None

    def run(self, model: nn.Module, forward: _stages.Forward, args: Any, kwargs: Any) -> Any:
        """Returns the outputs of the job's own pass, which is eager."""
        blocks = [
            block
            for block in _models.repeated_blocks(model).values()
            if not _models.gathers_inside(block)
        ]
        if self._known is not None and set(self._known.values()) <= {EAGER}:
            return forward(*args, **kwargs)
        if _models.gathers_inside(model):
            self.split_because = "the model is sharded"
            self.faults += [] if blocks else ["its weights are gathered layer by layer as it runs"]
        elif self._known and regions.name_kind(model) not in self._known:
            self.split_because = "an earlier run did so"
        else:
            kind = self._try(model, forward, args, kwargs, whole=True, fullgraph=bool(blocks))
            if blocks and self.faults and kind.candidates.keys() <= {CHANNELS_LAST}:
                self.split_because = f"as a whole: {self.faults[0].split(' failed: ')[-1]}"
                self.kinds, self.faults = {}, []
            else:
                self.whole, blocks = kind, []
        stages = [Block() for _ in blocks]
        for block, stage in zip(blocks, stages, strict=True):
            stage.try_out = self._try
            _stages.add(block, stage)
        hooks = [block.register_forward_hook(self._watch_backward) for block in blocks]
        try:
            return forward(*args, **kwargs)
        finally:
            for stage, hook in zip(stages, hooks, strict=True):
                stage.try_out = None
                hook.remove()

    def _watch_backward(self, _block: nn.Module, _inputs: Any, outputs: Any) -> None:
        """A model may differentiate its blocks in its own forward pass, as for forces."""

        def on_backward(_: torch.Tensor) -> None:
            if torch.is_grad_enabled():
                self.faults = ["it takes gradients of gradients"]
                for kind in self.kinds.values():
                    kind.choose(EAGER)
                    kind.seconds = {}

        for output in _models.tensors_in(outputs):
            if output.grad_fn:
                output.register_hook(on_backward)  # type: ignore[no-untyped-call]

    def report(self) -> dict[str, dict[str, float]]:
        """A step's seconds in each kind of region, by mode."""
        return {
            name: {mode: seconds * kind.count for mode, seconds in kind.seconds.items()}
            for name, kind in self.kinds.items()
        }

    def _try(
        self,
        module: nn.Module,
        forward: _stages.Forward,
        args: Any,
        kwargs: Any,
        whole: bool = False,
        fullgraph: bool = False,
    ) -> Kind:
        name = regions.name_kind(module)
        kind = self.kinds.setdefault(name, Kind(name, self._dynamic))
        kind.count += 1
        kind.signatures.add(regions.signature(module, args, kwargs))
        if kind.count > 1 or (self._known is not None and self._known.get(name, EAGER) == EAGER):
            return kind
        try:
            trial = Trial(module, forward, args, kwargs)
            graphs = whole and self._graphs and self._suits_graphs(module, trial, (args, kwargs))
            modes = self._settings.modes_for(module, whole, trial.device.type == "cuda", graphs)
            for mode in modes:
                if self._known is None or self._known[name] == mode:
                    self._try_mode(kind, trial, mode, whole, fullgraph)
            if kind.candidates:
                kind.seconds = trial.time({EAGER: None, **kind.candidates})
        except Exception as error:
            self.faults.append(regions.describe(error))
            kind.choose(EAGER)
        return kind

    def _try_mode(self, kind: Kind, trial: Trial, mode: str, whole: bool, fullgraph: bool) -> None:
        start = time.monotonic()
        if mode == CHANNELS_LAST:
            runner: Runner = ChannelsLast()
        else:
            # The later modes are variants of the first, and would fail as it did.
            if kind.cannot_compile:
                return
            has_compiled = bool(kind.candidates.keys() - {CHANNELS_LAST})
            expected = self._longest_mode * (AUTOTUNING_COST if "autotune" in mode else 1)
            if has_compiled and start + expected > self._deadline:
                return
            runner = Compiled(
                self._settings,
                mode,
                whole=whole,
                fullgraph=fullgraph,
                dynamic=self._dynamic,
                eager_masks=self.eager_masks,
            )
        try:
            same_masks = trial.check(runner)
            if isinstance(runner, Compiled) and runner.compilations != 1:
                raise Unfit(
                    "it compiles anew at each call"
                    if runner.compilations
                    else "none of it was compiled"
                )
            if mode == CHANNELS_LAST and not same_masks:
                raise Unfit("masks follow the layout")
            self.eager_masks &= same_masks
            kind.candidates[mode] = runner
            self._longest_mode = max(self._longest_mode, time.monotonic() - start)
            return
        except Exception as error:
            # A model that views its images cannot take another layout, and that is no fault.
            if mode != CHANNELS_LAST:
                self.faults.append(f"mode {mode} failed: {regions.describe(error)}")
                kind.cannot_compile = mode == "default"
        runner.close()
        gc.collect()  # The error's frames held the pass's tensors.

    def _suits_graphs(self, module: nn.Module, trial: Trial, inputs: Any) -> bool:
        """Only if no tensors leave the model but its outputs and its weights' gradients."""
        return (
            trial.device.type == "cuda"
            and not self._dynamic
            and not trial.has_side_effects
            and not any(each.requires_grad for each in _models.tensors_in(inputs))
            and not any(each._forward_hooks for each in list(module.modules())[1:])
            and not torch._C._autograd._top_saved_tensors_default_hooks(False)
            and cuda_graphs.fit(trial.device, trial.held_bytes)
        )
