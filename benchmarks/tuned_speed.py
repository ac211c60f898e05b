"""Runs `accl tune`, and then in fresh processes sets its profile against two others.

    python benchmarks/tuned_speed.py --np 2
    python benchmarks/tuned_speed.py --np 4 --netns host0,host1

One is no profile. The other is the best point of a grid over every algorithm, slice size, channel
count and connection count, which is then tried with each socket buffer. The final figures come
from new samples, taken in turn. "noise" is no profile against itself, in the same samples.
"""

import argparse
import functools
import importlib
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median

import accl
from accl._spawn.ranks import start_ranks
from accl.sizes import format_bytes, parse_size
from accl.tune.display import describe_rule
from accl.tune.probe import HOST, WHOLE_MESSAGE, Case, Probe, find_gpu
from accl.tuning import LEAST_SLICE_BYTES, SOCKET_BUFFER_BYTES, Rule


def grid(probe, case):
    """Every setting that runs the case in another way."""
    for one in probe.candidates(case):
        sizes = [case.nbytes >> shift for shift in range(0, 9, 2 if one.uses_tcp else 1)]
        counts = [None, 1, 8, 32] if one.uses_tcp and case.nbytes >= 65536 else [None]
        for size in [None, *(size for size in sizes if size >= 4 * LEAST_SLICE_BYTES)]:
            slices = -(-case.nbytes // (size or one.slice_bytes))
            most = one.most_channels if one.in_kernel else min(one.most_channels, slices)
            depths = [None, *(n for n in (2, 4, 8, 16, 32, 64) if n <= most and n != one.channels)]
            for depth, count in itertools.product(depths, counts):
                yield Rule(case.collective, probe.cuda, 0, None, one.algorithm, size, depth, count)


def in_turn(probe, case, settings, calls, warm_ups, seconds, fewest):
    """Each setting's times, from rounds in shuffled order."""
    times, order, until = [[] for _ in settings], random.Random(1), probe.now + seconds
    while len(times[0]) < fewest or probe.now < until:
        for index in order.sample(range(len(settings)), len(settings)):
            times[index].append(probe.time(case, settings[index], calls, warm_ups))
    return times


def compare(probe, case, tuned, seconds):
    one_call = min(probe.time(case, [], 3) for _ in range(3))
    uses_tcp = probe.candidates(case)[0].uses_tcp
    calls = max(1, round((0.004 if uses_tcp else 0.002) / one_call))
    points = list(grid(probe, case))
    random.Random(2).shuffle(points)
    points.sort(key=lambda rule: rule.algorithm.startswith("flat"))  # In case time runs out.
    until, screened = probe.now + seconds * 0.5, {}
    # Earlier cases may have used up all the time.
    for rule in itertools.takewhile(lambda _: probe.now < until or not screened, points):
        screened[rule] = probe.time(case, [rule], calls, int(one_call < 0.004))
    field = sorted(screened, key=screened.get)[:12]
    for keep, share in ((3, 0.1), (1, 0.05)):
        times = in_turn(probe, case, [[rule] for rule in field], calls, 1, seconds * share, 3)
        field = sorted(field, key=dict(zip(field, map(median, times), strict=True)).get)[:keep]
    if uses_tcp and case.nbytes >= SOCKET_BUFFER_BYTES[0]:
        field += [replace(field[0], socket_buffer_bytes=size) for size in SOCKET_BUFFER_BYTES]
        times = in_turn(probe, case, [[rule] for rule in field], calls, 3, seconds * 0.05, 3)
        field = [min(field, key=dict(zip(field, map(median, times), strict=True)).get)]

    settings = [tuned, [], field, []]
    for rules in settings[:3]:
        probe.check(case, rules)
    reconnects = any(rule.socket_buffer_bytes for rule in (*tuned, *field))
    ours, untuned, best, again = in_turn(
        probe, case, settings, 2 * calls, 3 if reconnects else 1, seconds * 0.3, 9
    )

    def ratio(first, second):
        return median(a / b for a, b in zip(first, second, strict=True))

    return {
        **case._asdict(),
        "times": [median(times) for times in (untuned, ours, best)],
        "ratios": [ratio(ours, untuned), ratio(ours, best), ratio(again, untuned)],
        "points": f"{len(screened)}/{len(points)}",
        "best": describe_rule(asdict(field[0])),
    }


def run_rank(options, launch, send):
    with accl.Communicator.from_env(timeout=60) as comm:
        memory = find_gpu(launch.local_rank) if options.device == "cuda" else HOST
        if memory.device is not None:
            comm.attach_device(memory.device)
        tuned = comm.rules()
        probe = Probe(comm, memory, max(options.sizes), time.monotonic())
        cases = list(itertools.product(options.sizes, options.collectives.split(",")))
        for index, (size, name) in enumerate(cases):
            # Larger calls need more of the time.
            weights = [max(size / 2**20, 0.25) ** 0.5 for size, _ in cases[index:]]
            seconds = (options.seconds - probe.now) * weights[0] / sum(weights)
            block = size if name in WHOLE_MESSAGE else size // comm.size // 4 * 4
            send(compare(probe, Case(name, block), tuned, seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--np", type=int, default=2)
    add("--netns", default="")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--collectives", default="all_reduce,all_gather")
    add("--sizes", type=lambda text: [*map(parse_size, text.split(","))], default="64K,1M,8M")
    add("--budget", default="30", help="seconds for accl tune")
    add("--seconds", type=float, default=60, help="seconds for the comparison")
    options = parser.parse_args()

    rows = []

    def show(row):
        rows.append(row)
        times = "".join(f"{seconds * 1e6:11.1f}" for seconds in row["times"])
        ratios = "".join(f"{ratio:9.3f}" for ratio in row["ratios"])
        call = f"{row['collective']:15}{format_bytes(row['nbytes']):>9}"
        print(f"{call}{times}{ratios}{row['points']:>10}  {row['best']}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        here = Path(__file__)
        os.environ["ACCL_PROFILE"] = f"{folder}/profile.json"
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        flags = {
            **{
                name: getattr(options, name)
                for name in ("np", "netns", "device", "collectives", "budget")
            },
            "minbytes": min(options.sizes),
            "maxbytes": max(options.sizes),
        }
        words = [f"--{name}={value}" for name, value in flags.items() if value]
        subprocess.run([sys.executable, "-m", "accl", "tune", *words], check=True)
        print(
            f"\n{'call':15}{'block':>9} untuned us   tuned us    grid us /untuned    /grid    noise"
            "    points  the grid's best"
        )
        # By its module's name, since other processes cannot find it in __main__.
        rank = functools.partial(importlib.import_module(here.stem).run_rank, options)
        start_ranks(rank, options.np, [*filter(None, options.netns.split(","))], show, 120)
    untuned, best, noise = zip(*(row["ratios"] for row in rows), strict=True)
    print(f"tuned / untuned time, at worst:    {max(untuned):.3f} (goal: 1.03 or less)")
    print(f"tuned / exhaustive time, at worst: {max(best):.3f} (goal: 1.05 or less)")
    print(f"untuned / itself, furthest from 1: {max(noise, key=lambda ratio: abs(ratio - 1)):.3f}")


if __name__ == "__main__":
    main()
