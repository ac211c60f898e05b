"""Fine-tunes distilgpt2 with and without gradient compression, and compares speeds and losses.

    ACCL_TRANSPORT=tcp torchrun --nproc-per-node 2 --master-addr 127.0.0.1 \
        benchmarks/compression_loss.py

    tools/test-hosts up 2 2gbit
    python benchmarks/compression_loss.py --netns host0,host1 --methods bf16 int8

Each run has the same weights, batches and dropout, and is scored on text that it has not seen.
ACCL_TRANSPORT=tcp makes each rank a host; on real hosts, leave it out. It needs transformers.
"""

import argparse
import copy
import functools
import importlib
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer, GPT2LMHeadModel

import accl.torch
from accl._spawn.ranks import start_ranks
from accl.torch.compression import METHODS

MODEL = "distilbert/distilgpt2"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--methods", nargs="+", choices=METHODS[1:], default=["bf16"])
    parser.add_argument("--fsdp", action="store_true", help="use fully_shard in place of DDP")
    parser.add_argument("--netns", help="start a rank in each of these namespaces")
    parser.add_argument("--powersgd-rank", type=int, default=1)
    parser.add_argument("--powersgd-start", type=int, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default=MODEL, help="a GPT-2 model's hub name or folder")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=1, help="sequences a step on each rank")
    parser.add_argument("--length", type=int, default=32, help="predictions in a sequence")
    parser.add_argument("--held-out", type=int, default=64, help="sequences on each rank")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    arguments = parser.parse_args()
    if not (arguments.netns or dist.is_torchelastic_launched()):
        parser.error("start this with torchrun, or give it --netns")
    if min(arguments.steps, arguments.batch, arguments.length, arguments.held_out) < 1:
        parser.error("--steps, --batch, --length and --held-out must be at least 1")
    if arguments.text and not arguments.text.is_file():
        parser.error(f"{arguments.text} is not a file")
    return arguments


def load_text(arguments: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's training and held-out sequences. None overlaps another, or is used twice."""
    if arguments.text:
        text = arguments.text.read_text(encoding="utf-8-sig")
    else:  # Some paragraphs are under several topics.
        paragraphs = (" ".join(part.split()) for part in "\n\n".join(topics.values()).split("\n\n"))
        text = "\n".join(dict.fromkeys(paragraphs))
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    width = arguments.length + 1
    count = dist.get_world_size() * (arguments.steps * arguments.batch + arguments.held_out)
    if len(tokens) < count * width:
        raise SystemExit(f"this needs {count * width} tokens, and the text has {len(tokens)}")
    sequences = torch.tensor(tokens).unfold(0, width, width)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    mine = sequences[order[dist.get_rank() : count : dist.get_world_size()]]
    return mine[arguments.held_out :], mine[: arguments.held_out]


def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=batch[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@torch.no_grad()
def score(network: torch.nn.Module, sequences: torch.Tensor) -> float:
    network.eval()
    total = sum(loss_of(network, batch) * len(batch) for batch in sequences.split(8))
    dist.all_reduce(total, dist.ReduceOp.AVG)
    return float(total) / len(sequences)


def wrap(network: GPT2LMHeadModel, arguments: argparse.Namespace) -> torch.nn.Module:
    if not arguments.fsdp:
        return DistributedDataParallel(network, gradient_as_bucket_view=True)
    mesh = init_device_mesh(arguments.device, (dist.get_world_size(),))
    for module in (*network.transformer.h, network):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return network


def train(
    network: GPT2LMHeadModel, sequences: torch.Tensor, method: str, arguments: argparse.Namespace
) -> float:
    """Returns the median time of a step, in the second half of the run."""
    model = wrap(network.train(), arguments)
    compressed = accl.torch.compress(
        model,
        method,
        powersgd_rank=arguments.powersgd_rank,
        powersgd_start=arguments.powersgd_start,
    )
    if method != "none" and not compressed:
        raise SystemExit(f"{method} does not apply here, so there is nothing to compare")
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate, fused=True)
    torch.manual_seed(dist.get_rank())
    times = []
    for batch in sequences.split(arguments.batch):
        start = time.perf_counter()
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=arguments.fsdp)
        if batch.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return median(times[len(times) // 2 :])


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def run_rank(arguments: argparse.Namespace, *_: object) -> None:
    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(backend="accl")
    training, held_out = (sequences.to(device) for sequences in load_text(arguments))
    pretrained = GPT2LMHeadModel.from_pretrained(arguments.model).to(device)
    report(f"{'before training':22} held-out loss {score(pretrained, held_out):.6f}")
    losses, seconds = {}, {}
    for method in [*arguments.methods, "none"]:  # Last, so that a method which is off fails early.
        network = copy.deepcopy(pretrained)
        seconds[method] = train(network, training, method, arguments)
        losses[method] = score(network, held_out)
        report(f"{method:22} held-out loss {losses[method]:.6f}  {seconds[method]:.3f} s a step")
    for method in arguments.methods:
        report(
            f"{method} / none after {arguments.steps} steps: {losses[method] / losses['none']:.6f} "
            f"of the loss, at {seconds['none'] / seconds[method]:.2f} times the speed"
        )
    dist.destroy_process_group()


def main() -> None:
    arguments = parse_arguments()
    if not arguments.netns:
        return run_rank(arguments)
    # By its module's name, since other processes cannot find it in __main__.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    rank = functools.partial(importlib.import_module(Path(__file__).stem).run_rank, arguments)
    hosts = arguments.netns.split(",")
    return start_ranks(rank, len(hosts), hosts, print, float("inf"))


if __name__ == "__main__":
    main()
