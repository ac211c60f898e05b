"""Batch normalization with the statistics of all ranks' batches, on the CPU or a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from accl.errors import InvalidArgumentError
from accl.horovod._engine.request import Call
from accl.horovod.common.basics import global_process_set, size
from accl.horovod.torch._operation import Operation


class SyncBatchNorm(_BatchNorm):
    """Takes the arguments of torch's batch norms. The ranks' batches may differ in size."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise InvalidArgumentError(f"expected an input of 2 or more axes, not {input.dim()}")

    def forward(self, input: Tensor) -> Tensor:
        uses_batch = self.training or self.running_mean is None
        if not uses_batch or size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        with torch.no_grad():
            mean, variance, count = _moments(input)
            if self.training and self.track_running_stats:
                self._track(mean, variance * count / (count - 1).clamp(min=1))
            dtype = torch.promote_types(input.dtype, torch.float32)
            scale = (variance + self.eps).rsqrt()
        function: Any = _Normalize
        statistics = mean.to(dtype), scale.to(dtype), count
        output: Tensor = function.apply(input, self.weight, self.bias, *statistics)
        return output

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        batches = self.num_batches_tracked.add_(1)
        rate = 1 / batches.double() if self.momentum is None else self.momentum
        for running, new in ((self.running_mean, mean), (self.running_var, variance)):
            assert running is not None
            running.copy_(running + (new - running) * rate)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        scale: Tensor,
        count: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, scale, count)
        gain = scale if weight is None else scale * weight
        output = (input - _spread(mean, input)).mul_(_spread(gain, input))
        if bias is not None:
            output += _spread(bias, input)
        return output.to(input.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, scale, count = ctx.saved_tensors
        normalized = (input - _spread(mean, input)).mul_(_spread(scale, input))
        of_weight = (gradient * normalized).sum(_axes(input))
        of_bias = gradient.sum(_axes(input), dtype=mean.dtype)
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        of_input = None
        if needs_input:
            means = _sum(torch.stack([of_weight, of_bias]), "SyncBatchNorm.backward") / count
            slope, offset = (_spread(row, input) for row in means.to(mean.dtype))
            gain = _spread(scale if weight is None else scale * weight, input)
            of_input = normalized.mul_(-slope).add_(gradient).sub_(offset).mul_(gain)
        of_parameters = of_weight if needs_weight else None, of_bias if needs_bias else None
        return of_input, *of_parameters, None, None, None


def _moments(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sums, unlike means, let a joined rank add zeros. In float64 they lose nothing."""
    channels = input.shape[1]
    count = input.numel() // channels
    sums = input.new_zeros((3, channels), dtype=torch.float64)
    if count:
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        variance, mean = (one.double() for one in torch.var_mean(wide, _axes(input), correction=0))
        sums = torch.stack([mean, variance + mean * mean, torch.ones_like(mean)]) * count
    first, second, total = _sum(sums, "SyncBatchNorm.forward")
    total = total[0].clamp(min=1)
    mean = first / total
    return mean, (second / total - mean * mean).clamp(min=0), total


def _sum(tensor: Tensor, name: str) -> Tensor:
    call = Call("allreduce")
    return Operation(call, [tensor], name, global_process_set, in_place=True, unique=False).wait()[
        0
    ]


def _axes(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _spread(per_channel: Tensor, input: Tensor) -> Tensor:
    return per_channel.view(-1, *[1] * (input.dim() - 2))
