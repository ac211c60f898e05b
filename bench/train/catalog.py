"""The models that can be trained, as arguments for their configs in transformers."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Model:
    family: Literal["resnet", "bert", "llama"]
    config: dict[str, Any]
    extent: int  # Of a sample, by default: an image's side, or a sequence's tokens.


def _resnet(layer: str, depths: list[int], width: int, stem: int = 64, side: int = 224) -> Model:
    widths = [width << stage for stage in range(len(depths))]
    shape = {"layer_type": layer, "depths": depths, "hidden_sizes": widths, "embedding_size": stem}
    return Model("resnet", shape | {"num_labels": 1000}, side)


def _transformer(layers: int, width: int, heads: int, inner: int, words: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": inner,
        "vocab_size": words,
    }


def _bert(layers: int, width: int, words: int = 30522, tokens: int = 128) -> Model:
    return Model("bert", _transformer(layers, width, max(width // 64, 2), 4 * width, words), tokens)


def _llama(
    layers: int, width: int, heads: int, inner: int, words: int = 32000, tokens: int = 256
) -> Model:
    return Model("llama", _transformer(layers, width, heads, inner, words), tokens)


MODELS = {
    "resnet-tiny": _resnet("bottleneck", [1, 1], 32, stem=8, side=32),
    "resnet-18": _resnet("basic", [2, 2, 2, 2], 64),
    "resnet-50": _resnet("bottleneck", [3, 4, 6, 3], 256),
    "resnet-152": _resnet("bottleneck", [3, 8, 36, 3], 256),
    "bert-tiny": _bert(2, 32, words=512, tokens=16),
    "bert-small": _bert(4, 512),
    "bert-base": _bert(12, 768),
    "bert-large": _bert(24, 1024),
    "llama-tiny": _llama(2, 32, 2, 96, words=512, tokens=16),
    "llama-60m": _llama(8, 512, 8, 1376),
    "llama-130m": _llama(12, 768, 12, 2048),
    "llama-1b": _llama(18, 2048, 16, 5632),
    "llama-7b": _llama(32, 4096, 32, 11008),
}
