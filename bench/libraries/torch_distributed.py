"""Gloo, or ACCL's torch backend, through the same calls of torch.distributed."""

import functools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, _make_nccl_premul_sum
from torch.distributed.rendezvous import rendezvous

from accl.bench.collectives import Trial
from accl.bench.elements import NO_OP, factor_of
from accl.bench.libraries import Arguments, Bytes, Call
from accl.launcher import Launch

GLOO_TYPES = ("int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")
OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
    "avg": dist.ReduceOp.AVG,
    "band": dist.ReduceOp.BAND,
    "bor": dist.ReduceOp.BOR,
    "bxor": dist.ReduceOp.BXOR,
}
# Newer releases warn at each call under the older names.
ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class TorchDistributed:
    def __init__(self, backend: str, launch: Launch, store_file: Path | None):
        self.backend, self.rank, self.size = backend, launch.rank, launch.size
        self.version = f"torch {torch.__version__}"
        store = FileStore(str(store_file), self.size) if store_file else launcher_store(launch)
        store = PrefixStore(f"accl-bench/{backend}", store)
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size)

    def supports(self, trial: Trial) -> bool:
        if self.backend == "accl":
            return True
        if trial.op in ("avg", "mulsum") or (trial.op != NO_OP and not _gloo_has(trial)):
            return False
        if trial.element.size > 8 or (trial.collective == "sendrecv" and self.size == 1):
            return False
        return not (trial.collective == "all_to_all" and trial.in_place)

    def bind(self, arguments: Arguments) -> Call:
        trial, layout = arguments.trial, arguments.layout
        source, target = self._tensor(arguments.input, trial), self._tensor(arguments.output, trial)
        op, root, is_root = self._op(trial), trial.root, self.rank == trial.root

        def after_copy(call: Call, needed: bool = True) -> Call:
            """torch has these three only in place."""
            if trial.in_place or not needed:
                return call
            return lambda: (target.copy_(source), call())

        match trial.collective:
            case "all_reduce":
                return after_copy(partial(dist.all_reduce, target, op))
            case "broadcast":
                return after_copy(partial(dist.broadcast, target, root), is_root)
            case "reduce":  # It may overwrite the other ranks' tensors too.
                return after_copy(partial(dist.reduce, target, root, op))
            case "all_gather":
                return partial(ALL_GATHER, target, source)
            case "reduce_scatter":
                return partial(REDUCE_SCATTER, target, source, op)
            case "gather":
                blocks = list(target.tensor_split(self.size)) if is_root else None
                return partial(dist.gather, source, blocks, root)
            case "scatter":
                blocks = list(source.tensor_split(self.size)) if is_root else None
                return partial(dist.scatter, target, blocks, root)
            case "all_to_all" | "all_to_all_v":
                splits = (layout.receive_counts or None, layout.send_counts or None)
                return partial(dist.all_to_all_single, target, source, *splits)
            case "sendrecv":
                ring = [
                    dist.P2POp(dist.irecv, target, (self.rank - 1) % self.size),
                    dist.P2POp(dist.isend, source, (self.rank + 1) % self.size),
                ]
                return lambda: [work.wait() for work in dist.batch_isend_irecv(ring)]
        return dist.barrier

    def barrier(self) -> None:
        dist.barrier()

    def exchange(self, value: float) -> Sequence[float]:
        values = torch.zeros(self.size, dtype=torch.float64)
        ALL_GATHER(values, torch.tensor([value], dtype=torch.float64))
        return values.tolist()

    def close(self) -> None:
        dist.destroy_process_group()

    def _tensor(self, data: Bytes, trial: Trial) -> torch.Tensor:
        # Types that Gloo lacks can still be moved, as others of their size.
        name = trial.element.name
        if self.backend == "gloo" and not _gloo_has(trial):
            name = {1: "uint8", 2: "float16", 4: "int32", 8: "int64"}[trial.element.size]
        dtype = getattr(torch, name)
        return torch.from_numpy(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype)

    def _op(self, trial: Trial) -> Any:
        if trial.op == "mulsum":
            return _make_nccl_premul_sum(float(factor_of(self.rank)))
        return OPS.get(trial.op)


def _gloo_has(trial: Trial) -> bool:
    return trial.element.name in GLOO_TYPES


@functools.cache
def launcher_store(launch: Launch) -> Store:
    """One for all backends: a second on the same port would race the first one's end."""
    # ACCL's own rendezvous is at launch.port.
    own = f"tcp://{launch.host or '127.0.0.1'}:{launch.port + 1}"
    url = "env://" if launch.name == "torchrun" else own
    store: Store = next(rendezvous(url, launch.rank, launch.size))[0]
    return store
