"""`mixed_precision`: 16-bit weights, with float32 master weights in the optimizer ("O2")."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from accl.errors import InvalidArgumentError, UnsupportedError
from accl.train import _models, _stages
from accl.train.precision import casting
from accl.train.precision.masters import Masters, masters_of
from accl.train.precision.scaler import Scaler

_Model = TypeVar("_Model", bound=nn.Module)
_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


def mixed_precision(
    model: _Model,
    optimizer: _Optimizer,
    dtype: torch.dtype = torch.bfloat16,
    *,
    keep_batchnorm_fp32: bool = True,
    loss_scale: float | Literal["dynamic"] | None = None,
    num_losses: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> tuple[_Model, _Optimizer]:
    """Casts the model's weights to `dtype`, and has the optimizer step float32 copies of them.

    It changes both in place, and returns them. Call it before DDP, or after fully_shard. The last
    four arguments are for `scale_loss`, whose scale is by default dynamic for float16, and else 1.
    """
    inner = _models.unwrap(model, "mixed_precision")
    if dtype not in (torch.float16, torch.bfloat16):
        raise InvalidArgumentError(f"dtype must be torch.float16 or torch.bfloat16, not {dtype!r}")
    if not isinstance(optimizer, Optimizer):
        raise InvalidArgumentError(f"optimizer must be torch's, not {type(optimizer).__name__}")
    if loss_scale is None:
        loss_scale = "dynamic" if dtype == torch.float16 else 1.0
    scaler = Scaler(loss_scale, num_losses, min_loss_scale, max_loss_scale)
    _refuse_what_cannot_work(model, inner, optimizer)
    masters = Masters(optimizer, scaler, dtype)
    casting.cast(inner, dtype, keep_batchnorm_fp32)
    _stages.add(inner, casting.Autocast(dtype, masters))
    masters.attach(inner, optimizer)
    return model, optimizer


def master_parameters(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """What the optimizer steps, with the gradients that it will use. It takes any optimizer."""
    masters = masters_of(optimizer)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return iter(masters.of(weights) if masters else weights)


@contextlib.contextmanager
def scale_loss(
    loss: torch.Tensor, optimizer: Optimizer, loss_id: int = 0
) -> Iterator[torch.Tensor]:
    """Gives the loss to call backward() on. The next step is skipped if a gradient overflows."""
    with _checked(optimizer, "scale_loss").scaling(loss_id) as scale:
        yield loss.float() * scale


def loss_scale(optimizer: Optimizer, loss_id: int = 0) -> float:
    """The scale that `scale_loss` would apply now."""
    return _checked(optimizer, "loss_scale").scaler.scale(loss_id)


def _checked(optimizer: Optimizer, caller: str) -> Masters:
    if not (masters := masters_of(optimizer)):
        raise InvalidArgumentError(f"{caller} takes an optimizer that mixed_precision has returned")
    return masters


def _refuse_what_cannot_work(model: nn.Module, inner: nn.Module, optimizer: Any) -> None:
    if not hasattr(torch.Tensor, "grad_dtype"):  # It lets a 16-bit weight have a float32 gradient.
        raise UnsupportedError(
            f"mixed_precision needs torch 2.10 or later, not {torch.__version__}"
        )
    if _models.is_a(model, "DeepSpeedEngine"):
        raise UnsupportedError("DeepSpeed keeps master weights itself: set its bf16 or fp16 option")
    if _models.is_a(model, "DistributedDataParallel"):
        raise InvalidArgumentError(
            "call mixed_precision before DistributedDataParallel, which fixes the gradients' type"
        )
    if any(_models.is_a(each, "FullyShardedDataParallel") for each in model.modules()):
        raise UnsupportedError("mixed_precision works with fully_shard, and not with FSDP1")
    if _models.is_a(optimizer, "ZeroRedundancyOptimizer", "AcceleratedOptimizer"):
        raise UnsupportedError(
            f"mixed_precision takes the optimizer that steps, and {type(optimizer).__name__} "
            "only wraps one"
        )
    if masters_of(optimizer) or _stages.find(inner, casting.Autocast):
        raise InvalidArgumentError("mixed_precision has already had this model or this optimizer")
    stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if stepped.isdisjoint(map(id, inner.parameters())):
        raise InvalidArgumentError("the optimizer has none of the model's parameters")
