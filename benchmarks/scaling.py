"""Hybrid+ beside a flat ring, on 2 to 2,048 hosts of 8 GPUs. All of it is modelled.

python benchmarks/scaling.py [--collective NAME] [--gbit RATE] [-o FILE.svg]
"""

import argparse
import itertools
import math
import os
from dataclasses import dataclass
from pathlib import Path

from accl import _core
from accl.cli.topo import svg_path
from accl.topo import svg

GPUS = 8
MACHINE = "v1;assumed" + ";gpu=,-1,18," * GPUS  # On an NVSwitch.
SIZES = {"256 KiB": 1 << 18, "1 GiB": 1 << 30}  # The smaller has 16 bytes for each of 16,384 ranks.
ALGORITHMS = {"Hybrid+": "hybrid", "flat ring": "ring"}
DRAWN = [2**power for power in range(1, 12)]
LISTED = (2, 8, 32, 128, 500, 512, 2048)
COLOURS = {"Hybrid+": svg.BLUE, "flat ring": svg.ORANGE, "bound": svg.MUTED}
WIDTH, HEIGHT, GAP = 300, 220, 70


@dataclass(frozen=True)
class Outcome:
    exchange: str
    seconds: float
    bound: float
    needs: dict[str, int]

    @property
    def memory(self) -> int:
        return sum(size for name, size in self.needs.items() if name.endswith("_bytes"))


Outcomes = dict[tuple[str, str, int], Outcome]  # By size, algorithm and hosts.


def model(collective: str, size: int, algorithm: str, hosts: int, gbit: float) -> Outcome:
    os.environ["ACCL_ALGO"] = algorithm
    block = size if collective == "all_reduce" else size // (hosts * GPUS * 16) * 16
    question = (collective, block, "float32", MACHINE, GPUS, hosts, True)
    answer = _core.explain(*question, network=gbit * 1e9 / 8)
    chosen = answer["bids"][0]
    exchange = chosen["description"].partition("(")[2].partition(" ")[0]
    return Outcome(exchange, chosen["seconds"], answer["bound_seconds"], _core.footprint(*question))


def duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def print_tables(outcomes: Outcomes) -> None:
    for size in SIZES:
        print(f"\n{size}. Pairs are Hybrid+ / flat ring, for the busiest rank:\n")
        print(
            "| hosts | bound | Hybrid+ | its exchange | flat ring "
            "| messages sent | peers | connections | memory, MiB |"
        )
        print("|--:|--:|--:|---|--:|--:|--:|--:|--:|")
        for hosts in LISTED:
            ours, ring = (outcomes[size, algorithm, hosts] for algorithm in ALGORITHMS)
            cells = [f"{hosts:,}", duration(ours.bound), duration(ours.seconds), ours.exchange]
            cells += [duration(ring.seconds)]
            for name in ("messages", "peers", "connections"):
                cells += [f"{ours.needs[name]:,} / {ring.needs[name]:,}"]
            cells += [f"{ours.memory / 2**20:.1f} / {ring.memory / 2**20:.1f}"]
            print("|", " | ".join(cells), "|")


def draw_panel(
    canvas: svg.Canvas, left: float, top: float, title: str, lines: dict[str, list[float]]
) -> None:
    """Both axes are logarithmic."""
    low = math.floor(math.log10(min(map(min, lines.values()))))
    high = math.ceil(math.log10(max(map(max, lines.values()))))
    xs = [left + WIDTH * place / (len(DRAWN) - 1) for place in range(len(DRAWN))]

    def y_of(seconds: float) -> float:
        return top + HEIGHT * (high - math.log10(seconds)) / (high - low)

    canvas.text(left + WIDTH / 2, top - 10, title, 14, font_weight="bold")
    for seconds in (10.0**power for power in range(low, high + 1)):
        canvas.path("M", left, y_of(seconds), "h", WIDTH, stroke=svg.RULE, stroke_width=0.5)
        canvas.text(left - 6, y_of(seconds) + 4, duration(seconds), 11, "end", fill=svg.MUTED)
    for x, hosts in list(zip(xs, DRAWN, strict=True))[::2]:
        canvas.text(x, top + HEIGHT + 16, f"{hosts:,}", 11, fill=svg.MUTED)
    canvas.text(left + WIDTH / 2, top + HEIGHT + 34, "hosts", 12, fill=svg.MUTED)
    for place, (name, times) in enumerate(lines.items()):
        corners = itertools.chain(*zip(xs, map(y_of, times), strict=True))
        dashes = "4 4" if name == "bound" else "none"
        canvas.path("M", *corners, stroke=COLOURS[name], stroke_width=2, stroke_dasharray=dashes)
        canvas.text(left + 8, top + 16 + 15 * place, name, 12, "start", fill=COLOURS[name])


def draw(outcomes: Outcomes, title: str, subtitle: str, path: Path) -> None:
    canvas = svg.Canvas(title)
    top = canvas.heading(subtitle) + 24
    for place, size in enumerate(SIZES):
        lines = {
            name: [outcomes[size, name, hosts].seconds for hosts in DRAWN]
            for name in reversed(ALGORITHMS)
        }
        lines["bound"] = [outcomes[size, "Hybrid+", hosts].bound for hosts in DRAWN]
        draw_panel(canvas, GAP + place * (WIDTH + GAP), top, size, lines)
    canvas.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    collectives = ("all_reduce", "all_gather", "reduce_scatter")
    parser.add_argument("--collective", choices=collectives, default="all_reduce")
    parser.add_argument("--gbit", type=float, default=10, help="a host's network, in Gbit/s (10)")
    parser.add_argument("-o", "--output", type=svg_path, metavar="FILE.svg", help="also draw it")
    options = parser.parse_args()
    if not 0.001 <= options.gbit <= 1e6:
        parser.error(f"--gbit is {options.gbit}, but must be from 0.001 to 1000000")
    for name in ("ACCL_DETERMINISTIC", "NCCL_P2P_DISABLE"):
        os.environ.pop(name, None)

    counts = {*LISTED, *(DRAWN if options.output else ())}
    outcomes = {
        (size, name, hosts): model(
            options.collective, SIZES[size], ALGORITHMS[name], hosts, options.gbit
        )
        for size, name, hosts in itertools.product(SIZES, ALGORITHMS, counts)
    }
    title = f"Modelled time of a float32 {options.collective}"
    subtitle = f"Hosts of {GPUS} GPUs on an NVSwitch, with {options.gbit:g} Gbit/s a host"
    print(f"{title}. {subtitle}.")
    print_tables(outcomes)
    if options.output:
        draw(outcomes, title, subtitle, options.output)


if __name__ == "__main__":
    main()
