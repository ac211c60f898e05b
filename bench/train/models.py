"""Builds a model from its config with seeded weights, and makes up data for it."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import (
    BertConfig,
    BertForMaskedLM,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
)

from accl.bench.train.catalog import MODELS
from accl.bench.train.options import Options

Batch = dict[str, torch.Tensor]

# A rank goes round this few batches, so that the loss falls, and wrong gradients show in it.
BATCHES = 2
MASKED_SHARE = 0.15
MASK_TOKEN = 103
NO_LABEL = -100


class Trainee:
    """A model with its optimizer, ready to take steps. With no strategy it is the bare model."""

    def __init__(
        self,
        options: Options,
        name: str,
        device: torch.device,
        strategy: str | None = None,
        mesh: DeviceMesh | None = None,
    ):
        torch.manual_seed(options.seed)
        with device:
            network, blocks = _build(name, options.extent(name))
        self.parameters: int = sum(parameter.numel() for parameter in network.parameters())
        self.model: nn.Module = network.train()
        if strategy == "ddp":
            # The seed has made the weights equal, which saves sending them.
            self.model = DistributedDataParallel(
                network, gradient_as_bucket_view=True, init_sync=False
            )
        elif strategy:
            # About changing the logits in place, and nothing here uses them.
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
            for module in (*blocks, network):
                fully_shard(module, mesh=mesh)
        self.optimizer: torch.optim.Optimizer
        if MODELS[name].family == "resnet":
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        else:
            self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def checksum(self) -> float:
        """Of the weights that this rank holds."""
        held = (getattr(p, "to_local", p.detach)().detach() for p in self.model.parameters())
        return float(torch.stack([part.sum(dtype=torch.float64) for part in held]).sum())


def batches(options: Options, name: str, rank: int) -> Iterator[Batch]:
    """Each rank has its own, and has the same on every device and backend."""
    model, count, extent = MODELS[name], options.batch, options.extent(name)
    random = torch.Generator().manual_seed(seed_of(options, rank))
    for _ in range(BATCHES):
        if model.family == "resnet":
            yield {
                "pixel_values": torch.randn(count, 3, extent, extent, generator=random),
                "labels": torch.randint(model.config["num_labels"], (count,), generator=random),
            }
            continue
        tokens = torch.randint(model.config["vocab_size"], (count, extent), generator=random)
        if model.family == "llama":
            yield {"input_ids": tokens, "labels": tokens}
            continue
        masked = torch.rand(tokens.shape, generator=random) < MASKED_SHARE
        masked[:, 0] = True  # A batch with no label has no loss.
        yield {
            "input_ids": tokens.masked_fill(masked, MASK_TOKEN),
            "labels": tokens.masked_fill(~masked, NO_LABEL),
        }


def seed_of(options: Options, rank: int) -> int:
    """For a rank's data and its dropout."""
    return options.seed * options.ranks + rank + 1


def _build(name: str, extent: int) -> tuple[Any, list[nn.Module]]:
    """The model, and the blocks that FSDP2 gathers one at a time."""
    model = MODELS[name]
    network: Any
    if model.family == "resnet":
        network = ResNetForImageClassification(ResNetConfig(**model.config))
        blocks = [block for stage in network.resnet.encoder.stages for block in stage.layers]
        # The usual recipe. Without it the first steps are so chaotic that rounding moves the loss.
        for block in blocks:
            nn.init.zeros_(block.layer[-1].normalization.weight)
        return network, blocks
    config: dict[str, Any] = model.config | {
        "max_position_embeddings": max(extent, 512),
        "use_cache": False,
    }
    if model.family == "bert":
        network = BertForMaskedLM(BertConfig(**config))
        return network, list(network.bert.encoder.layer)
    network = LlamaForCausalLM(LlamaConfig(**config))
    return network, list(network.model.layers)
