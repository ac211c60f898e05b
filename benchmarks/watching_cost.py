"""What the agreement checks, the record and the statistics add to a call.

    python benchmarks/watching_cost.py [--rounds N]

It builds the core twice, as it ships and with all three compiled out, and runs the same program on
the two in turns. With valgrind it also counts instructions, which no load on the machine disturbs.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
from pathlib import Path

SOURCE = Path(__file__).resolve().with_suffix(".cpp")
ROOT = SOURCE.parents[1]
BUILD = ROOT / "build" / SOURCE.stem
PROGRAM = BUILD / SOURCE.stem
WATCHED, UNWATCHED = BUILD / "watched", BUILD / "unwatched"
CORES = len(os.sched_getaffinity(0))
MOST_NANOSECONDS, MOST_SHARE = 200, 0.02


def build() -> None:
    def quietly(*command: object) -> None:
        subprocess.run([str(word) for word in command], check=True, stdout=subprocess.DEVNULL)

    tree = BUILD / "cmake"
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_UNITY_BUILD=ON", "-DACCL_WITH_CUDA=OFF"]
    for folder, unwatched in ((UNWATCHED, "ON"), (WATCHED, "OFF")):
        quietly("cmake", "-S", ROOT, "-B", tree, *options, f"-DACCL_UNWATCHED={unwatched}")
        quietly("cmake", "--build", tree, "--target", "accl", "--parallel", CORES)
        folder.mkdir(exist_ok=True)
        shutil.copy(tree / "csrc" / "libaccl.so", folder)
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", f"-I{ROOT / 'csrc/include'}"]
    quietly(*compiler, SOURCE, f"-L{WATCHED}", "-laccl", "-pthread", "-o", PROGRAM)


def run(library: Path, *words: object, transport: str = "auto") -> str:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("ACCL_")}
    environment |= {"LD_LIBRARY_PATH": str(library), "ACCL_TRANSPORT": transport}
    return subprocess.check_output(
        [str(word) for word in words],
        env=environment | {"NCCL_SOCKET_IFNAME": "lo"},
        stderr=subprocess.STDOUT,
        text=True,
        timeout=120,
    )


def instructions(library: Path, mode: str) -> float:
    """Of one call on one rank, which has no one to spin for. Start-up cancels out."""

    def total(calls: int) -> int:
        tool = ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null"]
        output = run(library, *tool, PROGRAM, 1, 8, mode, 1, calls)
        return int(re.findall(r"Collected : (\d+)", output)[0])

    return (total(21_000) - total(1_000)) / 20_000


def compare(ranks: int, size: int, mode: str, rounds: int) -> None:
    transport = "tcp" if mode == "tcp" else "auto"
    calls = 20 if mode == "tcp" else max(2, 400_000 // (2000 + size))
    pairs = []
    for turn in range(rounds):
        order = (WATCHED, UNWATCHED) if turn % 2 else (UNWATCHED, WATCHED)
        words = [PROGRAM, ranks, size, mode, 60, calls]
        times = {library: float(run(library, *words, transport=transport)) for library in order}
        pairs.append((times[UNWATCHED], times[WATCHED] - times[UNWATCHED]))
    bare = statistics.median(time for time, _ in pairs)
    low, added, high = statistics.quantiles([added for _, added in pairs], n=4)
    within = added < max(MOST_NANOSECONDS, MOST_SHARE * bare)
    print(
        f"{ranks:>5} {size:>8} {mode:<9} {bare:>10.0f} {added:>8.0f} {added / bare:>7.1%} "
        f"{f'{low:.0f} to {high:.0f}':>16}  {'yes' if within else 'NO'}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=21, help="pairs of runs for each row")
    rounds = max(2, parser.parse_args().rounds)
    build()
    print("ranks    bytes call      without ns added ns   share        quartiles  within limit")
    for ranks in sorted({1, min(2, CORES), min(8, CORES)}):
        for size in (8, 1024, 65536, 1 << 20) if ranks > 1 else (8,):
            compare(ranks, size, "blocking", rounds)
    if CORES > 1:
        compare(2, 1024, "async", rounds)
        compare(2, 1024, "tcp", 8 * rounds)  # Its pairs scatter by far more than the limit.
    if not shutil.which("valgrind"):
        print("valgrind is not installed, so instructions are not counted")
        return
    for mode in ("blocking", "async"):
        bare, whole = (instructions(library, mode) for library in (UNWATCHED, WATCHED))
        print(f"instructions, {mode}, 1 rank: {bare:.0f} without, {whole - bare:.0f} added")


if __name__ == "__main__":
    main()
