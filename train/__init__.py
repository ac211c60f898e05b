"""Speeds up the compute of a torch training step, with any backend or none."""

from accl.train.checkpointing import recompute
from accl.train.checkpointing.advice import Advice
from accl.train.compiler import compile, compile_status
from accl.train.compiler.tuner import CompileStatus
from accl.train.fused import fused_optimizer
from accl.train.lamb import Lamb
from accl.train.padding import unpad
from accl.train.precision import loss_scale, master_parameters, mixed_precision, scale_loss
from accl.train.sampler import BalancedSampler
from accl.train.stable_diffusion import diffusion

__all__ = [
    "Advice",
    "BalancedSampler",
    "CompileStatus",
    "Lamb",
    "compile",
    "compile_status",
    "diffusion",
    "fused_optimizer",
    "loss_scale",
    "master_parameters",
    "mixed_precision",
    "recompute",
    "scale_loss",
    "unpad",
]
