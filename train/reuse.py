"""Reuses a frozen module's outputs for the samples that it has seen before."""

import collections
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._utils import _flatten_dense_tensors, _take_tensors
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_flatten, tree_unflatten

from accl.train import _models, _stages
from accl.train._snapshot import RandomState

PLAIN = (type(None), bool, int, float, str)
JOINED_BYTES = 64 << 20  # Of weights that are summed at once.
ADAPTER_STATE = ("scaling", "merged_adapters", "_active_adapter", "_disable_adapters")


class _Form(NamedTuple):
    """Of the outputs for a whole batch."""

    structure: Any
    layouts: list[Any]  # Each tensor's order of axes in memory, on which randn_like() depends.


class Reuse(_stages.Stage):
    """For a module whose tensors, in and out, have a row for each sample, and whose rows never mix.

    Once full it takes no more, since training goes round its data, and would find the oldest gone.
    """

    order = _stages.Order.REUSE

    def __init__(self, most_bytes: int):
        self._most_bytes, self._bytes = most_bytes, 0
        self._rows: dict[Hashable, list[Any]] = {}  # A sample's share of each output.
        self._forms: dict[Hashable, _Form] = {}
        self._weights: object = None
        self._unsuited: set[bool] = set()  # The values of `training` in which it cannot be reused.

    def __call__(self, module: Any, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or module.training in self._unsuited:
            return forward(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        if not (count := _rows_of(leaves)) or not self._is_frozen(module):
            return forward(*args, **kwargs)
        call = _describe(module, leaves, structure)
        digests = [map(tuple, _digests(each).tolist()) for each in _models.tensors_in(leaves)]
        keys = [(call, *own) for own in zip(*digests, strict=True)]
        # The first batch of each size runs whole, to show its form.
        form = self._forms.get((call, count))
        rows = {key: self._rows[key] for key in keys if key in self._rows}
        new = {key: index for index, key in enumerate(keys) if key not in rows}
        if form and not new:
            return _stack([rows[key] for key in keys], form)
        if not form or len(new) == count:
            form, chosen, places = None, leaves, new
        else:
            chosen = [_take(leaf, [*new.values()]) for leaf in leaves]
            places = {key: index for index, key in enumerate(new)}
        some_args, some_kwargs = tree_unflatten(chosen, structure)
        random = RandomState(_models.device_of(module))
        outputs = forward(*some_args, **some_kwargs)
        results, shape = tree_flatten(outputs)
        if random.torch_has_drawn() or _rows_of(results) != _rows_of(chosen):
            self._unsuited.add(module.training)
            _models.say(
                f"diffusion: {type(module).__name__} is not reused: its outputs are random, or "
                "are not one row for each sample"
            )
            return forward(*args, **kwargs) if form else outputs
        for key, index in places.items():
            rows[key] = [_take(leaf, index) for leaf in results]
            size = sum(tensor.nbytes for tensor in _models.tensors_in(rows[key]))
            if self._bytes + size <= self._most_bytes:
                self._rows[key] = rows[key]
                self._bytes += size
        if form:
            return _stack([rows[key] for key in keys], form)
        layouts = [isinstance(leaf, torch.Tensor) and leaf.dim_order() for leaf in results]
        self._forms[call, count] = _Form(shape, layouts)
        return outputs

    def _is_frozen(self, module: nn.Module) -> bool:
        """It also forgets everything if the weights have changed."""
        weights: list[Any] = []
        tensors = []
        before, self._weights = self._weights, None
        for each in module.modules():
            weights.append(each.training)
            if "base_layer" in each._modules:  # PEFT scales, switches and merges its adapters.
                weights += [repr(vars(each).get(name)) for name in ADAPTER_STATE]
            if isinstance(each, _BatchNorm) and each.training:
                return False
            for tensor in (*each._parameters.values(), *each._buffers.values()):
                if tensor is not None:
                    # Under FSDP or ZeRO-3, a rank that skipped the module would hang the others.
                    if tensor.requires_grad or _models.is_sharded(tensor) or not tensor.numel():
                        return False
                    weights.append((tensor.data_ptr(), tensor._version))
                    tensors.append(tensor)
        # Fused optimizers and edits through .data leave no other mark.
        if sums := [*_checksums(tensors)]:
            weights += torch.stack([each.to(sums[0].device) for each in sums]).tolist()
        if weights != before:
            self._rows, self._bytes = {}, 0
        self._weights = weights
        return True


def _checksums(tensors: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Of their bits. Tensors are joined, since a sum for each would take milliseconds to launch."""
    groups = collections.defaultdict(list)
    for tensor in tensors:
        if not tensor.is_meta:
            groups[tensor.device, tensor.dtype].append(tensor)
    for group in groups.values():
        for some in _take_tensors(group, JOINED_BYTES):  # type: ignore[no-untyped-call]
            # Torch sums 64-bit words without a copy. The padding also aligns a lone tensor.
            padding = some[0].new_zeros(8 - sum(each.numel() for each in some) % 8)
            yield _flatten_dense_tensors([*some, padding]).view(torch.int64).sum()  # type: ignore[no-untyped-call]


def _rows_of(leaves: list[Any]) -> int:
    """0 unless all tensors have as many, none wants a gradient, and the rest is plain."""
    tensors = _models.tensors_in(leaves)
    counts = {len(each) if each.dim() and not each.requires_grad else 0 for each in tensors}
    is_plain = all(isinstance(leaf, (torch.Tensor, *PLAIN)) for leaf in leaves)
    return counts.pop() if is_plain and len(counts) == 1 else 0


def _describe(module: nn.Module, leaves: list[Any], structure: Any) -> Hashable:
    """All that a call's samples share."""
    device = _models.device_of(module).type
    return (
        module.training,
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
        str(structure),
        tuple((e.shape[1:], e.dtype) if isinstance(e, torch.Tensor) else e for e in leaves),
    )


def _digests(tensor: torch.Tensor) -> torch.Tensor:
    """Two random sums of each row's bits, modulo 2**64, taken where the tensor is.

    The words have 16 bits, so two rows that differ share both sums with odds under 2**-96.
    """
    rows = tensor.reshape(len(tensor), -1).contiguous()
    words = rows.view(torch.int16 if rows.element_size() > 1 else torch.int8)
    factors = _factors(words.shape[1], words.device)
    return torch.stack([(words * each).sum(dim=1) for each in factors], dim=1)


@functools.lru_cache(maxsize=8)
def _factors(count: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(count)
    factors = torch.empty(2, count, dtype=torch.int64, device=device)
    return factors.random_(-(2**63), None, generator=generator)


def _take(leaf: Any, rows: int | list[int]) -> Any:
    return leaf[rows].clone() if isinstance(leaf, torch.Tensor) else leaf


def _stack(rows: list[list[Any]], form: _Form) -> Any:
    def join(column: Any, layout: Any) -> Any:
        if not layout:
            return column[0]
        stacked = torch.stack(column)
        where: Any = {"dtype": stacked.dtype, "device": stacked.device}
        return torch.empty_permuted(stacked.shape, layout, **where).copy_(stacked)

    return tree_unflatten(map(join, zip(*rows, strict=True), form.layouts), form.structure)
