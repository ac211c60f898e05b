"""Times the communication in a decoding step of a tensor-parallel Llama, at batch 1.

python benchmarks/decode_step.py --model 8b      # In a CUDA graph, against NCCL.
python benchmarks/decode_step.py --device cpu    # Eagerly, against Gloo.

Each backend and setting gets its own processes. They check the logits against the unsharded
model's, and then time the step with and without its collectives in turn. The difference is the
exposed time. Ranks that share a GPU or a core are checked but not timed.
"""

import argparse
import contextlib
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from sharded_llama import SHAPES, Shard, Weights, unsharded_logits
from torch._C._distributed_c10d import FileStore

from accl._exit_status import exit_status
from accl._spawn import ranks
from accl._spawn.processes import Command, Record, Send, scratch_folder, supervise
from accl._text import aligned
from accl.bench.torch_job import TorchJob
from accl.cli.arguments import whole
from accl.cli.bench import flags
from accl.errors import Error, UnsupportedError
from accl.launcher import Launch

AIM = 0.5  # Of NCCL's exposed time, on 2 ranks.
CHECKED_TOKENS = 8
WARM_UP_STEPS = 3
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.05}  # Of the error's norm, over the logits' norm.
PEERS = {"cuda": "nccl", "cpu": "gloo"}
# Safe here, since graphs are replayed on one stream, and no eager call follows a replay.
UNMIXED = {"NCCL_GRAPH_MIXING_SUPPORT": "0"}
NCCL_SETTINGS = [
    UNMIXED,
    UNMIXED | {"NCCL_PROTO": "LL"},
    UNMIXED | {"NCCL_MAX_CTAS": "2"},
    UNMIXED | {"NCCL_MAX_CTAS": "4"},
]
TIME_SLICED = {
    "cuda": "Processes take turns on a shared GPU, so a collective would wait for its peer's time\n"
    "slice, and the time would be the scheduler's. Give each rank a GPU.",
    "cpu": "The ranks take turns on a core, so a collective would wait for its peer's arithmetic.\n"
    "Give each rank a core.",
}

Step = Callable[[], None]


@dataclass
class Run:
    backend: str
    setting: dict[str, str] = field(default_factory=dict)
    processor: str = ""
    time_sliced: bool = False
    error: float | None = None  # Of the logits.
    # Seconds a step in each repeat, on the slowest rank.
    whole: list[float] = field(default_factory=list)
    compute: list[float] = field(default_factory=list)
    failure: str | None = None

    @property
    def name(self) -> str:
        return " ".join([self.backend, *map("=".join, self.setting.items())])

    @property
    def exposed(self) -> list[float]:
        """The quartiles over the repeats."""
        differences = [a - b for a, b in zip(self.whole, self.compute, strict=True)]
        return statistics.quantiles(differences, method="inclusive")

    def take(self, record: Record) -> None:
        vars(self).update(record)


