"""Reduces gradients within a training step, in the way of Keras's back end."""

import importlib
from typing import Any

import keras
import numpy as np

from accl.errors import UnsupportedError
from accl.horovod import _calls
from accl.horovod._reduction import Reduction


def reduce(
    how: Reduction, gradients: list[Any], variables: list[Any], names: list[str]
) -> list[Any]:
    backend = keras.backend.backend()
    if backend == "tensorflow":
        from accl.horovod.tensorflow import _buckets

        return _buckets.reduce(how, gradients, variables, names)
    if backend not in ("torch", "jax"):
        raise UnsupportedError(f"Keras cannot train on its {backend} back end")
    pairs = [how.compression.compress(_dense(gradient)) for gradient in gradients]
    run = _on_torch if backend == "torch" else _on_jax
    reduced = run(how, [tensor for tensor, _ in pairs], names)
    return [
        how.compression.decompress(one, ctx) for one, (_, ctx) in zip(reduced, pairs, strict=True)
    ]


def scale(gradient: Any, factor: float) -> Any:
    if keras.backend.backend() == "tensorflow":
        from accl.horovod.tensorflow import _buckets

        return _buckets.scale(gradient, factor)
    return gradient * factor


def _dense(gradient: Any) -> Any:
    return gradient.to_dense() if getattr(gradient, "is_sparse", False) else gradient


def _on_torch(how: Reduction, tensors: list[Any], names: list[str]) -> list[Any]:
    from accl.horovod.torch._operation import Operation

    operations = [
        Operation(how.call, [tensor], name, how.process_set)
        for tensor, name in zip(tensors, names, strict=True)
    ]
    return [operation.wait()[0] for operation in operations]


def _on_jax(how: Reduction, tensors: list[Any], names: list[str]) -> list[Any]:
    def on_host(*arrays: Any) -> list[Any]:
        pending = [
            _calls.start(how.call, [np.asarray(array)], name, how.process_set)
            for array, name in zip(arrays, names, strict=True)
        ]
        return [one.wait()[0] for one in pending]

    jax = importlib.import_module("jax")
    io_callback = importlib.import_module("jax.experimental").io_callback
    shapes = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in tensors]
    return list(io_callback(on_host, shapes, *tensors, ordered=True))
