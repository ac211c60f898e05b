"""Fine-tunes distilgpt2 on a text, with DDP or FSDP2. It needs torch and transformers.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/finetune.py --parallel fsdp2

Nothing here imports ACCL: naming it as the backend is enough. With the same arguments and number of
ranks, `--backend gloo` gives the same losses.
"""

import argparse
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

MODEL = "distilbert/distilgpt2"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", choices=["accl", "gloo"], default="accl")
    parser.add_argument("--parallel", choices=["ddp", "fsdp2"], default="ddp")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default=MODEL, help="a GPT-2 model's hub name or folder")
    parser.add_argument(
        "--from-config",
        action="store_true",
        help="download nothing: distilgpt2's shape with random weights, and bytes for tokens",
    )
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("lighthouse.txt"))
    parser.add_argument("--steps", type=positive, default=10)
    parser.add_argument("--batch", type=positive, default=2, help="sequences a step on each rank")
    parser.add_argument("--length", type=positive, default=64, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--losses", type=Path, help="write the losses here, as a JSON list")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    if not arguments.text.is_file():
        parser.error(f"{arguments.text} is not a file")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    return arguments


def choose_device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    # With more ranks than GPUs, they share.
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.cuda.init()  # Or DeviceMesh would pick the device again, by rank.
    return device


def load(arguments: argparse.Namespace) -> tuple[GPT2LMHeadModel, torch.Tensor]:
    """The model, and the text as tokens."""
    torch.manual_seed(0)  # FSDP2 expects every rank to start from the same weights.
    if arguments.from_config:
        model = GPT2LMHeadModel(GPT2Config(n_layer=6))
        tokens = list(arguments.text.read_bytes())
    else:
        model = GPT2LMHeadModel.from_pretrained(arguments.model)
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        tokens = tokenizer(arguments.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids
    longest = min(len(tokens), model.config.n_positions)
    if not 2 <= arguments.length <= longest:
        raise SystemExit(f"--length must be from 2 to {longest} for this text and model")
    return model, torch.tensor(tokens)


def parallelize(model: GPT2LMHeadModel, kind: str, device: torch.device) -> torch.nn.Module:
    if kind == "ddp":
        return DistributedDataParallel(model)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def train(arguments: argparse.Namespace, device: torch.device) -> list[float]:
    rank, size = dist.get_rank(), dist.get_world_size()
    network, tokens = load(arguments)
    model = parallelize(network.to(device).train(), arguments.parallel, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.learning_rate)
    windows = tokens.unfold(0, arguments.length, 1)
    torch.manual_seed(1 + rank)  # Each rank draws its own batches and its own dropout.

    losses = []
    for step in range(1, arguments.steps + 1):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (arguments.batch,))].to(device)
        logits = model(input_ids=batch[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / size)
        if rank == 0:
            seconds = time.perf_counter() - start
            print(f"step {step:3}  loss {losses[-1]:.6f}  {seconds:6.2f} s", flush=True)
    return losses


def main() -> None:
    arguments = parse_arguments()
    device = choose_device(arguments.device)
    dist.init_process_group(backend=arguments.backend)
    losses = train(arguments, device)
    if arguments.losses and dist.get_rank() == 0:
        arguments.losses.write_text(json.dumps(losses) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
