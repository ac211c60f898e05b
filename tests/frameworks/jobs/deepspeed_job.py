"""DeepSpeed's ZeRO. Variants: 2, 3."""

import deepspeed
import torch
from common import BATCH, DEVICE, RATE, STEPS, VARIANT, loss_of, make_model, make_rows, report
from deepspeed.utils import safe_get_full_fp32_param

# On the CPU it would spend a minute compiling an all-reduce that only its inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
model = make_model()
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=RATE),
    config={
        "train_micro_batch_size_per_gpu": BATCH,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": int(VARIANT),
            "overlap_comm": DEVICE == "cuda",
            "reduce_bucket_size": 100_000,
            "stage3_param_persistence_threshold": 0,
        },
    },
)
losses = []
for step in range(STEPS):
    rows = make_rows(2 * step + engine.global_rank).to(engine.device)
    loss = loss_of(engine(rows), rows)
    engine.backward(loss)
    engine.step()
    losses.append(loss.detach())
report(losses, [safe_get_full_fp32_param(weight) for weight in model.parameters()])
torch.distributed.destroy_process_group()
