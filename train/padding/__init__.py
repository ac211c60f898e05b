"""`unpad`: a transformers model runs on its batch's real tokens, laid end to end."""

from typing import Any, TypeVar

from torch import nn

from accl.train import _models, _stages
from accl.train._kv_cache import pretrained_models
from accl.train.padding import attention
from accl.train.padding.stage import Unpad

_Model = TypeVar("_Model", bound=nn.Module)

# In these, tokens meet only in attention, and know their place only from position_ids.
DECODERS = ("gemma", "gpt2", "llama", "mistral", "phi3", "qwen2", "qwen3")
ENCODERS = ("bert", "electra", "roberta")
# Heads that work token by token are packed with the rest. Others get their input padded.
PACKED_HEADS = ("ForCausalLM", "ForMaskedLM", "ForTokenClassification", "GPT2LMHeadModel")
POOLING_HEADS = ("ForSequenceClassification", "ForMultipleChoice")


def unpad(model: _Model) -> _Model:
    """Has the transformers models in `model` skip the tokens that attention_mask hides.

    The loss and its gradients stay the same, and outputs keep their shapes, with zeros at the
    padding. It changes `model` in place, and returns it. What it cannot do exactly, it leaves.
    """
    inner = _models.unwrap(model, "unpad")
    if reason := install(inner, only_with_labels=False):
        _models.say(f"unpad: {_models.kind_of(inner)} is left as it is: {reason}", "warning")
    return model


def install(model: nn.Module, only_with_labels: bool) -> str | None:
    """Returns why it could not, or None."""
    reasons = [_install(each, only_with_labels) for each in pretrained_models(model)]
    return next(iter(reasons), "it holds no transformers model") if all(reasons) else None


def _install(model: Any, only_with_labels: bool) -> str | None:
    if reason := _obstacle(model):
        return reason
    name, causal = _class_of(model).__name__, model.config.model_type in DECODERS
    if not name.endswith(PACKED_HEADS):
        if model.base_model is model and only_with_labels:
            return "it has no loss of its own, and the job may use its outputs at the padding"
        if model.base_model is not model and not name.endswith(POOLING_HEADS):
            return f"the loss of {name} may depend on the padding"
        model, only_with_labels = model.base_model, False
    attention.install(model.config._attn_implementation, _class_of(model).__module__)
    _stages.add(model, Unpad(model, causal, name.endswith(PACKED_HEADS), only_with_labels))
    return None


def _obstacle(model: Any) -> str | None:
    config = model.config
    if config.model_type not in DECODERS + ENCODERS:
        return f"it knows {', '.join(sorted(DECODERS + ENCODERS))}, and not {config.model_type}"
    if not _class_of(model).__module__.startswith("transformers.models."):
        return "its forward is not that of transformers"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f'its attention is {config._attn_implementation}, where "sdpa" would do'
    if getattr(config, "add_cross_attention", False) or (
        config.model_type in ENCODERS and config.is_decoder
    ):
        return "it is set up as the decoder of an encoder's output"
    if config.model_type in DECODERS and (
        getattr(config, "use_bidirectional_attention", False)
        or not getattr(config, "is_causal", True)
    ):
        return "its attention is not causal"
    if getattr(config, "chunk_size_feed_forward", 0):
        return "it cuts sequences into chunks"
    if getattr(config, "reorder_and_upcast_attn", False):
        return "it has an attention of its own"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its rotary frequencies depend on the padded length"
    return None


def _class_of(model: nn.Module) -> type:
    """The one that has its forward. FSDP2 derives a class, as may the user."""
    classes = (kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
    return next(
        kind
        for kind in classes
        if "forward" in vars(kind) or kind.__module__.startswith("transformers.models.")
    )
