"""Runs a compiled graph's backward pass eagerly, when the compiled one cannot serve.

Compiled code has no second derivative, and a CUDA graph's backward pass overwrites what a second
one would need. A job may first ask for either at any step, and says so only in its backward().
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from accl.train import _models
from accl.train._snapshot import TorchRandomState

DOUBLE_BACKWARD = "the job takes gradients of gradients"
KEPT_GRAPH = "the job keeps its graph for a second backward pass, which CUDA graphs forbid"


class Replayable:
    """What a backend made of a graph. `on_replay` is told why it could not serve."""

    def __init__(
        self,
        graph: torch.fx.GraphModule,
        inputs: Sequence[Any],
        runs_once: bool,
        on_replay: Callable[[str], None],
    ):
        """Before the backend gets the graph. With `runs_once`, retain_graph needs a replay too."""
        self.graph, self.runs_once, self.on_replay = graph, runs_once, on_replay
        tensors = {place: each for place, each in enumerate(inputs) if torch.is_tensor(each)}
        devices = [each.device for each in tensors.values()]
        self.device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        # The rest are the module's own, and there are too many to look at in each step.
        self.activations = [
            place
            for place, each in tensors.items()
            if not isinstance(each, nn.Parameter)
            and not getattr(each, "_dynamo_static_input_type", None)
        ]
        kind = self.device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            first_node = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
            this = _Pass(self, inputs)
            outputs = compiled(*inputs)
            this.follow(outputs, first_node)
            return outputs

        return run


class _Pass:
    def __init__(self, code: Replayable, inputs: Sequence[Any]):
        self._code, self._inputs = code, list(inputs)
        self._versions = [inputs[place]._version for place in code.activations]
        self._random = TorchRandomState(code.device)
        self._numbers: dict[int, int] = {}  # Among the node's outputs, by the graph's.
        self._is_taken_over = False
        # A checkpoint or an offload is there to free them.
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            for place in code.activations:
                self._inputs[place] = weakref.ref(inputs[place])

    def follow(self, outputs: Sequence[Any], first_node: int) -> None:
        node = None
        bases = []
        for place, output in enumerate(outputs):
            if not torch.is_tensor(output):
                continue
            if _is_compiled(output.grad_fn, first_node):
                node, self._numbers[place] = output.grad_fn, output.output_nr
            elif output._base is not None and _is_compiled(output._base.grad_fn, first_node):
                bases.append(output._base.output_nr)
        # With a view of what the graph does not return, the replay would have no such output.
        if node is not None and set(bases) <= set(self._numbers.values()):
            node.register_prehook(self._before_backward)

    def _before_backward(self, _: object) -> None:
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        if torch.is_grad_enabled() or (keeps_graph and self._code.runs_once):
            self._take_over(torch._C._current_autograd_node())
        elif not keeps_graph and not self._is_taken_over:
            self._inputs = []  # The job may keep its loss, and so this, until the next step.

    def _take_over(self, node: Any) -> None:
        """Unless the inputs are gone or changed. Torch then says what it cannot do."""
        self._code.on_replay(DOUBLE_BACKWARD if torch.is_grad_enabled() else KEPT_GRAPH)
        inputs = [each() if isinstance(each, weakref.ref) else each for each in self._inputs]
        if not inputs or self._versions != [
            getattr(inputs[place], "_version", None) for place in self._code.activations
        ]:
            return
        places = {
            get_gradient_edge(each)[:2]: place
            for place, each in enumerate(inputs)
            if torch.is_tensor(each) and each.requires_grad
        }
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        if not all(edge in places for edge in edges):
            return
        sources = iter(places[edge] for edge in edges)
        wanted = [next(sources) if needs else None for needs in node.needs_input_grad]
        self._inputs, self._is_taken_over = inputs, True
        # The engine calls one of these, by torch's version.
        node.apply_boxed = functools.partial(self._backward, wanted)
        node.apply = lambda *gradients: self._backward(wanted, gradients)

    def _backward(self, wanted: list[int | None], gradients: Sequence[Any]) -> tuple[Any, ...]:
        code, creates_graph = self._code, torch.is_grad_enabled()
        now = TorchRandomState(code.device)
        self._random.restore()
        try:
            with torch.enable_grad(), torch.autocast(*code.autocast):
                inputs = [_stand_in(each) for each in self._inputs]
                outputs = _WithoutCheckpoints(code.graph).run(*inputs)
        finally:
            now.restore()
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._inputs = []
        # An output that the graph returns twice has one gradient.
        roots = {number: outputs[place] for place, number in self._numbers.items()}
        roots = {n: root for n, root in roots.items() if gradients[n] is not None}
        places = [place for place in wanted if place is not None]
        found = torch.autograd.grad(
            list(roots.values()),
            [inputs[place] for place in places],
            [gradients[number] for number in roots],
            create_graph=creates_graph,
            allow_unused=True,
        )
        by_place = dict(zip(places, found, strict=True))
        return tuple(None if place is None else by_place[place] for place in wanted)


class _WithoutCheckpoints(torch.fx.Interpreter):
    """A graph's checkpoints are for the compiler. Run eagerly, they draw new masks in backward."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.higher_order.tag_activation_checkpoint:
            return _WithoutCheckpoints(args[0]).run(*args[1:])
        return super().call_function(target, args, kwargs)


def _is_compiled(node: Any, first_node: int) -> bool:
    """By this pass. A backend that leaves autograd to torch makes no such node."""
    return _models.is_a(node, "CompiledFunctionBackward") and node._sequence_nr() >= first_node


def _stand_in(given: Any) -> Any:
    """Gradients stop at a view, short of hooks and of earlier layers. Statistics move in a copy."""
    if not torch.is_tensor(given):
        return given
    return given.view_as(given) if given.requires_grad else given.clone()
