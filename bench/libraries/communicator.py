"""ACCL, through accl.Communicator."""

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import accl
from accl.bench.collectives import Trial
from accl.bench.elements import Element, accl_op, factor_of
from accl.bench.libraries import Arguments, Call, then_copy


class Accl:
    def __init__(self, compression: str | None = None):
        self.compression = compression
        self.group = accl.Communicator.from_env()
        self.version = accl.__version__

    def supports(self, trial: Trial) -> bool:
        return True

    def bind(self, arguments: Arguments) -> Call:
        group, trial, layout = self.group, arguments.trial, arguments.layout
        dtype = _dtype(trial.element)
        source, target = arguments.input.view(dtype), arguments.output.view(dtype)
        op, root, is_root = accl_op(trial.op), trial.root, group.rank == trial.root
        extra: Any = {"factor": factor_of(group.rank)} if trial.op == "mulsum" else {}
        if self.compression:
            extra["compression"] = self.compression
        out = None if trial.in_place else target
        match trial.collective:
            case "all_reduce":
                return partial(group.all_reduce, source, op, out, **extra)
            case "all_gather":
                return partial(group.all_gather, source, target)
            case "reduce_scatter":
                return partial(group.reduce_scatter, source, target, op, **extra)
            case "broadcast" if is_root and not trial.in_place:
                return then_copy(partial(group.broadcast, source, root), target, source)
            case "broadcast":
                return partial(group.broadcast, target, root)
            case "reduce":
                return partial(group.reduce, source, root, op, out if is_root else None, **extra)
            case "gather":
                return partial(group.gather, source, target if is_root else None, root, even=True)
            case "scatter":
                return partial(group.scatter, source if is_root else None, target, root, even=True)
            case "all_to_all" | "all_to_all_v":
                splits = (layout.send_counts or None, layout.receive_counts or None)
                return partial(group.all_to_all, source, out, *splits)
            case "sendrecv":
                after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
                return partial(group.batch, [accl.Send(source, after), accl.Recv(target, before)])
        return group.barrier

    def barrier(self) -> None:
        self.group.barrier()

    def exchange(self, value: float) -> Sequence[float]:
        values = np.zeros(self.group.size)
        self.group.all_gather(np.array([value], np.float64), values)
        return list(map(float, values))

    def close(self) -> None:
        self.group.close()


def _dtype(element: Element) -> "np.dtype[Any]":
    if element.needs_ml_dtypes:
        importlib.import_module("ml_dtypes")  # It teaches NumPy the name.
    return np.dtype(element.name)
