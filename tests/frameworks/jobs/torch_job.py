"""Torch's own data, tensor and pipeline parallelism.

Variants: ddp, fsdp2, tp, and the pipeline schedules gpipe, 1f1b and interleaved.
"""

import torch
import torch.distributed as dist
from common import DEVICE, RATE, STEPS, VARIANT, join, loss_of, make_model, make_rows, report
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard


def data_parallel(model):
    if VARIANT == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(DEVICE, (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    return model, backward_through(model), dist.get_rank()


def tensor_parallel(model):
    from torch.distributed.tensor import parallel

    # Rows are split between the blocks, as in sequence parallelism.
    plan = {
        "0.0": parallel.ColwiseParallel(),
        "0.2": parallel.RowwiseParallel(output_layouts=Shard(0)),
        "1.0": parallel.ColwiseParallel(input_layouts=Shard(0)),
        "1.2": parallel.RowwiseParallel(output_layouts=Replicate()),
    }
    parallel.parallelize_module(model, init_device_mesh(DEVICE, (2,)), plan)
    return model, backward_through(model), 0


def pipeline_parallel(model):
    from torch.distributed import pipelining

    rank = dist.get_rank()
    parts = list(model)
    if VARIANT == "interleaved":
        parts = [part for block in model for part in (block[:2], block[2:])]
    own = range(rank, len(parts), 2)
    stages = [pipelining.PipelineStage(parts[index], index, len(parts), device) for index in own]
    kind = {
        "gpipe": pipelining.ScheduleGPipe,
        "1f1b": pipelining.Schedule1F1B,
        "interleaved": pipelining.ScheduleInterleaved1F1B,
    }[VARIANT]
    schedule = kind(stages if len(stages) > 1 else stages[0], n_microbatches=4, loss_fn=loss_of)

    def backward(rows):
        if rank == 0:
            schedule.step(rows)
            return []
        losses = []
        schedule.step(target=rows, losses=losses)
        return [loss.detach() for loss in losses]

    return torch.nn.ModuleList(parts[rank::2]), backward, 0


def backward_through(model):
    def backward(rows):
        loss = loss_of(model(rows), rows)
        loss.backward()
        return [loss.detach()]

    return backward


device = join(bind=VARIANT in ("fsdp2", "tp", "1f1b", "interleaved"))
spread = {"ddp": data_parallel, "fsdp2": data_parallel, "tp": tensor_parallel}
model, backward, shard = spread.get(VARIANT, pipeline_parallel)(make_model().to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=RATE, foreach=False)
losses = []
for step in range(STEPS):
    losses += backward(make_rows(2 * step + shard).to(device))
    optimizer.step()
    optimizer.zero_grad()
report(losses, [w.full_tensor() if isinstance(w, DTensor) else w for w in model.parameters()])
dist.destroy_process_group()
