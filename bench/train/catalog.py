"""The models that can be trained, as arguments for their configs in transformers and diffusers."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Model:
    family: Literal["resnet", "bert", "llama", "sft", "dreambooth"]
    config: dict[str, Any]
    extent: int  # Of a sample, by default: an image's side, or a sequence's tokens.

    @property
    def takes_images(self) -> bool:
        return self.family in ("resnet", "dreambooth")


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


def _sft(llama: Model, longest: int = 1024) -> Model:
    return Model("sft", llama.config, longest)


def _dreambooth(
    unet: list[int], heads: list[int], vae: list[int], layers: int, text: dict[str, Any], side: int
) -> Model:
    """Stable Diffusion 2's shape, with `layers` at each width."""
    levels = len(unet) - 1
    shared = {"layers_per_block": layers, "norm_num_groups": min(32, vae[0] // 2)}
    denoiser = {
        "block_out_channels": unet,
        "attention_head_dim": heads,
        "cross_attention_dim": text["hidden_size"],
        "use_linear_projection": True,
        "down_block_types": ["CrossAttnDownBlock2D"] * levels + ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * levels,
    }
    coder = {
        "block_out_channels": vae,
        "down_block_types": ["DownEncoderBlock2D"] * len(vae),
        "up_block_types": ["UpDecoderBlock2D"] * len(vae),
    }
    words = {"hidden_act": "gelu", "bos_token_id": 0, "eos_token_id": 2}
    config = {"unet": shared | denoiser, "vae": shared | coder, "text": text | words}
    return Model("dreambooth", config, side)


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
MODELS |= {
    "sft-tiny": _sft(MODELS["llama-tiny"], longest=64),
    "sft-130m": _sft(MODELS["llama-130m"]),
    "sft-1b": _sft(MODELS["llama-1b"]),
    "dreambooth-tiny": _dreambooth([8, 16], [2, 2], [8, 8], 1, _transformer(1, 16, 2, 32, 512), 16),
    "dreambooth-2.1": _dreambooth(
        [320, 640, 1280, 1280],
        [5, 10, 20, 20],
        [128, 256, 512, 512],
        2,
        _transformer(23, 1024, 16, 4096, 49408),
        512,
    ),
}
