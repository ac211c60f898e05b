"""The flags of `accl bench train`, and those that cannot go together."""

import argparse
import dataclasses
import functools
import importlib.util

from accl import setting
from accl.bench.train.catalog import MODELS
from accl.bench.train.options import COMPILED_PEERS, PARTS, PARTS_APART, Options
from accl.cli.arguments import new_file, rank_count, refuse, seconds, some_of, whole
from accl.cli.bench import flags as kinds
from accl.launcher import Launch
from accl_torch_autoload import accelerations

STRATEGIES = ("ddp", "fsdp2", "hsdp")
BACKENDS = ("accl", "gloo", "nccl")
PEERS = ("gloo", "nccl", "nccl-tuned", "nccl-plugin", *COMPILED_PEERS)
BATCH = {"cpu": 2, "cuda": 32}
TIMEOUT, COMPILING_TIMEOUT = 300.0, 1800.0


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the job").add_argument
    add(
        "--model",
        type=some_of(tuple(MODELS)),
        default="resnet-50,bert-base,llama-130m",
        metavar="LIST",
        help=f"any of {', '.join(MODELS)} (%(default)s)",
    )
    add(
        "--parallel",
        type=some_of(STRATEGIES),
        default="ddp",
        metavar="LIST",
        help="any of ddp, fsdp2, hsdp (ddp)",
    )
    add("--shard", type=whole(1), metavar="N", help="ranks that share a copy in hsdp (a host's)")
    add("--batch", type=whole(1), metavar="N", help="samples a rank (2, or 32 on CUDA)")
    add("--sequence", type=whole(2), metavar="N", help="tokens a sample (by the model)")
    add("--image", type=whole(32), metavar="N", help="an image's side (by the model)")
    add(
        "--precision",
        choices=("fp32", "bf16", "fp16"),
        help="of the compute (fp32, or bf16 on CUDA)",
    )
    add("--seed", type=whole(0), default=0, metavar="N", help="of the weights and the data (0)")

    add = parser.add_argument_group("ranks and timing").add_argument
    add("--np", type=rank_count(), metavar="N", help="start N local processes")
    add("--device", choices=("cpu", "cuda"), help="cpu, unless NCCL is asked for")
    add("-n", "--steps", type=whole(1), default=10, metavar="N", help="timed steps (10)")
    # DDP lays its buckets out anew in the second step.
    add("-w", "--warmup", type=whole(0), default=3, metavar="N", help="untimed steps first (3)")
    add(
        "-T",
        "--timeout",
        type=seconds,
        metavar="S",
        help="for a step (300, or 1800 if it compiles)",
    )
    kinds.add_host_flags(add)

    add = parser.add_argument_group("comparisons and output").add_argument
    add(
        "--against",
        type=some_of(PEERS),
        default=(),
        metavar="LIST",
        help=f"any of {', '.join(PEERS)}",
    )
    add(
        "--setting",
        type=functools.partial(kinds.setting, libraries=BACKENDS),
        action="append",
        default=[],
        metavar="'BACKEND:NAME=VALUE ...'",
        help="also run accl, gloo or nccl in this environment",
    )
    add(
        "--ablate",
        nargs="?",
        const="all",
        choices=("communication", "step", "all"),
        help="turn on ACCL's features one at a time (all)",
    )
    add(
        "--accelerate",
        type=some_of(("all", *PARTS, *PARTS_APART)),
        default=(),
        metavar="LIST",
        help=f"also run with any of {', '.join(PARTS + PARTS_APART)}; all is the first six",
    )
    add("--tuning-steps", type=whole(1), default=100, metavar="N", help="for its autotune (100)")
    add("-J", "--output_file", type=new_file, metavar="FILE", help="also write JSON")
    add("--plot", type=kinds.picture, metavar="FILE", help="also draw a .png, .svg or .pdf")


def make_options(flags: argparse.Namespace, launch: Launch | None) -> Options:
    """Raises InvalidArgumentError if the flags do not go together."""
    others = [*flags.against, *(backend for backend, _ in flags.setting if backend != "accl")]
    wants_nccl = any(name.startswith("nccl") for name in others)
    device = flags.device or ("cuda" if wants_nccl else "cpu")
    ranks = launch.size if launch else flags.np or 1
    refuse(launch and flags.np, "--np starts processes, but a launcher has already started these")
    refuse(wants_nccl and device == "cpu", "nccl needs --device cuda")
    refuse(
        others and setting("ACCL_ENABLE") == "1",
        "under `accl run` or ACCL_ENABLE=1 the peers would be ACCL too: run this without it",
    )
    refuse(accelerations(), "ACCL_ACCELERATE would change every run: give --accelerate instead")
    kinds.check_hosts(flags.netns, flags.wire_rate, ranks, launch)
    parts = [part for part in flags.accelerate if part != "all"]
    parts += PARTS * ("all" in flags.accelerate)
    options = Options(
        models=flags.model,
        strategies=flags.parallel,
        batch=flags.batch or BATCH[device],
        sequence=flags.sequence,
        image=flags.image,
        precision=flags.precision or ("bf16" if device == "cuda" else "fp32"),
        steps=flags.steps,
        warmups=flags.warmup,
        seed=flags.seed,
        device=device,
        shard=_shard(flags, launch, ranks),
        against=flags.against,
        settings=tuple(flags.setting),
        ablate=flags.ablate,
        accelerate=tuple(parts),
        tuning_steps=flags.tuning_steps,
        launch=launch,
        ranks=ranks,
        netns=flags.netns,
        wire_rate=flags.wire_rate,
        timeout=flags.timeout or TIMEOUT,
        json_file=flags.output_file,
        plot_file=flags.plot,
    )
    if options.times_the_step and not flags.timeout:
        options = dataclasses.replace(options, timeout=COMPILING_TIMEOUT)
    for name in options.models:
        refuse(
            MODELS[name].family == "resnet" and options.batch == 1 and options.extent(name) == 32,
            "batch normalization needs more than one value: raise --batch or --image",
        )
    diffuses = any(MODELS[name].family == "dreambooth" for name in options.models)
    for package in ["torch", "transformers"] + ["diffusers"] * diffuses:
        refuse(not importlib.util.find_spec(package), f"this needs {package} installed")
    return options


def _shard(flags: argparse.Namespace, launch: Launch | None, ranks: int) -> int:
    if "hsdp" not in flags.parallel:
        refuse(flags.shard, "--shard needs --parallel hsdp")
        return ranks
    if flags.shard:
        refuse(ranks % flags.shard, f"--shard {flags.shard} does not divide {ranks} ranks")
        return int(flags.shard)
    local = launch.local_size if launch else ranks // max(len(flags.netns), 1)
    shard = local if 1 < local < ranks else ranks // 2
    refuse(
        shard < 2 or ranks % shard,
        f"hsdp needs two or more copies of the model, each on two or more ranks, and there are "
        f"{ranks}: change the ranks, or give --shard",
    )
    return shard
