"""`diffusion`: speeds up the fine-tuning of a diffusers UNet, with the same objective."""

from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from accl.errors import InvalidArgumentError
from accl.train import _models, _stages, compiler
from accl.train.fused import fused_optimizer
from accl.train.reuse import Reuse

_Model = TypeVar("_Model", bound=nn.Module)

# For each encoder. At 512 pixels that is 16,000 images, or 3,400 prompts.
CACHE_BYTES = 1 << 30


def diffusion(
    unet: _Model,
    vae: nn.Module | None = None,
    text_encoder: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    *,
    compile: bool = True,
) -> _Model:
    """Changes all that it is given in place, and returns `unet`.

    The UNet gets torch's fused attention, and the quickest of the layouts and compiler modes. The
    optimizer is fused. The frozen encoders skip the images and prompts that they have seen.
    """
    inner = _models.unwrap(unet, "diffusion")
    if not is_from_diffusers(inner):
        raise InvalidArgumentError(f"unet must be a diffusers model, not {type(inner).__name__}")
    if vae is not None and not isinstance(getattr(vae, "encoder", None), nn.Module):
        raise InvalidArgumentError(f"vae must have an encoder, and {type(vae).__name__} has none")
    # The encoder gives a distribution, from which the job still draws anew each time.
    encoders: list[Any] = [] if vae is None else [vae.encoder]
    encoders += [] if text_encoder is None else [_models.unwrap(text_encoder, "diffusion")]
    for encoder in encoders:
        if reason := reuse(encoder):
            _models.say(f"diffusion: {type(encoder).__name__} is not reused: {reason}")
    for model in (inner, *encoders):
        fuse_attention(model)
    if optimizer is not None:
        fused_optimizer(optimizer)
    return compiler.compile(unet) if compile else unet


def is_from_diffusers(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("diffusers.") for kind in type(module).__mro__)


def reuse(encoder: nn.Module) -> str | None:
    """Returns why it could not, or None."""
    if any(weight.requires_grad for weight in encoder.parameters()):
        return "it is not frozen"
    if not _stages.find(encoder, Reuse):
        _stages.add(encoder, Reuse(CACHE_BYTES))
    return None


def fuse_attention(model: nn.Module) -> None:
    """Replaces only the plain processor, which stores every attention matrix."""
    for module in model.modules():
        if type(getattr(module, "processor", None)).__name__ == "AttnProcessor":
            from diffusers.models.attention_processor import AttnProcessor2_0

            attention: Any = module
            # The fused kernel has no other scale, and has normalizations that the plain one skips.
            if attention.scale_qk and attention.norm_q is None and attention.norm_k is None:
                attention.set_processor(AttnProcessor2_0())
