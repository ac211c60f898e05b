"""Ways to shrink a tensor of any back end for the length of a call."""

from typing import Any

import keras

from accl.horovod._compression import Compressor


class FP16Compressor(Compressor):
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        dtype = keras.backend.standardize_dtype(tensor.dtype)
        return keras.ops.cast(tensor, "float16") if "float" in dtype else tensor, dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return keras.ops.cast(tensor, ctx)


class Compression:
    none = Compressor
    fp16 = FP16Compressor