class Rank:
    def __init__(
        self, options: argparse.Namespace, backend: str, file: Path, launch: Launch, send: Send
    ):
        self.options, self.backend, self.launch, self.send = options, backend, launch, send
        self.timeout = timedelta(seconds=options.timeout)
        store = FileStore(str(file), -1)
        store.set_timeout(self.timeout)
        self.job = TorchJob(store, launch)
        self.device = choose_device(options.device, launch.rank)

    def run(self) -> None:
        options, launch = self.options, self.launch
        time_sliced = self._join()
        dtype = getattr(torch, options.dtype)
        weights = Weights(SHAPES[options.model], dtype, self.device, lambda: self.send({}))
        shard = Shard(weights, options.context, launch.rank, launch.size)
        with prepared(functools.partial(shard.step, True), self.device) as whole:
            self._check(weights, shard, whole)
            if not (options.check_only or time_sliced):
                shard.position.fill_(options.context - 1)
                with prepared(functools.partial(shard.step, False), self.device) as compute:
                    self._measure(whole, compute)
                self._check(weights, shard, whole)  # Some faults need many calls in a row.
        dist.destroy_process_group()

    def _join(self) -> bool:
        """Returns whether the ranks take turns on a GPU or a core."""
        sharing = self.job.count_sharing(self.device)
        if self.device.type == "cuda":
            processor, time_sliced = torch.cuda.get_device_name(self.device), sharing > 1
        else:
            processor, time_sliced = "the CPU", len(os.sched_getaffinity(0)) < self.launch.size
        self.send({"processor": processor, "time_sliced": time_sliced})
        self.job.init_process_group(self.backend, sharing, self.timeout)
        return time_sliced

    def _check(self, weights: Weights, shard: Shard, step: Step) -> None:
        """Each step has a new token and position, so a replay that reuses old data fails."""
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(weights.shape.vocabulary, (CHECKED_TOKENS,), generator=generator)
        expected = unsharded_logits(weights, tokens.to(self.device))
        errors = []
        for position, (token, logits) in enumerate(zip(tokens.tolist(), expected, strict=True)):
            shard.token.fill_(token)
            shard.position.fill_(position)
            step()
            errors.append(float((shard.logits - logits).norm() / logits.norm()))
        # Unlike Python's max(), torch's keeps a NaN.
        error = float(torch.tensor(self.job.exchange(errors)).max())
        self.send({"error": error})
        if not error <= (tolerance := TOLERANCES[self.options.dtype]):
            raise Error(
                f"rank {self.launch.rank}: with {self.backend}, the logits differ from the "
                f"unsharded model's by {error:.2g} of their norm, and {tolerance:g} is allowed"
            )

    def _measure(self, whole: Step, compute: Step) -> None:
        steps = {"whole": whole, "compute": compute}
        seconds: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(1 + self.options.repeats):
            for name, step in steps.items():
                whole()  # It lines the ranks up, and gives the GPU work while the rest is queued.
                seconds[name].append(seconds_of(step, self.options.steps, self.device))
                self.send({})
        for name, own in seconds.items():
            self.send({name: list(map(max, zip(*self.job.exchange(own[1:]), strict=True)))})


def choose_device(kind: str, rank: int) -> torch.device:
    torch.set_num_threads(1)
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UnsupportedError(f"rank {rank}: torch finds no GPU: try --device cpu")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def prepared(step: Step, device: torch.device) -> Iterator[Step]:
    """On a GPU, gives the replay of a graph of `step`."""
    if device.type == "cpu":
        yield step
        return
    # Communicators and this stream's cuBLAS workspace are made on first use, which must be eager.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # In the default mode, a CUDA call on one of the backend's own threads could fail the capture.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step()
    yield graph.replay
    torch.cuda.synchronize()
    graph.reset()  # Destroying an NCCL communicator waits for the graphs that hold its calls.


def seconds_of(step: Step, count: int, device: torch.device) -> float:
    if device.type == "cpu":
        start = time.perf_counter()
        for _ in range(count):
            step()
        return (time.perf_counter() - start) / count
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    first.record()
    for _ in range(count):
        step()
    last.record()
    last.synchronize()
    return first.elapsed_time(last) / 1000 / count


