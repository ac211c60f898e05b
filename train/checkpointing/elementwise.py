"""Recomputes only a block's cheap results: casts, products and activations.

Autograd keeps the inputs of those operations anyway, for their own gradients. So a tensor that one
of them made need not be kept too: the backward pass makes it again when it needs it. That takes
more than half of a transformer block's bytes under autocast, and runs no matrix product twice.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from accl.train import _models, _stages
from accl.train.checkpointing import stage

# From what an autograd node has saved, by the node's name.
_REMAKERS: dict[str, Callable[[Any], torch.Tensor]] = {
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "SiluBackward0": lambda node: functional.silu(node._saved_self),
    "GeluBackward0": lambda node: functional.gelu(
        node._saved_self, approximate=node._saved_approximate
    ),
}
_COSTLY = (
    "mm",
    "addmm",
    "bmm",
    "convolution",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


class _Recipe:
    """Makes a tensor once for all that saved it. It ends with the last of their nodes."""

    def __init__(self, make: Callable[[], torch.Tensor]):
        self._make = make
        self._made: torch.Tensor | None = None

    def __call__(self) -> torch.Tensor:
        if self._made is not None:
            return self._made
        with torch.no_grad(), torch._C._DisableAutocast():
            made = self._make()
        is_in_backward = torch._C._current_graph_task_id() != -1
        if not (is_in_backward and torch._C._autograd._get_current_graph_task_keep_graph()):
            self._made = made
        return made


class _Dropped(NamedTuple):
    recipe: _Recipe
    base: tuple[torch.Size, tuple[int, ...]]  # The shape and strides of what the recipe made first.
    view: tuple[torch.Size, tuple[int, ...], Any]


class _Kept(NamedTuple):
    tensor: torch.Tensor
    version: int


class Hooks:
    """For the tensors that one forward pass saves."""

    def __init__(self) -> None:
        self._recipes: weakref.WeakValueDictionary[Any, _Recipe] = weakref.WeakValueDictionary()
        self._first_node = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]

    def run(self, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)
        with hooks, stage.no_autocast_cache():
            return forward(*args, **kwargs)

    def _pack(self, tensor: torch.Tensor) -> _Dropped | _Kept:
        base = tensor if tensor._base is None else tensor._base
        is_plain = type(base) is torch.Tensor and base.layout == torch.strided
        is_as_made = is_plain and not base._version and base.dtype == tensor.dtype
        if is_as_made and not tensor.is_complex() and (recipe := self._recipe(base)):
            view = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()
            return _Dropped(recipe, (base.shape, base.stride()), view)
        return _Kept(tensor.detach(), tensor._version)

    def _recipe(self, tensor: torch.Tensor) -> _Recipe | None:
        node: Any = tensor.grad_fn
        if not self._is_of_this_pass(node) or node.name() != "ToCopyBackward0":
            return self._remaking(node)
        ((source, _),) = node.next_functions
        original: Callable[[], torch.Tensor] | None
        if hasattr(source, "variable"):  # A weight, which outlasts the pass.
            original = functools.partial(_unchanged, source.variable, source.variable._version)
        elif not (original := self._remaking(source)):
            return None
        where = tensor.device, tensor.dtype
        # Autocast casts an input once for each layer that takes it. They can share one.
        return self._recipes.setdefault((source, *where), _Recipe(lambda: original().to(*where)))

    def _remaking(self, node: Any) -> _Recipe | None:
        if not self._is_of_this_pass(node) or (remake := _REMAKERS.get(node.name())) is None:
            return None
        # A product keeps each factor only for the other's gradient.
        if node.name() == "MulBackward0" and not all(edge[0] for edge in node.next_functions):
            return None
        return self._recipes.setdefault(node, _Recipe(functools.partial(remake, node)))

    def _is_of_this_pass(self, node: Any) -> bool:
        """What came before is the block's input, which others hold."""
        return node is not None and node._sequence_nr() >= self._first_node


class Rehearsal(Hooks):
    """It also keeps what it drops, to show whether that can be made again."""

    def __init__(self) -> None:
        super().__init__()
        self._dropped: list[tuple[_Dropped, torch.Tensor]] = []

    def remake(self) -> None:
        for dropped, _ in self._dropped:
            dropped.recipe()

    def is_exact(self) -> bool:
        """Not if the block edits a result unseen by autograd, as some quantizers do."""
        return all(torch.equal(_unpack(dropped), tensor) for dropped, tensor in self._dropped)

    def close(self) -> None:
        self._dropped.clear()  # Their nodes lead back here, where the collector cannot see.

    def _pack(self, tensor: torch.Tensor) -> _Dropped | _Kept:
        if isinstance(saved := super()._pack(tensor), _Dropped):
            self._dropped.append((saved, tensor))
        return saved


def _unchanged(tensor: torch.Tensor, version: int) -> torch.Tensor:
    """Autograd leaves this check to whoever has hooks."""
    if tensor._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: a {tensor.dtype} tensor of {list(tensor.shape)}"
        )
    return tensor.detach()


def _unpack(saved: _Dropped | _Kept) -> torch.Tensor:
    if isinstance(saved, _Kept):
        return _unchanged(*saved)
    made, (shape, strides) = saved.recipe(), saved.base
    if made.stride() != strides or made.storage_offset():
        made = made.new_empty_strided(shape, strides).copy_(made)
    return made.as_strided(*saved.view)


_keeping_costly_results = functools.partial(
    create_selective_checkpoint_contexts,
    [getattr(torch.ops.aten, name).default for name in _COSTLY],
)


class Elementwise(stage.Checkpoint):
    order = _stages.Order.ELEMENTWISE

    def __call__(self, module: Any, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return Hooks().run(forward, *args, **kwargs)
        if self.stateful or any(_models.is_a(each, "Cache") for each in (*args, *kwargs.values())):
            return torch.compiler.disable(self.__call__)(module, forward, *args, **kwargs)  # type: ignore[no-untyped-call]
        # Compiled code has no such nodes, and is told the same in torch's own way.
        return checkpoint(
            lambda *given: forward(*given, **kwargs),
            *args,
            use_reentrant=False,
            context_fn=_keeping_costly_results,
        )

    def for_copy(self) -> "Elementwise":
        return Elementwise(self.stateful)
