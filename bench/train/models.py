"""Builds a model from its config with seeded weights, and makes up data for it."""

import functools
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from transformers import (
    BertConfig,
    BertForMaskedLM,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
)

from accl import train
from accl.bench.train.catalog import MODELS
from accl.bench.train.options import COMPILED_PEERS, Options

Batch = dict[str, torch.Tensor]

# A rank goes round this few batches, so that the loss falls, and wrong gradients show in it.
BATCHES = 2
MASKED_SHARE = 0.15
MASK_TOKEN = 103
NO_LABEL = -100
PROMPT_TOKENS = 77
# Instruction data has many short samples and a few long ones. Here the lengths are log-normal.
SFT_BATCHES = 5
SFT_MEDIAN_SHARE, SFT_SIGMA = 1 / 8, 0.8  # The median is a share of the longest allowed.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Trainee:
    """A model with its optimizer, ready to take steps. With no strategy it is the bare model."""

    def __init__(
        self,
        options: Options,
        name: str,
        device: torch.device,
        strategy: str | None = None,
        mesh: DeviceMesh | None = None,
        *,
        parts: Collection[str] = (),
    ):
        family, dtype = MODELS[name].family, DTYPES[options.precision]
        torch.manual_seed(options.seed)
        self._booth = None
        with device:
            if family == "dreambooth":
                from accl.bench.train.dreambooth import DreamBooth

                self._booth = DreamBooth(MODELS[name].config, dtype)
                network = self._booth.unet
                blocks = [*network.down_blocks, network.mid_block, *network.up_blocks]
            else:
                network, blocks = _build(name, options.extent(name))
        self.parameters: int = sum(parameter.numel() for parameter in network.parameters())
        self.model: Any = network.train()
        if "checkpoint" in parts:
            _checkpoint_all(network, blocks)
        if strategy in ("fsdp2", "hsdp"):
            # About changing the logits in place, and nothing here uses them.
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
            for module in (*blocks, network):
                fully_shard(module, mesh=mesh)
        self.optimizer: torch.optim.Optimizer
        if "lamb" in parts:
            self.optimizer = train.Lamb(network.parameters())
        elif family == "resnet":
            self.optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)
        else:
            rate, fused = 5e-6 if self._booth else 1e-4, None if options.times_the_step else True
            self.optimizer = torch.optim.AdamW(network.parameters(), lr=rate, fused=fused)
        self._speed_up(family, dtype, parts)
        if strategy == "ddp":
            # The seed has made the weights equal, which saves sending them.
            self.model = DistributedDataParallel(
                network, gradient_as_bucket_view=True, init_sync=False
            )
        self._forward = self.model
        for peer in COMPILED_PEERS.keys() & parts:
            self._forward = torch.compile(self.model, mode=COMPILED_PEERS[peer])

    def _speed_up(self, family: str, dtype: torch.dtype, parts: Collection[str]) -> None:
        if "fused_optimizer" in parts and "lamb" not in parts:
            train.fused_optimizer(self.optimizer)
        if "unpad" in parts and family == "sft":
            train.unpad(self.model)
        if "diffusion" in parts and self._booth:
            train.diffusion(self.model, self._booth.vae, self._booth.text_encoder, compile=False)
        if "compile" in parts:
            train.compile(self.model)
        if "mixed_precision" in parts:
            narrow = torch.bfloat16 if dtype == torch.float32 else dtype
            train.mixed_precision(self.model, self.optimizer, narrow)

    def loss(self, batch: Batch) -> torch.Tensor:
        if self._booth:
            return self._booth.loss(self._forward, batch)
        loss: torch.Tensor = self._forward(**batch).loss
        return loss

    def checksum(self) -> float:
        """Of the weights that this rank holds."""
        held = (getattr(p, "to_local", p.detach)().detach() for p in self.model.parameters())
        return float(torch.stack([part.sum(dtype=torch.float64) for part in held]).sum())


def batches(options: Options, name: str, rank: int, balanced: bool = False) -> Iterator[Batch]:
    """Each rank has its own, and has the same on every device and backend."""
    model, count, extent = MODELS[name], options.batch, options.extent(name)
    random = torch.Generator().manual_seed(seed_of(options, rank))
    if model.family == "sft":
        yield from _padded_batches(options, name, rank, balanced)
        return
    if model.family == "dreambooth":
        prompt = torch.randint(
            model.config["text"]["vocab_size"], (PROMPT_TOKENS,), generator=random
        )
        for images in torch.rand(BATCHES, count, 3, extent, extent, generator=random):
            yield {"pixel_values": 2 * images - 1, "input_ids": prompt.repeat(count, 1)}
        return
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


def _padded_batches(options: Options, name: str, rank: int, balanced: bool) -> Iterator[Batch]:
    """Each is padded to its own longest sample, as a collator would."""
    samples, longest = SFT_BATCHES * options.batch * options.ranks, options.extent(name)
    random = torch.Generator().manual_seed(options.seed)
    spread = (SFT_SIGMA * torch.randn(samples, generator=random)).exp()
    lengths = (SFT_MEDIAN_SHARE * longest * spread).long().clamp(2, longest)
    tokens = torch.randint(MODELS[name].config["vocab_size"], (samples, longest), generator=random)
    mine = list(range(rank, samples, options.ranks))
    if balanced:
        place: dict[str, Any] = {"num_replicas": options.ranks, "rank": rank}
        mine = list(train.BalancedSampler(lengths.tolist(), options.batch, shuffle=False, **place))
    for rows in torch.tensor(mine).split(options.batch):  # type: ignore[no-untyped-call]
        real = torch.arange(int(lengths[rows].max())) < lengths[rows, None]
        words = tokens[rows, : real.shape[1]]
        yield {
            "input_ids": words * real,
            "attention_mask": real.long(),
            "labels": words.where(real, NO_LABEL),
        }


def _checkpoint_all(network: Any, blocks: list[nn.Module]) -> None:
    """The usual way to save memory."""
    if hasattr(network, "enable_gradient_checkpointing"):
        network.enable_gradient_checkpointing()
    elif network.supports_gradient_checkpointing:
        network.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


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
