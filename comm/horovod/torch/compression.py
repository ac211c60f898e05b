"""Ways to shrink a tensor for the length of a call."""

from typing import Any

import torch

from accl.horovod._compression import Compressor as Compressor


class FP16Compressor(Compressor):
    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor.to(dtype=ctx)


NoneCompressor = Compressor


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor
