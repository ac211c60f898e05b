"""Attention within each of several sequences that lie end to end."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

KEYWORD = "accl_sequences"  # Transformers passes a model's extra keywords down to its attention.
FLASH_WIDEST_HEAD = 192  # Of those that all GPUs from Ampere on can differentiate.


class Sequences(NamedTuple):
    """Tensors alone, so that compiled code does not depend on their values."""

    bounds: torch.Tensor  # Where each sequence starts, and the last one ends.
    filled: torch.Tensor  # A row for each sequence, with True for each of its tokens.
    cells: torch.Tensor  # Each token's place in `filled`, flattened.
    seeing: torch.Tensor | None  # False for a token that attends to nothing.


@functools.cache
def install(implementation: str, module_name: str) -> None:
    """Wraps the function that a model looks up. Calls without KEYWORD go through unchanged."""
    if implementation == "eager":
        module: Any = sys.modules[module_name]
        module.eager_attention_forward = _or_packed(module.eager_attention_forward)
    else:
        _install_in_table(implementation)


@functools.cache
def _install_in_table(implementation: str) -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(implementation, _or_packed(AttentionInterface()[implementation]))


def _or_packed(theirs: Callable[..., Any]) -> Callable[..., Any]:
    def attention(module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        sequences = kwargs.get(KEYWORD)
        if sequences is None:
            return theirs(module, query, key, value, *args, **kwargs)
        dropout, scale = kwargs.get("dropout", 0.0), kwargs.get("scaling")
        return attend(query, key, value, sequences, module.is_causal, dropout, scale), None

    return attention


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sequences: Sequences,
    causal: bool,
    dropout: float,
    scale: float | None,
) -> torch.Tensor:
    """From (1, heads, tokens, width) to (1, tokens, heads, width)."""
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    query, key, value = (each[0].transpose(0, 1).to(dtype) for each in (query, key, value))
    if _suits_flash(query):
        longest = sequences.filled.shape[1]
        # torch.nn.attention.varlen wraps this kernel, but without its dropout.
        output = torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            sequences.bounds,
            sequences.bounds,
            longest,
            longest,
            dropout,
            causal,
            False,
            scale=scale,
        )[0]
    else:
        groups = query.shape[1] // key.shape[1]
        if groups > 1:
            key, value = (each.repeat_interleave(groups, dim=1) for each in (key, value))
        kernel = functools.partial(
            scaled_dot_product_attention, dropout_p=dropout, is_causal=causal, scale=scale
        )
        if device == "cpu" and not torch.compiler.is_compiling():
            output = _one_by_one(kernel, (query, key, value), sequences)
        else:
            output = _in_rows(kernel, (query, key, value), sequences, causal)
    if sequences.seeing is not None:
        output = output * sequences.seeing[:, None, None]
    return output[None]  # type: ignore[no-any-return]


def _suits_flash(query: torch.Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype in (torch.float16, torch.bfloat16)
        and query.shape[-1] % 8 == 0
        and query.shape[-1] <= FLASH_WIDEST_HEAD
        and torch.cuda.get_device_properties(query.device).major >= 8
    )


def _one_by_one(kernel: Callable[..., Any], inputs: Any, sequences: Sequences) -> torch.Tensor:
    lengths = sequences.bounds.diff().tolist()
    pieces = (each.transpose(0, 1)[None].split(lengths, dim=2) for each in inputs)
    return torch.cat([kernel(*each)[0].transpose(0, 1) for each in zip(*pieces, strict=True)])


def _in_rows(
    kernel: Callable[..., Any], inputs: Any, sequences: Sequences, causal: bool
) -> torch.Tensor:
    """Pads again, on the right, for attention alone."""
    filled, cells = sequences.filled, sequences.cells
    rows = [
        each.new_zeros(filled.numel(), *each.shape[1:])
        .index_copy(0, cells, each)
        .view(*filled.shape, *each.shape[1:])
        .transpose(1, 2)
        for each in inputs
    ]
    output: torch.Tensor = kernel(*rows, attn_mask=None if causal else filled[:, None, None, :])
    return output.transpose(1, 2).flatten(0, 1).index_select(0, cells)
