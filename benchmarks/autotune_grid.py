"""Holds DDP autotuning against a full grid, on two emulated hosts with a delay. Needs root.

    python benchmarks/autotune_grid.py --rate 1gbit --delay-ms 5

The model is a chain of small linear layers, whose real gradients are reduced. A sleep in each
layer's backward pass stands for a GPU's work, which also leaves the CPU idle. The grid holds
every combination of buckets, algorithm, slice size, channel count and connection count. Its
quickest few meet again, and the final figures come from new samples, taken in turn.
"""

import argparse
import functools
import importlib
import itertools
import os
import random
import sys
import time
from pathlib import Path
from statistics import median

from delayed_hosts import delayed_hosts

from accl._spawn.ranks import start_ranks
from accl.tuning import Rule

MIB = 1 << 20
# Between two hosts of one rank, ring and halving are the same plan as direct.
ALGORITHMS = ("hybrid:direct", "hybrid:direct+one_shot")


def make_network(flags):
    import torch

    class Layer(torch.nn.Linear):
        def forward(self, inputs):
            outputs = inputs + super().forward(inputs).tanh()
            outputs.register_hook(lambda _: time.sleep(flags.backward_ms / 1e3 / flags.layers))
            return outputs

    torch.manual_seed(0)
    return torch.nn.Sequential(*(Layer(flags.width, flags.width) for _ in range(flags.layers)))


class Job:
    def __init__(self, flags):
        import torch

        self.torch, self.flags = torch, flags
        self.model = torch.nn.parallel.DistributedDataParallel(
            make_network(flags), bucket_cap_mb=flags.bucket_cap_mb, gradient_as_bucket_view=True
        )
        torch.manual_seed(torch.distributed.get_rank())

    def step(self):
        start = time.perf_counter()
        self.model(self.torch.randn(2, self.flags.width)).square().mean().backward()
        self.model.zero_grad(set_to_none=False)
        return time.perf_counter() - start

    def in_turn(self, settings, rounds, steps):
        """Each setting's median step. A setting is a layout of buckets, and rules."""
        from accl.torch import build, models

        times, order = [[] for _ in settings], random.Random(0)
        for _ in range(rounds):
            for index in order.sample(range(len(settings)), len(settings)):
                layout, rules = settings[index]
                models.backend_of(self.model).set_rules(rules)
                build.load_reducer().set_layout(self.model.reducer, layout)
                times[index] += [self.step() for _ in range(1 + steps)][1:]
        total = self.torch.tensor(times, dtype=self.torch.float64)
        self.torch.distributed.all_reduce(total, self.torch.distributed.ReduceOp.AVG)
        return [median(row) for row in total.tolist()]


def grid(flags, knobs, total_bytes):
    """Each point's name and setting."""
    from accl.torch.knobs import Buckets, Choice

    caps = [total_bytes >> shift for shift in range(flags.halvings + 1)]
    lower = itertools.product(ALGORITHMS, flags.slices, flags.channels, flags.connections)
    layouts = {}
    for buckets in itertools.starmap(Buckets, itertools.product(caps, (True, False))):
        layouts.setdefault(repr(knobs.layout(Choice(buckets))), buckets)
    for buckets, values in itertools.product(layouts.values(), lower):
        rule = Rule("all_reduce", False, 0, None, *(value or None for value in values))
        yield f"{buckets}, {values}", (knobs.layout(Choice(buckets)), [rule])


def rank_main(flags, launch, send):
    import torch.distributed as dist

    import accl.torch
    from accl.torch import build, knobs, models

    dist.init_process_group("accl")
    job = Job(flags)
    model, backend = job.model, models.backend_of(job.model)

    def setting():
        return build.load_reducer().layout(model.reducer), backend.rules()

    def say(line):
        if launch.rank == 0:
            send({"line": line})

    for _ in range(3):
        job.step()
    untuned, total_bytes = setting(), sum(weight.nbytes for weight in model.parameters())
    points = dict(grid(flags, knobs.Knobs(model), total_bytes))
    say(f"{2 * flags.layers} tensors, {total_bytes / MIB:.1f} MiB; {len(points)} points")

    tuned = []
    for _ in range(flags.runs):
        job.in_turn([untuned], 1, 1)
        accl.torch.autotune(model)
        while not (status := accl.torch.autotune_status(model)).done:
            job.step()
        tuned.append(setting())
        say(f"autotuned in {status.steps} steps: {status.chosen}")

    names = list(points)
    for keep, rounds in ((12, 1), (1, 4)):
        seconds = dict(zip(names, job.in_turn([points[n] for n in names], rounds, 2), strict=True))
        names = sorted(names, key=seconds.get)
        if flags.each:
            say("\n".join(f"{1e3 * seconds[name]:8.1f} ms  {name}" for name in names))
        del names[keep:]
    say(f"the grid's best: {names[0]}")
    before, best, *after = job.in_turn([untuned, points[names[0]], *tuned], 6, 3)
    say(f"a step: untuned {1e3 * before:.1f} ms, the grid's best {1e3 * best:.1f} ms")
    for one in after:
        say(
            f"autotuned {1e3 * one:.1f} ms: {before / one:.2f}x untuned, {best / one:.2f}x the best"
        )
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--rate", default="1gbit", help="of each host's link, as tc takes it")
    add("--delay-ms", type=float, default=5, help="one way")
    add("--layers", type=int, default=100)
    add("--width", type=int, default=128)
    add("--backward-ms", type=float, default=40, help="slept in each backward pass")
    add("--bucket-cap-mb", type=float, help="where tuning starts; by default, at DDP's own")
    add("--halvings", type=int, default=4, help="of the whole model, for the grid's bucket sizes")
    for name, values in (("slices", [0, 1 << 18, 1 << 20]), ("channels", [0, 16])):
        add(f"--{name}", type=int, nargs="+", default=values, help="0 is the default")
    add("--connections", type=int, nargs="+", default=[0, 1], help="0 is the default")
    add("--runs", type=int, default=2, help="of the autotuner")
    add("--each", action="store_true", help="list every point's time")
    flags = parser.parse_args()
    if min(flags.layers, flags.width, flags.runs) < 1 or min(flags.delay_ms, flags.backward_ms) < 0:
        parser.error("--layers, --width and --runs must be positive, and times not negative")
    # By its module's name, since other processes cannot find it in __main__.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    rank = functools.partial(importlib.import_module(Path(__file__).stem).rank_main, flags)
    with delayed_hosts(flags.rate, flags.delay_ms / 1e3) as hosts:
        start_ranks(rank, 2, hosts, lambda record: print(record["line"], flush=True), 3600)


if __name__ == "__main__":
    main()
