"""Times a compressed float32 all_reduce against the wire's limit for whole float32, with its error.

    tools/test-hosts up 2 2gbit
    python benchmarks/compression_speed.py --netns host0,host1 --gbit 2

The data is random normal numbers, which are new for each call. The error is the norm of the
difference from the exact sum, over that sum's norm: for one call, and for the total of all calls.
"""

import argparse
import functools
import importlib
import os
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

import accl
from accl._spawn.ranks import start_ranks
from accl.sizes import format_bytes, parse_size

# The compression, and whether it has error feedback.
FORMS = {
    "none": (None, False),
    "bf16": ("bf16", False),
    "int8": ("int8", False),
    "int8 with feedback": ("int8", True),
}


def run_rank(flags, launch, send):
    hosts, random = len(flags.netns), np.random.default_rng(launch.rank)
    with accl.Communicator.from_env() as comm:
        for size in flags.sizes:
            count = size // 4
            limit = size * 2 * (hosts - 1) / hosts / (flags.gbit * 1e9 / 8)
            feedback, exact_total = accl.ErrorFeedback(count), np.zeros(count, np.float32)
            outputs = {name: np.ones(count, np.float32) for name in FORMS}
            totals = {name: np.zeros(count, np.float32) for name in FORMS}
            times = {name: [] for name in FORMS}
            for _ in range(1 + flags.repeats):
                data = random.standard_normal(count, np.float32)
                for name, (compression, feeds) in FORMS.items():
                    options = {"compression": compression, "feedback": feedback if feeds else None}
                    comm.barrier()
                    start = time.perf_counter()
                    comm.all_reduce(data, out=outputs[name], **options)
                    times[name].append(comm.all_reduce(time.perf_counter() - start, "max"))
                    totals[name] += outputs[name]
                exact_total += outputs["none"]
            for name in FORMS:
                errors = [
                    np.linalg.norm(ours - exact) / np.linalg.norm(exact)
                    for ours, exact in (
                        (outputs[name], outputs["none"]),
                        (totals[name], exact_total),
                    )
                ]
                if errors[0] > 0.05:
                    raise SystemExit(f"{name} gave a wrong sum")
                seconds = median(times[name][1:])
                figures = f"{seconds * 1e3:.1f} | {limit / seconds:.2f} | "
                figures += " | ".join(f"{error:.2%}" for error in errors)
                if launch.rank == 0:
                    send({"line": f"| {format_bytes(size)} | {name} | {figures} |"})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--netns", type=lambda text: text.split(","), required=True, help="two or more hosts")
    add("--gbit", type=float, required=True, help="the rate of each host's link")
    add("--np", type=int, help="by default, one rank a host")
    add("--sizes", type=lambda text: [*map(parse_size, text.split(","))], default="32M,256M")
    add("--repeats", type=int, default=5)
    flags = parser.parse_args()
    if len(flags.netns) < 2 or flags.gbit <= 0 or flags.repeats < 1 or min(flags.sizes) < 4:
        parser.error("it needs two hosts or more, and a positive rate, sizes and repeats")
    print("| size | sent as | ms | times the wire's limit | error | error of the total |")
    print("|--:|---|--:|--:|--:|--:|")
    # By its module's name, since other processes cannot find it in __main__.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    rank = functools.partial(importlib.import_module(Path(__file__).stem).run_rank, flags)
    count = flags.np or len(flags.netns)
    start_ranks(rank, count, flags.netns, lambda record: print(record["line"], flush=True), 600)


if __name__ == "__main__":
    main()
