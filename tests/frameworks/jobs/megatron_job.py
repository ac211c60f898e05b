"""Megatron-Core's column- and row-parallel layers, in the groups that it makes."""

import torch
from common import RATE, STEPS, WIDTH, join, loss_of, make_rows, report
from megatron.core import ModelParallelConfig, parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

device = join()
parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
config = ModelParallelConfig(tensor_model_parallel_size=2, use_cpu_initialization=True)
shared = {"config": config, "init_method": torch.nn.init.xavier_normal_, "bias": True}
torch.manual_seed(0)
up = ColumnParallelLinear(WIDTH, 4 * WIDTH, **shared)
down = RowParallelLinear(4 * WIDTH, WIDTH, input_is_parallel=True, skip_bias_add=False, **shared)
layers = torch.nn.ModuleList([up, down]).to(device)
optimizer = torch.optim.SGD(layers.parameters(), lr=RATE)
losses = []
for step in range(STEPS):
    output = rows = make_rows(step).unsqueeze(1).to(device)
    for _ in range(2):  # Twice, so that a gradient flows back through the column-parallel layer.
        output, _ = down(up(output)[0].tanh())
    loss = loss_of(output, rows)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())
report(losses, layers.parameters())
torch.distributed.destroy_process_group()
