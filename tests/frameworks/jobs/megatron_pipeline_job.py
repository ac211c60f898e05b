"""Megatron-Core's interleaved schedule with overlapped transfers: 2 x 2 ranks, tensor x pipeline.

It posts receives early, and sends one way in the pipeline's group and the other way in the world.
"""

import functools
import os

os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Megatron asks for it. CUDA reads it at its start.

import torch
from common import BATCH, DEVICE, RATE, STEPS, WIDTH, join, loss_of, make_rows, report
from megatron.core import parallel_state
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig

CHUNKS, MICROBATCHES, LENGTH = 2, 4, 64


class CudaMeansCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


class Chunk(torch.nn.Module):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config, seed):
        super().__init__()
        torch.manual_seed(seed)
        shared = {"config": config, "init_method": torch.nn.init.xavier_normal_, "bias": True}
        self.config = config
        self.up = ColumnParallelLinear(WIDTH, 4 * WIDTH, **shared)
        self.down = RowParallelLinear(
            4 * WIDTH, WIDTH, input_is_parallel=True, skip_bias_add=False, **shared
        )

    def set_input_tensor(self, tensors):
        (self.received,) = tensors

    def forward(self, rows):
        hidden, _ = self.up(rows if self.received is None else self.received)
        return self.down(hidden.tanh())[0]


def scored(rows, output):
    loss = loss_of(output, rows)
    return loss, loss.detach().clone()  # The schedule divides the first in place.


def forward_step(batches, chunk):
    rows = next(batches)
    return chunk(rows), functools.partial(scored, rows)


device = join()
parallel_state.initialize_model_parallel(2, 2, virtual_pipeline_model_parallel_size=CHUNKS)
config = TransformerConfig(
    num_layers=2 * CHUNKS,
    hidden_size=WIDTH,
    num_attention_heads=2,
    tensor_model_parallel_size=2,
    pipeline_model_parallel_size=2,
    virtual_pipeline_model_parallel_size=CHUNKS,
    pipeline_dtype=torch.float32,
    batch_p2p_comm=False,
    overlap_p2p_comm=True,
    overlap_p2p_comm_warmup_flush=True,
    use_cpu_initialization=True,
)
place = parallel_state.get_pipeline_model_parallel_rank()
chunks = torch.nn.ModuleList(Chunk(config, 2 * chunk + place) for chunk in range(CHUNKS)).to(device)
optimizer = torch.optim.SGD(chunks.parameters(), lr=RATE)
if DEVICE == "cpu":  # The schedule makes its buffers on the GPU, whatever the model's device.
    torch.cuda.current_device = lambda: "cpu"
    CudaMeansCpu().__enter__()
losses = []
for step in range(STEPS):
    rows = make_rows(step, MICROBATCHES * LENGTH * BATCH).to(device)
    losses += get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(rows.view(MICROBATCHES, LENGTH, BATCH, WIDTH)) for _ in chunks],
        model=list(chunks),
        num_microbatches=MICROBATCHES,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
    )
    optimizer.step()
    optimizer.zero_grad()
report(losses, chunks.parameters())
torch.distributed.destroy_process_group()
