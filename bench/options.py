"""A sweep as a whole: its ranks, its trials, and the flags that cannot go together."""

import argparse
import ctypes.util
import functools
import importlib.util
import shutil
from dataclasses import dataclass
from pathlib import Path

from accl._arguments import refuse
from accl.bench.collectives import REDUCING, ROOTED, Trial
from accl.bench.elements import NO_OP, Element
from accl.bench.netns import deal
from accl.launcher import Launch

HALVES = ("out_of_place", "in_place")
MOST_SIZES = 100_000
# The most calls that --seconds may put in a repeat. A full launch queue blocks a rank's thread
# inside the CUDA driver, where it can hold up the ranks that share its GPU.
MOST_CALLS = {"cpu": 100_000, "cuda": 100}


@dataclass(frozen=True)
class Options:
    collective: str
    sizes: tuple[int, ...]
    elements: tuple[Element, ...]
    ops: tuple[str, ...]
    roots: tuple[int, ...]
    halves: tuple[str, ...]
    iterations: int
    seconds: float  # If not 0, `iterations` is only the most that a repeat may take.
    warmups: int
    repeats: int
    checks: int
    graph_launches: int
    compression: str | None
    timeout: float
    device: str
    api: str
    launch: Launch | None  # None if we start the processes.
    processes: int
    threads: int
    against: tuple[str, ...]
    settings: tuple[tuple[str, dict[str, str]], ...]
    nccl_lib: Path | None
    no_peer_access: bool
    registered: bool
    cublas: str | None  # For --matmul.
    netns: tuple[str, ...]
    wire_rate: float | None
    json_file: Path | None
    plot_file: Path | None

    @property
    def ranks(self) -> int:
        return self.processes * self.threads

    @functools.cached_property
    def hosts(self) -> list[int]:
        """Each rank's place in `netns`."""
        return deal(self.ranks, self.netns)

    @functools.cached_property
    def trials(self) -> list[Trial]:
        return [
            Trial(self.collective, self.ranks, size, element, op, root, half, self.compression)
            for element in self.elements
            for op in self.ops
            if element.takes(op)
            for root in self.roots
            for size in self.sizes
            for half in self.halves
        ]

    def counts_bytes(self, rank: int) -> bool:
        """Whether this is the rank that reads its host's interface counters."""
        return bool(self.netns) and self.hosts.index(self.hosts[rank]) == rank

    def settings_of(self, peer: str, built_in: list[dict[str, str]]) -> list[dict[str, str]]:
        return [values for name, values in self.settings if name == peer] or built_in


def make_options(flags: argparse.Namespace, launch: Launch | None) -> Options:
    """Raises InvalidArgumentError if the flags do not go together."""
    wants_gpu = flags.ngpus or flags.cudagraph or "nccl" in flags.against
    device = flags.device or ("cuda" if wants_gpu else "cpu")
    threads = (flags.nthreads or 1) * (flags.ngpus or 1)
    processes = launch.size if launch else flags.np or 1
    ranks, collective = processes * threads, flags.collective
    refuse(launch and flags.np, "--np starts processes, but a launcher has already started these")
    refuse(flags.iters and flags.seconds, "give -n or --seconds, not both")
    roots = range(ranks) if flags.root is None else (flags.root,)
    refuse(roots[-1] >= ranks, f"-r {flags.root}: the ranks are 0 to {ranks - 1}")
    refuse(flags.matmul and device == "cpu", "--matmul needs --device cuda")
    options = Options(
        collective=collective,
        sizes=(0,) if collective == "barrier" else _sizes(flags),
        elements=flags.datatype[:1] if collective == "barrier" else flags.datatype,
        ops=flags.op if collective in REDUCING else (NO_OP,),
        roots=tuple(roots) if collective in ROOTED else (-1,),
        halves=(flags.only.replace("-", "_"),) if flags.only else HALVES,
        iterations=MOST_CALLS[device] if flags.seconds else flags.iters or 20,
        seconds=flags.seconds or 0.0,
        warmups=flags.warmup_iters,
        repeats=flags.repeats,
        checks=flags.check,
        graph_launches=flags.cudagraph,
        compression=flags.compression,
        timeout=flags.timeout,
        device=device,
        api=flags.api or ("native" if device == "cuda" or flags.nthreads else "python"),
        launch=launch,
        processes=processes,
        threads=threads,
        against=flags.against,
        settings=tuple(flags.setting),
        nccl_lib=flags.nccl_lib,
        no_peer_access=flags.no_peer_access,
        registered=bool(flags.local_register),
        cublas=_find_cublas() if flags.matmul else None,
        netns=flags.netns,
        wire_rate=flags.wire_rate,
        json_file=flags.output_file,
        plot_file=flags.plot,
    )
    _check_sweep(options)
    _check_compression(options)
    _check_peers(options)
    check_hosts(options.netns, options.wire_rate, ranks, launch)
    return options