def execute(options: argparse.Namespace, run: Run) -> None:
    """The ranks are forks, so this process must never start CUDA."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environments = ranks.local_environments(loopback | os.environ, options.ranks, ())
    with scratch_folder() as scratch:

        def rank(launch: Launch, send: Send) -> None:
            Rank(options, run.backend, scratch / "store", launch, send).run()

        commands = [Command(ranks.as_fork(rank, ()), own | run.setting) for own in environments]
        run.failure = supervise(commands, run.take, options.timeout)


def table(runs: list[Run]) -> list[str]:
    rows = [["backend", "logits' error", "step, µs", "compute, µs", "exposed, µs", "its quartiles"]]
    for run in runs:
        times = ["-"] * 4
        if run.whole and not run.failure:
            low, exposed, high = (f"{seconds * 1e6:.1f}" for seconds in run.exposed)
            times = [f"{statistics.median(each) * 1e6:.1f}" for each in (run.whole, run.compute)]
            times += [exposed, f"{low} to {high}"]
        rows.append([run.name, "-" if run.error is None else f"{run.error:.1e}", *times])
    columns = 6 if any(run.whole for run in runs) else 2
    return aligned([row[:columns] for row in rows], right=range(1, columns))


def verdict(options: argparse.Namespace, runs: list[Run]) -> str:
    ours, *peers = runs
    if failures := [f"{run.name} failed: {run.failure}" for run in runs if run.failure]:
        return "\n".join(failures)
    if options.check_only:
        return "The logits match."
    if ours.time_sliced:
        return f"The logits match, but nothing was timed.\n{TIME_SLICED[options.device]}"
    best = min(peers, key=lambda run: run.exposed[1])
    for run in (ours, best):
        low, exposed, high = run.exposed
        if exposed <= high - low:
            return (
                f"No ratio: the exposed time of {run.name} is within the spread of its repeats.\n"
                "Raise --steps, or use a quieter machine."
            )
    share = ours.exposed[1] / best.exposed[1]
    aim = f" The aim is at most {AIM}." if options.device == "cuda" and options.ranks == 2 else ""
    return f"accl's exposed time is {share:.2f} times that of {best.name}, the best peer.{aim}"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=PEERS, default="cuda")
    add("--model", choices=SHAPES, help="default: 1b, or tiny on the CPU")
    add("--dtype", choices=TOLERANCES, help="default: bfloat16, or float32 on the CPU")
    add("--ranks", type=whole(2), default=2)
    add("--context", type=whole(CHECKED_TOKENS), default=1024, help="positions in the KV cache")
    add("--steps", type=whole(1), default=50, help="in a repeat")
    add("--repeats", type=whole(5), default=9)
    add(
        "--setting",
        type=flags.setting,
        action="append",
        default=[],
        metavar="'PEER:NAME=VALUE ...'",
        help="one more run of the peer",
    )
    add("--check-only", action="store_true", help="check the logits, and time nothing")
    add("-T", "--timeout", type=whole(1), default=180, help="seconds allowed without progress")
    options = parser.parse_args()
    on_gpu, peer = options.device == "cuda", PEERS[options.device]
    options.model = options.model or ("1b" if on_gpu else "tiny")
    options.dtype = options.dtype or ("bfloat16" if on_gpu else "float32")
    if not SHAPES[options.model].splits_over(options.ranks):
        parser.error(f"{options.model} does not split evenly over {options.ranks} ranks")
    if any(backend != peer for backend, _ in options.setting):
        parser.error(f"with --device {options.device}, --setting must be for {peer}")
    return options


def main() -> int:
    options = parse()
    peer, ours = PEERS[options.device], Run("accl")
    execute(options, ours)
    if not ours.processor:
        raise Error(f"the ranks did not start: {ours.failure}")
    tunes = peer == "nccl" and not (options.check_only or ours.time_sliced)
    settings = [{}, *(NCCL_SETTINGS if tunes else []), *(values for _, values in options.setting)]
    peers = [Run(peer, setting) for setting in settings]
    for run in peers:
        execute(options, run)
    runs = [ours, *peers]
    how = "in a CUDA graph" if options.device == "cuda" else "eagerly"
    print(f"Llama {options.model} in {options.dtype}, batch 1, context {options.context}")
    print(f"{options.ranks} ranks on {ours.processor}, {how}, torch {torch.__version__}")
    print(*table(runs), verdict(options, runs), sep="\n")
    return int(any(run.failure for run in runs))


if __name__ == "__main__":
    sys.exit(exit_status(main))
