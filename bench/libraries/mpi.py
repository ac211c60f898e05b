"""MPI, through mpi4py's buffer calls."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mpi4py

from accl.bench.collectives import Trial
from accl.bench.elements import NO_OP
from accl.bench.libraries import Arguments, Call, then_copy
from accl.errors import InvalidArgumentError
from accl.launcher import Launch

mpi4py.rc.thread_level = "single"  # The default makes MPI lock in every call.
from mpi4py import MPI  # noqa: E402

TYPES = {
    "int8": MPI.INT8_T,
    "uint8": MPI.UINT8_T,
    "int16": MPI.INT16_T,
    "uint16": MPI.UINT16_T,
    "int32": MPI.INT32_T,
    "uint32": MPI.UINT32_T,
    "int64": MPI.INT64_T,
    "uint64": MPI.UINT64_T,
    "float32": MPI.FLOAT,
    "float64": MPI.DOUBLE,
    "complex64": MPI.C_FLOAT_COMPLEX,
    "complex128": MPI.C_DOUBLE_COMPLEX,
}
OPS = {
    "sum": MPI.SUM,
    "prod": MPI.PROD,
    "max": MPI.MAX,
    "min": MPI.MIN,
    "band": MPI.BAND,
    "bor": MPI.BOR,
    "bxor": MPI.BXOR,
}


class Mpi:
    def __init__(self, launch: Launch):
        self.world = MPI.COMM_WORLD
        first_line = MPI.Get_library_version().split(",")[0].splitlines()[0]
        self.version = " ".join(first_line.strip("\0").split())
        if self.world.size != launch.size:
            raise InvalidArgumentError(
                f"MPI sees {self.world.size} of {launch.size} ranks: "
                "mpi4py and the launcher come from different MPIs"
            )

    def supports(self, trial: Trial) -> bool:
        if trial.bytes // trial.element.size >= 2**31:
            return False
        return trial.op == NO_OP or (trial.op in OPS and trial.element.name in TYPES)

    def bind(self, arguments: Arguments) -> Call:
        world, trial, layout = self.world, arguments.trial, arguments.layout
        # Types that MPI lacks can still be moved, as integers of their size.
        kind = TYPES.get(trial.element.name) or TYPES[f"uint{8 * trial.element.size}"]
        op, root, is_root = OPS.get(trial.op, MPI.SUM), trial.root, world.rank == trial.root
        source: Any = [arguments.input, kind]
        target: Any = [arguments.output, kind]
        source_or_in_place = MPI.IN_PLACE if trial.in_place else source
        match trial.collective:
            case "all_reduce":
                return partial(world.Allreduce, source_or_in_place, target, op)
            case "all_gather":
                return partial(world.Allgather, source_or_in_place, target)
            case "reduce_scatter":
                # MPI_IN_PLACE would leave the result in the first block, not in the rank's own.
                if trial.in_place:
                    return self._reduce_scatter_in_place(arguments, source, op)
                return partial(world.Reduce_scatter_block, source, target, op)
            case "broadcast" if is_root and not trial.in_place:
                send = partial(world.Bcast, source, root)
                return then_copy(send, arguments.output, arguments.input)
            case "broadcast":
                return partial(world.Bcast, target, root)
            case "reduce" if is_root:
                return partial(world.Reduce, source_or_in_place, target, op, root)
            case "reduce":
                return partial(world.Reduce, source, None, op, root)
            case "gather" if is_root:
                return partial(world.Gather, source_or_in_place, target, root)
            case "gather":
                return partial(world.Gather, source, None, root)
            case "scatter" if is_root:
                kept: Any = MPI.IN_PLACE if trial.in_place else target
                return partial(world.Scatter, source, kept, root)
            case "scatter":
                return partial(world.Scatter, None, target, root)
            case "all_to_all":
                return partial(world.Alltoall, source_or_in_place, target)
            case "all_to_all_v":
                source.insert(1, layout.send_counts)
                target.insert(1, layout.receive_counts)
                return partial(world.Alltoallv, source, target)
            case "sendrecv":
                after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
                return partial(world.Sendrecv, source, after, 0, target, before, 0)
        return world.Barrier

    def _reduce_scatter_in_place(self, arguments: Arguments, whole: Any, op: MPI.Op) -> Call:
        reduce = partial(self.world.Reduce_scatter_block, MPI.IN_PLACE, whole, op)
        if self.world.rank == 0:
            return reduce
        return then_copy(reduce, arguments.output, arguments.input[: len(arguments.output)])

    def barrier(self) -> None:
        self.world.Barrier()

    def exchange(self, value: float) -> Sequence[float]:
        return self.world.allgather(value)

    def close(self) -> None:
        """mpi4py finalizes MPI when the process ends."""
