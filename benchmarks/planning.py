"""Times the planner, and compares N-trees with their limit. It needs no GPU."""

import itertools
import os
import time
from pathlib import Path
from typing import Any

from accl import _core

GIB = 2**30
# The NVLinks of a DGX-1V: pairs of GPUs with one, then with two.
DGX1V = dict.fromkeys(["01", "02", "13", "26", "37", "45", "46", "57"], 1) | dict.fromkeys(
    ["03", "04", "12", "15", "23", "47", "56", "67"], 2
)


def timed(*question: Any) -> tuple[dict[str, Any], float]:
    start = time.process_time()
    answer = _core.explain(*question)
    return answer, time.process_time() - start


def peak_kib() -> int:
    """Not getrusage's, which starts at the peak of the process that ran this script."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def plan_a_large_job() -> None:
    machine = "v1;assumed" + ";gpu=,-1,18," * 8
    before = peak_kib()
    answer, seconds = timed("all_reduce", GIB, "float32", machine, 8, 2048, True)
    grown = peak_kib() - before
    print(f"16,384 ranks, {answer['bids'][0]['description']}:")
    print(f"  {seconds * 1e3:.1f} ms and {grown / 1024:.1f} MiB for one host's 8 plans")


def plan_every_part_of_a_mesh() -> None:
    os.environ["ACCL_ALGO"] = "ntrees"
    shares, times = [], []
    for gpus in (g for n in range(3, 9) for g in itertools.combinations(range(8), n)):
        machine = "v1;assumed" + ";gpu=,-1,0," * len(gpus)
        for (a, first), (b, second) in itertools.combinations(enumerate(gpus), 2):
            if lanes := DGX1V.get(f"{first}{second}"):
                machine += f";link={a}-{b}:{lanes}"
        for collective in ("all_reduce", "all_gather", "reduce_scatter", "broadcast"):
            # So large that latency does not count.
            question = (collective, 1024 * GIB, "float32", machine, len(gpus), 1, True)
            answer, seconds = timed(*question)
            if answer["trees"]:
                link = answer["busiest_link"]
                shares.append(answer["bound_seconds"] / (link["bytes"] / link["lanes"] / 25e9))
                times.append(seconds)
    print(f"{len(times)} plans on the connected parts of a DGX-1V:")
    print(f"  at least {min(shares):.1%} of the limit, in at most {max(times) * 1e3:.1f} ms")


if __name__ == "__main__":
    plan_a_large_job()
    plan_every_part_of_a_mesh()
