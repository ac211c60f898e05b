"""Trains a small model, and resumes from its checkpoint whenever torchrun restarts it.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/elastic.py \\
        --checkpoint run/model.pt --kill-at 130

A step's batch depends on the step's number alone, so a restart neither skips nor repeats data. With
the same ranks, the final weights are those of a run that was never disturbed.
"""

import argparse
import os
import signal
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

FORMAT = 1
BATCH = 256  # Of all ranks together, however many there are.
FEATURES = 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", type=Path, required=True, help="a file that all hosts see")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--kill-at", type=int, metavar="STEP", help="to watch a restart: rank 0 dies there, once"
    )
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    if arguments.save_every < 1:
        parser.error("--save-every must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    return arguments


def save(state: dict[str, Any], path: Path) -> None:
    """A kill or a power cut at any moment leaves either the old checkpoint or the new one."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        torch.save({"format": FORMAT, **state}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def resume(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Returns how many steps have been taken."""
    step = 0
    if path.exists():
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            found = state["format"]
        except Exception as error:  # Unpickling a damaged file can raise anything.
            raise SystemExit(f"{path} is not a checkpoint of this script's: {error!r}") from None
        if found != FORMAT:
            raise SystemExit(f"{path} has format {found!r}, and this script reads {FORMAT}")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    ends = torch.tensor([step, -step])
    dist.all_reduce(ends, dist.ReduceOp.MAX)
    if ends.sum() != 0:
        raise SystemExit(f"the ranks see different checkpoints: put {path} on a shared disk")
    return step


def share_of_batch(step: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(step))
    inputs = inputs[dist.get_rank() :: dist.get_world_size()].to(device)
    return inputs, inputs[:, :4].sin().sum(1, keepdim=True)


def die_once(marker: Path) -> None:
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    # A dead rank is noticed at once. The timeout is for one that is frozen or cut off.
    dist.init_process_group("accl", timeout=timedelta(minutes=2))
    leads, path = dist.get_rank() == 0, arguments.checkpoint
    path.parent.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    layers = torch.nn.Linear(FEATURES, 128), torch.nn.Tanh(), torch.nn.Linear(128, 1)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    first = resume(path, model, optimizer)
    parallel = DistributedDataParallel(model)
    if leads:
        print(f"{dist.get_world_size()} ranks start after step {first}", flush=True)

    for step in range(first + 1, arguments.steps + 1):
        if leads and step == arguments.kill_at:
            die_once(path.with_name(path.name + ".killed"))
        inputs, targets = share_of_batch(step, device)
        # DDP averages over the ranks, whose shares may differ in size.
        loss = (parallel(inputs) - targets).square().sum() * dist.get_world_size() / BATCH
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if leads and (step % arguments.save_every == 0 or step == arguments.steps):
            save(
                {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()},
                path,
            )
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
