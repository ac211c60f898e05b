"""Trains on two Ray workers. usage: ray_job.py FOLDER [runtime_env]"""

import json
import sys
from pathlib import Path

import ray
import ray.train.torch
import torch
import torch.distributed as dist

REPORT = Path(sys.argv[1], "report")


def train():
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(ray.train.get_context().get_world_rank())
    for _ in range(4):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        ray.train.report({})
    carrier = dist.group.WORLD._get_backend(torch.device("cpu")).name()
    if dist.get_rank() == 1:
        REPORT.write_text(f"{carrier} {json.dumps(model.module.weight.tolist())}")


REPORT.unlink(missing_ok=True)
runtime_env = {"env_vars": {"ACCL_ENABLE": "1"}} if sys.argv[2:] else None
ray.init(num_cpus=2, include_dashboard=False, runtime_env=runtime_env)
ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=sys.argv[1]),
).fit()
ray.shutdown()
print("result:", REPORT.read_text())
