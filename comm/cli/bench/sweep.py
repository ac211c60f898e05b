"""The flags of a size sweep, and those that cannot go together."""

import argparse
import ctypes.util
import importlib.util
import shutil
from pathlib import Path

from accl.bench.collectives import REDUCING, ROOTED
from accl.bench.elements import COMPRESSIONS, NO_OP
from accl.bench.options import HALVES, Options
from accl.cli.arguments import new_file, rank_count, refuse, seconds, some_of, whole
from accl.cli.bench.flags import (
    PEERS,
    add_host_flags,
    add_mpi_flag,
    check_hosts,
    elements,
    ops,
    picture,
    root,
    setting,
)
from accl.launcher import Launch
from accl.sizes import parse_size

MOST_SIZES = 100_000
# The most calls that --seconds may put in a repeat. A full launch queue blocks a rank's thread
# inside the CUDA driver, where it can hold up the ranks that share its GPU.
MOST_CALLS = {"cpu": 100_000, "cuda": 100}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("as in nccl-tests").add_argument
    add("-b", "--minbytes", type=parse_size, default="32M", metavar="SIZE", help="first size (32M)")
    add("-e", "--maxbytes", type=parse_size, default="32M", metavar="SIZE", help="last size (32M)")
    add("-i", "--stepbytes", type=parse_size, metavar="SIZE", help="step between sizes (1M)")
    add("-f", "--stepfactor", type=whole(1), default=1, metavar="N", help="factor between sizes")
    add("-n", "--iters", type=whole(1), metavar="N", help="timed calls in a repeat (20)")
    add("-w", "--warmup_iters", type=whole(0), default=1, metavar="N", help="untimed calls (1)")
    add("-d", "--datatype", type=elements, default="float", help="a type, or all (float)")
    add("-o", "--op", type=ops, default="sum", help="a reduction, or all (sum)")
    add("-r", "--root", type=root, default=0, help="a rank, or all (0)")
    add("-c", "--check", type=whole(0), default=1, metavar="N", help="checked calls (1)")
    add("-g", "--ngpus", type=whole(1), metavar="N", help="GPU ranks for each of -t (1)")
    add("-t", "--nthreads", type=whole(1), metavar="N", help="thread ranks in a process (1)")
    add("-G", "--cudagraph", type=whole(0), default=0, metavar="N", help="graph replays (0)")
    add("-R", "--local_register", type=int, choices=(0, 1), default=0, help="register buffers (0)")
    add("-J", "--output_file", type=new_file, metavar="FILE", help="also write the results as JSON")
    add("-T", "--timeout", type=seconds, default=120.0, metavar="S", help="limit on a step (120)")

    add = parser.add_argument_group("ranks and timing").add_argument
    add("--np", type=rank_count(), metavar="N", help="start N local processes")
    add("--device", choices=("cpu", "cuda"), help="cpu, unless -g, -G or NCCL is asked for")
    add("--api", choices=("python", "torch", "native"), help="what ACCL is called through")
    add("--repeats", type=whole(1), default=3, metavar="N", help="report their median (3)")
    add("--seconds", type=seconds, metavar="S", help="instead of -n: how long a repeat should last")
    add("--only", choices=("in-place", "out-of-place"), help="skip the other half of the table")
    add("--compression", choices=COMPRESSIONS, help="what ACCL sends float32 as, between hosts")
    add("-m", "--agg_iters", type=whole(1), default=1, metavar="N", help="calls in a group (1)")
    add("--streams", type=whole(1), default=1, metavar="N", help="streams that take turns (1)")
    add("--matmul", action="store_true", help="run a matrix product meanwhile, and give its speed")
    add("--plot", type=picture, metavar="FILE", help="also draw a .png, .svg or .pdf")

    add = parser.add_argument_group("peers and limits").add_argument
    add(
        "--against",
        type=some_of(PEERS),
        default=(),
        metavar="LIST",
        help="any of gloo,mpi,nccl,uncompressed",
    )
    add(
        "--setting",
        type=setting,
        action="append",
        default=[],
        metavar="'PEER:NAME=VALUE ...'",
        help="an environment to run a peer in, or PEER:default; replaces its built-in list",
    )
    add("--nccl-lib", type=Path, metavar="FILE", help="libnccl.so.2, gzipped or not (the wheel's)")
    add_mpi_flag(add)
    add("--no-peer-access", action="store_true", help="make GPUs go through host memory")
    add_host_flags(add)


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
        grouped=flags.agg_iters,
        streams=flags.streams,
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
        mpi_folders=tuple(flags.mpi),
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
    several = options.grouped > 1 or options.streams > 1
    refuse(several and options.device == "cpu", "-m and --streams need --device cuda")
    refuse(options.streams > 1 and (graphed or options.grouped > 1), "--streams takes no -G or -m")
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
    refuse(options.mpi_folders and "mpi" not in against, "--mpi needs --against mpi")
    refuse(options.mpi_folders and launch, "--mpi starts its own ranks: use --np, not a launcher")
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
