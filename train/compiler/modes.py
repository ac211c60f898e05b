"""The ways to run a forward pass other than eagerly."""

import contextlib
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from accl.train import _models, _stages
from accl.train.compiler import cuda_graphs
from accl.train.compiler.replay import Replayable

EAGER, CHANNELS_LAST = "eager", "channels-last"
WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")
MODES = (CHANNELS_LAST, "default", *WITH_CUDA_GRAPHS, "max-autotune-no-cudagraphs")

INDUCTOR_OPTIONS = {
    "max_autotune_report_choices_stats": False,
    "autotune_num_choices_displayed": 0,
}

_numbers = itertools.count()


@dataclass(frozen=True)
class Settings:
    modes: tuple[str, ...] | None
    backend: Callable[..., Any]
    seconds: float

    @property
    def is_inductor(self) -> bool:
        return self.backend is torch._dynamo.lookup_backend("inductor")

    def modes_for(self, module: nn.Module, whole: bool, cuda: bool, graphs: bool) -> list[str]:
        """In the order of what they cost to try. `graphs` says whether CUDA graphs are safe."""
        if self.modes is not None:
            return [mode for mode in self.modes if graphs or mode not in WITH_CUDA_GRAPHS]
        convolves = any(isinstance(each, nn.Conv2d) for each in module.modules())
        modes = [CHANNELS_LAST, "default"] if convolves else ["default"]
        if whole and cuda and self.is_inductor:
            modes += WITH_CUDA_GRAPHS if graphs else ["max-autotune-no-cudagraphs"]
        return modes


class Runner:
    """Runs the forward of any module of one kind, in one mode."""

    compilations = 0  # How many calls had to compile something.
    outgrown: str | None = None  # What the job has begun to do that this mode cannot.

    def __call__(self, module: nn.Module, forward: _stages.Forward, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def close(self) -> None:
        """Frees its code and its CUDA graphs."""


class ChannelsLast(Runner):
    """Eager mode, on images in the layout that tensor cores want. The weights keep theirs."""

    def __call__(self, module: nn.Module, forward: _stages.Forward, args: Any, kwargs: Any) -> Any:
        args, kwargs = _with_layout((args, kwargs), torch.channels_last)
        return _with_layout(forward(*args, **kwargs), torch.contiguous_format)


class Compiled(Runner):
    def __init__(
        self,
        settings: Settings,
        mode: str,
        *,
        whole: bool,
        fullgraph: bool,
        dynamic: bool,
        eager_masks: bool,
    ):
        """With `eager_masks`, dropout draws as in eager mode, so that a seed means the same."""
        self._settings, self._mode = settings, mode
        # Or a block that notes anything on the side could not be compiled inside a checkpoint.
        tracing = {"skip_fwd_side_effects_in_bwd_under_checkpoint": True}
        if not whole:  # Dynamo cuts graphs so that DDP can send early. Blocks are small already.
            tracing["optimize_ddp"] = False
        self._options = INDUCTOR_OPTIONS | {"fallback_random": eager_masks}
        self._graphs = 0
        # Without guards on hooks, one that is added later would never run. But Dynamo's take half
        # a millisecond of each ResNet-50 step, so they are only in the code for a module with some.
        self._code = {
            has_hooks: _Code(
                lambda graph, inputs: self._compile(graph, inputs),
                tracing | {"skip_nnmodule_hook_guards": not has_hooks},
                fullgraph,
                dynamic,
            )
            for has_hooks in (False, True)
        }
        self._hooks: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()

    def __call__(self, module: nn.Module, forward: _stages.Forward, args: Any, kwargs: Any) -> Any:
        if (tables := self._hooks.get(module)) is None:
            tables = self._hooks[module] = _models.inner_hook_tables(module)
        before, code = self._graphs, self._code[any(tables)]
        try:
            with code.tracing:
                if self._mode in WITH_CUDA_GRAPHS:
                    return cuda_graphs.run(lambda: code.run(forward, args, kwargs))
                return code.run(forward, args, kwargs)
        finally:
            self.compilations += self._graphs != before

    def close(self) -> None:
        for code in self._code.values():
            code.close()

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        self._graphs += 1
        self._hooks.clear()  # The job may have added layers.
        replayable = Replayable(graph, inputs, self._mode in WITH_CUDA_GRAPHS, self._outgrow)
        options = {}
        if self._settings.is_inductor:
            options["config_patches"] = (
                torch._inductor.list_mode_options(self._mode) | self._options
            )
        with _safe_backward():
            return replayable.around(self._settings.backend(graph, inputs, **options))

    def _outgrow(self, reason: str) -> None:
        self.outgrown = reason


class _Code:
    """Dynamo keeps its cache, its limit and its guesses about shapes by code object and name."""

    def __init__(
        self, backend: Callable[..., Any], tracing: dict[str, bool], fullgraph: bool, dynamic: bool
    ):
        self.tracing = torch._dynamo.config.patch(tracing)
        self._code = _enter.__code__.replace(co_name=f"accl_compiled_{next(_numbers)}")
        function = types.FunctionType(self._code, globals())
        self.run = torch.compile(function, backend=backend, fullgraph=fullgraph, dynamic=dynamic)

    def close(self) -> None:
        torch._dynamo.reset_code(self._code)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _safe_backward() -> Iterator[None]:
    """It is compiled at once, since an error in the job's backward() could not be caught.

    It must also not overwrite saved tensors, which would forbid retain_graph. Torch's option for
    that would have to stay off for the whole process.
    """
    from torch._functorch._aot_autograd import graph_compile

    with (
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
    ):
        yield


def _enter(forward: _stages.Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _with_layout(tree: Any, layout: torch.memory_format) -> Any:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        is_image = tensor.dim() == 4 and tensor.is_floating_point()
        return tensor.contiguous(memory_format=layout) if is_image else tensor

    return tree_map_only(torch.Tensor, convert, tree)
