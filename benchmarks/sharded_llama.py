"""A Llama with random weights: one rank's shard of it, which decodes, and the whole, to check it.

The layers are split as in Megatron-LM, and so is the output head. Each rank holds all embeddings,
so a step's only collectives are two allreduces a layer and one allgather of the logits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from accl.bench.libraries.torch_distributed import ALL_GATHER

ROPE_BASE = 500_000
NORM_EPSILON = 1e-5


class Shape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    intermediate: int
    vocabulary: int

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    def splits_over(self, ranks: int) -> bool:
        return not any(n % ranks for n in (self.kv_heads, self.intermediate, self.vocabulary))


# All but the first are those of Llama 3.
SHAPES = {
    "tiny": Shape(4, 256, 8, 4, 768, 4096),
    "1b": Shape(16, 2048, 32, 8, 8192, 128_256),
    "3b": Shape(28, 3072, 24, 8, 8192, 128_256),
    "8b": Shape(32, 4096, 32, 8, 14_336, 128_256),
}


@dataclass(frozen=True)
class Weights:
    """Draws each matrix from a seed when it is needed, so that no rank holds the whole model."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    on_progress: Callable[[], None]

    def embeddings(self) -> Tensor:
        return self._draw(0, self.shape.vocabulary, self.shape.hidden, deviation=1)

    def head(self) -> Tensor:
        return self._draw(1, self.shape.vocabulary, self.shape.hidden)

    def layer(self, index: int) -> list[Tensor]:
        """The projections: query, key, value, output, gate, up and down."""
        hidden, wide = self.shape.hidden, self.shape.intermediate
        kv = self.shape.kv_heads * self.shape.head_size
        sizes = [(hidden, hidden), (kv, hidden), (kv, hidden), (hidden, hidden)]
        sizes += [(wide, hidden), (wide, hidden), (hidden, wide)]
        return [self._draw(seed, *size) for seed, size in enumerate(sizes, 2 + index * len(sizes))]

    def _draw(self, seed: int, rows: int, columns: int, deviation: float | None = None) -> Tensor:
        self.on_progress()
        matrix = torch.empty(rows, columns, dtype=self.dtype, device=self.device)
        generator = torch.Generator(self.device).manual_seed(seed)
        return matrix.normal_(0, deviation or columns**-0.5, generator=generator)


class Layer(NamedTuple):
    query_key_value: Tensor
    output: Tensor
    gate_up: Tensor
    down: Tensor
    keys: Tensor  # The cache, by head and position.
    values: Tensor


class Shard:
    """A step reads `token` and `position`, and writes `logits`, the next `token` and the cache.

    A CUDA graph can hold it: these tensors never move, and no shape or branch rests on their data.
    """

    def __init__(self, weights: Weights, context: int, rank: int, ranks: int):
        shape, dtype, device = weights.shape, weights.dtype, weights.device
        self.heads, self.kv_heads = shape.heads // ranks, shape.kv_heads // ranks
        self.head_size = shape.head_size

        def own(*matrices: Tensor, dim: int = 0) -> Tensor:
            return torch.cat([matrix.chunk(ranks, dim)[rank] for matrix in matrices])

        def cache() -> Tensor:
            return torch.randn(self.kv_heads, context, self.head_size, dtype=dtype, device=device)

        def layer(index: int) -> Layer:
            query, key, value, output, gate, up, down = weights.layer(index)
            attention = own(query, key, value), own(output, dim=1)
            return Layer(*attention, own(gate, up), own(down, dim=1), cache(), cache())

        self.embeddings, self.head = weights.embeddings(), own(weights.head())
        self.layers = [layer(index) for index in range(shape.layers)]
        angles = _angles(context, self.head_size, device)
        self.cosines = torch.cat([angles.cos(), angles.cos()], 1).to(dtype)
        self.sines = torch.cat([-angles.sin(), angles.sin()], 1).to(dtype)
        self.positions = torch.arange(context, device=device)
        self.token = torch.zeros(1, dtype=torch.int64, device=device)
        self.position = torch.zeros_like(self.token)
        self.logits = torch.zeros(shape.vocabulary, dtype=dtype, device=device)

    def step(self, communicate: bool) -> None:
        """Without `communicate`, it does the same arithmetic, and its results mean nothing."""

        def summed(part: Tensor) -> Tensor:
            if communicate:
                dist.all_reduce(part)
            return part

        x = self.embeddings.index_select(0, self.token)
        rotation = [table.index_select(0, self.position) for table in (self.cosines, self.sines)]
        mask = x.new_zeros(len(self.positions))
        mask.masked_fill_(self.positions > self.position, -math.inf)
        for layer in self.layers:
            attended = self._attend(layer, _norm(x), mask, *rotation)
            x = x + summed(functional.linear(attended, layer.output))
            gate, up = functional.linear(_norm(x), layer.gate_up).chunk(2, 1)
            x = x + summed(functional.linear(functional.silu(gate) * up, layer.down))
        own_logits = functional.linear(_norm(x), self.head).view(-1)
        if communicate:
            ALL_GATHER(self.logits, own_logits)
        self.token.copy_(self.logits.argmax(0, keepdim=True))

    def _attend(
        self, layer: Layer, x: Tensor, mask: Tensor, cosine: Tensor, sine: Tensor
    ) -> Tensor:
        size, rotated = self.head_size, self.heads + self.kv_heads
        heads = functional.linear(x, layer.query_key_value).view(-1, size)
        query_key, value = heads[:rotated], heads[rotated:]
        query_key = torch.addcmul(query_key * cosine, query_key.roll(size // 2, 1), sine)
        layer.keys.index_copy_(1, self.position, query_key[self.heads :, None])
        layer.values.index_copy_(1, self.position, value[:, None])
        queries = query_key[: self.heads].view(self.kv_heads, -1, size)
        scores = torch.baddbmm(mask, queries, layer.keys.mT, alpha=size**-0.5)
        return torch.bmm(scores.softmax(2), layer.values).view(1, -1)


def unsharded_logits(weights: Weights, tokens: Tensor) -> Tensor:
    """A row for each token, computed another way: in one causal pass, in float32, with no cache."""
    shape = weights.shape
    angles = _angles(len(tokens), shape.head_size, weights.device)
    turns = torch.complex(angles.cos(), angles.sin())

    def by_head(x: Tensor) -> Tensor:
        heads = x.view(len(tokens), -1, shape.head_size).transpose(0, 1)
        return heads.repeat_interleave(shape.heads // len(heads), 0)

    def rotate(x: Tensor) -> Tensor:
        turned = torch.complex(*x.chunk(2, 2)) * turns
        return torch.cat([turned.real, turned.imag], 2)

    x = weights.embeddings()[tokens].float()
    for index in range(shape.layers):
        query, key, value, output, gate, up, down = (w.float().T for w in weights.layer(index))
        q, k, v = (by_head(_norm(x) @ matrix) for matrix in (query, key, value))
        attended = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + attended.transpose(0, 1).flatten(1) @ output
        x = x + (functional.silu(_norm(x) @ gate) * (_norm(x) @ up)) @ down
    return _norm(x) @ weights.head().float().T


def _norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=NORM_EPSILON)


def _angles(positions: int, head_size: int, device: torch.device) -> Tensor:
    frequencies = ROPE_BASE ** (-torch.arange(0, head_size, 2, device=device) / head_size)
    return torch.outer(torch.arange(positions, dtype=torch.float32, device=device), frequencies)
