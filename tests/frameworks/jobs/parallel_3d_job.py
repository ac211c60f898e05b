"""Tensor x pipeline x data parallelism on 8 ranks: two of each, with FSDP2 and interleaved 1F1B."""

import torch
import torch.distributed as dist
from common import DEVICE, RATE, STEPS, join, loss_of, make_model, make_rows, report
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

ROWS = 2048  # A microbatch is then 256 KiB, too large to be sent as a small message is.

device = join(bind=True)
mesh = init_device_mesh(DEVICE, (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
blocks = make_model(blocks=4).to(device)
place = mesh["pp"].get_local_rank()
stages = []
for index in range(place, len(blocks), 2):
    block = blocks[index]
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    fully_shard(parallel.parallelize_module(block, mesh["tp"], plan), mesh=mesh["dp"])
    group = mesh["pp"].get_group()
    stages.append(pipelining.PipelineStage(block, index, len(blocks), device, group=group))
schedule = pipelining.ScheduleInterleaved1F1B(stages, n_microbatches=4, loss_fn=loss_of)
weights = [weight for stage in stages for weight in stage.submod.parameters()]
optimizer = torch.optim.SGD(weights, lr=RATE, foreach=False)
losses = []
for step in range(STEPS):
    rows = make_rows(2 * step + mesh["dp"].get_local_rank(), ROWS).to(device)
    if place == 0:
        schedule.step(rows)
    else:
        parts = []
        schedule.step(target=rows, losses=parts)
        losses += [part.detach() for part in parts]
    optimizer.step()
    optimizer.zero_grad()
report(losses, [weight.full_tensor() for weight in weights])
dist.destroy_process_group()
