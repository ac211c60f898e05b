"""Turns a model's weights to 16 bits, and lets it take the inputs that it took before."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils._pytree import tree_map_only

from accl.train import _models, _stages
from accl.train.precision.masters import Masters

NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def cast(model: nn.Module, dtype: torch.dtype, keep_batchnorm_fp32: bool) -> None:
    """Buffers stay as they are: rotary frequencies, for one, do not survive rounding."""
    narrow: set[int] = set()
    for module in model.modules():
        weights = list(module.parameters(recurse=False))
        if keep_batchnorm_fp32 and isinstance(module, _BatchNorm):
            if not any(map(_models.is_sharded, weights)):
                continue
            _stages.add(module, _WidenedWeights())  # FSDP2 gathers weights of one type only.
        elif isinstance(module, NORMS) and weights:
            weights += list(module.buffers(recurse=False))  # type: ignore[arg-type]
            _stages.add(module, _NarrowedInput())
        narrow |= {id(weight) for weight in weights if weight.is_floating_point()}
    # What Module.to() calls. It keeps the Parameter objects, and FSDP2 follows it.
    model._apply(lambda tensor: tensor.to(dtype) if id(tensor) in narrow else tensor)  # type: ignore[no-untyped-call]


class Autocast(_stages.Stage):
    """Float32 inputs and buffers meet the weights under autocast, whether or not the job has it."""

    order = _stages.Order.PRECISION

    def __init__(self, dtype: torch.dtype, masters: Masters):
        self._dtype, self._masters = dtype, masters

    def __call__(self, module: Any, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._masters.before_forward()
        device = _models.device_of(module).type
        expects_narrow = torch.is_autocast_enabled(device)
        with torch.autocast(device, self._dtype):
            outputs = forward(*args, **kwargs)
        return outputs if expects_narrow else tree_map_only(torch.Tensor, self._widen, outputs)

    def _widen(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype == self._dtype else tensor


class _NarrowedInput(_stages.Stage):
    """Autocast leaves some normalizations alone, and they refuse a float32 input."""

    order = _stages.Order.PRECISION

    def __call__(self, module: Any, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        widened = args and args[0].is_cuda and isinstance(module, nn.LayerNorm | nn.GroupNorm)
        if not args or (widened and torch.is_autocast_enabled("cuda")):
            return forward(*args, **kwargs)
        return forward(args[0].to(module.weight.dtype), *args[1:], **kwargs)


class _WidenedWeights(_stages.Stage):
    """A sharded batch norm computes, and keeps its statistics, in float32."""

    order = _stages.Order.PRECISION

    def __call__(self, module: Any, forward: _stages.Forward, /, *args: Any, **kwargs: Any) -> Any:
        weights = dict(module._parameters)
        module._parameters.update({n: w.float() for n, w in weights.items() if w is not None})
        try:
            return forward(*args, **kwargs)
        finally:
            module._parameters.update(weights)
