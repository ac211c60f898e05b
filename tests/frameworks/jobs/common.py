"""What the jobs share. None of them knows of ACCL.

Each is run as `job.py FOLDER DEVICE [VARIANT]` on each rank, and asks for the backend that it would
in real life: nccl for cuda, gloo for cpu. Weights and data are drawn on the CPU, so that a run on
either device can be compared with a run on the other.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

FOLDER = Path(sys.argv[1])
DEVICE = sys.argv[2]
VARIANT = sys.argv[3] if len(sys.argv) > 3 else None
STEPS, BATCH, WIDTH, RATE = 4, 8, 128, 0.5


def join(bind: bool = False) -> torch.device:
    if DEVICE == "cpu":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device if bind else None)
    return device


def make_model(blocks: int = 2) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.Tanh(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(blocks)
        )
    )


def make_rows(seed: int, count: int = BATCH) -> torch.Tensor:
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))


def loss_of(output: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return (output - rows.flip(-1) - 1).square().mean()


def report(losses, weights) -> None:
    """Writes this rank's losses, and a sample of each of its weights."""
    flat = [weight.detach().flatten().cpu() for weight in weights]
    result = {
        "backend": dist.get_backend(),
        "losses": [float(loss) for loss in losses],
        "weights": torch.cat([weight[:: len(weight) // 50 + 1] for weight in flat]).tolist(),
    }
    (FOLDER / f"rank-{dist.get_rank()}.json").write_text(json.dumps(result))
