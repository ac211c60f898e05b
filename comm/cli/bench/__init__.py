"""The `accl bench` command. Each benchmark is a subcommand of it."""

import argparse
import functools

from accl.bench.collectives import COLLECTIVES
from accl.cli.bench import report, sweep, train
from accl.errors import InvalidArgumentError
from accl.launcher import detect

HELP = {
    "all_to_all_v": "all-to-all with blocks of different sizes",
    "sendrecv": "each rank sends to the next and receives from the one before",
}


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "time a collective or a training job, beside other libraries"
    bench = subparsers.add_parser("bench", help=summary, description=summary)
    benchmarks = bench.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for collective in COLLECTIVES:
        joined = collective.replace("_", "")
        spellings = {joined, f"{joined}_perf", f"{collective}_perf"} - {collective}
        parser = benchmarks.add_parser(
            collective,
            aliases=sorted(spellings),
            help=HELP.get(collective, ""),
            usage=f"accl bench {collective} [options]",
        )
        sweep.add_flags(parser)
        parser.set_defaults(collective=collective, run=functools.partial(_sweep, parser))

    about = "train ResNet, BERT, Llama and Stable Diffusion under DDP, FSDP2 and HSDP"
    parser = benchmarks.add_parser(
        "train", help=about, description=about, usage="accl bench train [options]"
    )
    train.add_flags(parser)
    parser.set_defaults(run=functools.partial(_train, parser))

    about = "run every comparison that this machine allows, and write tables and plots"
    parser = benchmarks.add_parser(
        "report", help=about, description=about, usage="accl bench report [options]"
    )
    report.add_flags(parser)
    parser.set_defaults(run=report.run)


def _sweep(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> int:
    # It imports NumPy, which other commands need not wait for.
    from accl.bench.sweep import sweep as measure

    try:
        options = sweep.make_options(flags, detect())
    except InvalidArgumentError as error:
        parser.error(str(error))
    return measure(options)


def _train(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> int:
    from accl.bench.train.session import train as measure

    try:
        options = train.make_options(flags, detect())
    except InvalidArgumentError as error:
        parser.error(str(error))
    return measure(options)