def _sizes(flags: argparse.Namespace) -> tuple[int, ...]:
    first, last = flags.minbytes, flags.maxbytes
    refuse(first > last, f"-b ({first} bytes) is above -e ({last} bytes)")
    if flags.stepfactor > 1:
        refuse(flags.stepbytes is not None, "give -i or -f, not both")
        refuse(first == 0, "-f needs -b above 0")
        sizes = [first]
        while sizes[-1] * flags.stepfactor <= last:
            sizes.append(sizes[-1] * flags.stepfactor)
        return tuple(sizes)
    refuse(flags.stepbytes == 0, "-i must be above 0")
    step = flags.stepbytes or 1 << 20
    refuse((last - first) // step >= MOST_SIZES, f"over {MOST_SIZES} sizes: raise -i, or use -f")
    return tuple(range(first, last + 1, step))


def _find_cublas() -> str:
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        for file in sorted(Path(folder).glob("*/lib/libcublas.so.*")):
            return str(file)
    found = ctypes.util.find_library("cublas")
    refuse(not found, "--matmul needs cuBLAS, from the CUDA toolkit or the nvidia-cublas wheel")
    return str(found)


def _check_sweep(options: Options) -> None:
    native, graphed = options.api == "native", options.graph_launches
    refuse(not options.trials, f"-o {options.ops[0]} has no meaning for the type given with -d")
    refuse(options.device == "cuda" and not native, "--device cuda needs --api native")
    refuse(options.threads > 1 and not native, "thread ranks (-t, -g) need --api native")
    refuse(graphed and options.device == "cpu", "-G needs --device cuda")
    refuse(options.registered and options.device == "cpu", "-R needs --device cuda")
    refuse(graphed and options.seconds, "-G captures a fixed number of calls: use -n")
    refuse(graphed and options.collective == "barrier", "a barrier cannot be captured with -G")
    if options.api == "python" and any(element.needs_ml_dtypes for element in options.elements):
        refuse(
            not importlib.util.find_spec("ml_dtypes"),
            "NumPy lacks bfloat16 and 8-bit floats: install ml_dtypes, or use --api native",
        )


def _check_compression(options: Options) -> None:
    if not options.compression:
        refuse("uncompressed" in options.against, "--against uncompressed needs --compression")
        return
    refuse(
        options.collective not in ("all_reduce", "reduce_scatter")
        or any(element.name != "float32" for element in options.elements)
        or not {"sum", "avg", "mulsum"}.issuperset(options.ops),
        "--compression is for all_reduce and reduce_scatter, of float, with sum, avg or mulsum",
    )
    refuse(options.api == "torch", "--compression needs --api python or native")


def _check_peers(options: Options) -> None:
    against, launch = options.against, options.launch
    for peer in {"gloo", "mpi"}.intersection(against):
        refuse(
            options.api == "native",
            f"{peer} runs as processes on host memory: use --np and --device cpu, not -t or -g",
        )
    refuse("nccl" in against and options.device == "cpu", "nccl needs --device cuda")
    refuse(options.nccl_lib and "nccl" not in against, "--nccl-lib needs --against nccl")
    for peer, _ in options.settings:
        refuse(peer not in against, f"--setting {peer}:... needs --against {peer}")
        refuse(launch and peer != "nccl", f"under a launcher, give {peer}'s settings to it")
    if "gloo" in against or options.api == "torch":
        refuse(not importlib.util.find_spec("torch"), "Gloo and --api torch need torch installed")
    if "mpi" in against:
        refuse(options.netns, "mpirun cannot reach ranks in --netns")
        refuse(not importlib.util.find_spec("mpi4py"), "--against mpi needs mpi4py installed")
        refuse(not launch and not shutil.which("mpirun"), "--against mpi needs mpirun on PATH")
        refuse(launch and launch.name == "torchrun", "--against mpi needs mpirun, srun or --np")


def check_hosts(
    netns: tuple[str, ...], wire_rate: float | None, ranks: int, launch: Launch | None
) -> None:
    refuse(wire_rate and len(netns) < 2, "--wire-rate needs two or more hosts in --netns")
    refuse(len(netns) > ranks, f"{len(netns)} namespaces need as many ranks: see --np")
    refuse(netns and launch, "--netns places ranks that this command starts, not a launcher's")
    refuse(
        launch and launch.local_size < launch.size and not launch.host,
        "ranks on several hosts need MASTER_ADDR set to rank 0's host (mpirun -x MASTER_ADDR=...)",
    )
