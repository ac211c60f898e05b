"""Stops a transformers model from filling a key-value cache that training never reads.

Each block adds to that cache, so with it a block could not be run twice, and each block would need
compiled code of its own.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from accl.train import _models, _stages

CACHE_ARGUMENTS = ("cache", "past_key_values")


class NoKvCache(_stages.Stage):
    order = _stages.Order.NO_KV_CACHE

    def __init__(self, position: int):
        self.position = position  # Of the first argument about the cache.

    def __call__(self, module: Any, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        if module.training and torch.is_grad_enabled() and len(args) <= self.position:
            if kwargs.get("return_dict") is False:  # The cache has its place in the tuple.
                return forward(*args, **kwargs)
            # Only without a cache does transformers split a row where its positions start again.
            if kwargs.get("position_ids") is not None and kwargs.get("attention_mask") is None:
                return forward(*args, **kwargs)
            asked = [
                name for name in ("use_cache", *CACHE_ARGUMENTS) if kwargs.get(name) is not None
            ]
            kwargs = kwargs if asked else {**kwargs, "use_cache": False}
        return forward(*args, **kwargs)


def skip_kv_cache(model: nn.Module) -> None:
    for module in pretrained_models(model):
        names = list(inspect.signature(type(module).forward).parameters)[1:]
        if "use_cache" in names:
            position = min(names.index(n) for n in ("use_cache", *CACHE_ARGUMENTS) if n in names)
            _stages.add(module, NoKvCache(position))


def pretrained_models(model: nn.Module) -> Iterator[Any]:
    """The outermost transformers models in `model`, which may be one itself."""
    if _models.is_a(model, "PreTrainedModel"):
        yield model
    else:
        for child in model.children():
            yield from pretrained_models(child)
