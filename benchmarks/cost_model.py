"""Holds the cost model against the sweeps in folders that `accl bench report` wrote.

python benchmarks/cost_model.py accl-report [FOLDER ...] [--each]
"""

import argparse
import json
import math
import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accl import _core
from accl.bench.report import stored
from accl.bench.report.figures import points_of
from accl.bench.report.testbeds import BY_NAME, TESTBEDS

LARGE = 1 << 20
LANES = 18  # Of an NVSwitch, which is also what ranks on one GPU are planned for.
IN_BLOCKS = ("all_gather", "reduce_scatter", "all_to_all")
TYPES = {"half": "float16", "float": "float32", "double": "float64"}
# Which of a GPU's measured rates holds a collective up, if not the one for both ways at once.
ONE_WAY = {"all_gather": "to_gpu", "broadcast": "to_gpu", "reduce_scatter": "to_host"}


@dataclass(frozen=True)
class Point:
    collective: str
    element: str
    size: int
    predicted: float
    measured: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1

    @property
    def factor(self) -> float:
        """1 or more, so that half the time is as far out as twice the time."""
        return max(self.predicted / self.measured, self.measured / self.predicted)

    @property
    def label(self) -> str:
        unit, shift = ("MiB", 20) if self.size >= LARGE else ("KiB", 10)
        return f"{self.collective}, {self.size / (1 << shift):g} {unit}"


def measured_rates(sweep: dict[str, Any], machine: str) -> dict[str, float]:
    """Those that the sweep recorded, as one rank gets them."""
    config, pcie = sweep["config"], sweep["pcie"]
    rates = {"network": config["wire_rate"]} if config["wire_rate"] else {}
    if config["device"] == "cpu" and sweep["copy_rate"]:
        rates["memory"] = sweep["copy_rate"] / config["ranks"]
    if pcie:
        gpus = re.search(r", ([1-9][0-9]*) ", machine)
        sharing = math.ceil(config["ranks"] / (int(gpus[1]) if gpus else 1))
        rates["pcie"] = pcie[ONE_WAY.get(config["collective"], "both_ways")] / sharing
        rates["gpu"] = 2 * pcie["within_gpu"] / sharing  # A copy both reads and writes.
        if sharing == config["ranks"]:  # A peer's memory is the same GPU's.
            rates["lane"] = rates["gpu"] / LANES
    return rates


def points(sweep: dict[str, Any], rates: dict[str, float], hosts: int = 0) -> Iterator[Point]:
    config = sweep["config"]
    collective, ranks = config["collective"], config["ranks"]
    hosts = hosts or len(config["netns"] or [""])
    on_device = config["device"] == "cuda"
    has_peers = on_device and not config["no_peer_access"]
    machine = "v1;assumed" + f";gpu=,-1,{LANES}," * (ranks // hosts) if has_peers else ""
    for element, size, ours in points_of(sweep):
        if ours["nwrong"]:
            continue
        answer = _core.explain(
            collective,
            size // ranks if collective in IN_BLOCKS else size,
            TYPES.get(element, element),
            machine,
            ranks // hosts,
            hosts,
            on_device,
            compression=config["compression"],
            **rates,
        )
        yield Point(collective, element, size, answer["bids"][0]["seconds"], ours["time"] / 1e6)


def collect(folders: Sequence[Path]) -> dict[tuple[str, str], list[Point]]:
    """By machine and testbed. Of two folders' jobs of one name and machine, the later counts."""
    jobs = {}
    for folder in folders:
        if not (folder / "jobs").is_dir():
            raise SystemExit(f"{folder} holds no report: `accl bench report -o FOLDER` writes one")
        for name, entry in stored.load(folder).items():
            if BY_NAME[entry["bed"]].kind == "sweep" and entry["result"]:
                jobs[entry["machine"], entry["bed"], name] = folder / "jobs" / f"{name}.json"
    testbeds = defaultdict(list)
    for (machine, testbed, _), file in jobs.items():
        try:
            sweep = json.loads(file.read_bytes())["result"]  # A report reads only part of it.
            # Registered buffers replace the chosen plan with one that makes no bid.
            if not sweep["config"]["registered"]:
                testbeds[machine, testbed] += list(points(sweep, measured_rates(sweep, machine)))
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            print(f"ignoring {file}: it is damaged ({error!r})", file=sys.stderr)
    order = [testbed.name for testbed in TESTBEDS]
    keys = sorted(testbeds, key=lambda key: (key[0], order.index(key[1])))
    return {key: testbeds[key] for key in keys if testbeds[key]}


def summary(some: Sequence[Point]) -> list[str]:
    if not some:
        return ["", ""]
    worst = max(some, key=lambda point: point.factor)
    median = statistics.median(abs(point.error) for point in some)
    return [f"{median:.0%}", f"{worst.error:+.0%} ({worst.label})"]


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--each", action="store_true", help="list every size, not a summary")
    options = parser.parse_args()
    for name in ("ACCL_ALGO", "ACCL_DETERMINISTIC", "NCCL_P2P_DISABLE"):
        os.environ.pop(name, None)
    testbeds = collect(options.folders)
    if not testbeds:
        raise SystemExit("these reports hold no finished sweep that the model prices")

    print("An error is the predicted time over the measured one, less 1. Large is from 1 MiB.")
    for machine in dict.fromkeys(machine for machine, _ in testbeds):
        print(f"\n{machine}:\n")
        if options.each:
            row("testbed", "call", "type", "predicted, µs", "measured, µs", "error")
            print("|---|---|---|--:|--:|--:|")
        else:
            row("testbed", "figures", "small: median", "worst", "large: median", "worst")
            print("|---|--:|--:|---|--:|---|")
        for testbed, found in (
            (testbed, found) for (on, testbed), found in testbeds.items() if on == machine
        ):
            if options.each:
                for one in found:
                    times = (f"{seconds * 1e6:,.1f}" for seconds in (one.predicted, one.measured))
                    row(f"`{testbed}`", one.label, one.element, *times, f"{one.error:+.0%}")
            else:
                small = [one for one in found if one.size < LARGE]
                large = [one for one in found if one.size >= LARGE]
                row(f"`{testbed}`", len(found), *summary(small), *summary(large))


if __name__ == "__main__":
    main()
