"""Looks into a model: what wraps it, what shards it, and which blocks it repeats."""

import collections
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from accl._text import log
from accl.errors import InvalidArgumentError

# Each holds the user's model in this attribute.
WRAPPERS = {
    "DistributedDataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
}
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
LIBRARIES = ("accelerate", "accl", "deepspeed", "diffusers", "peft", "torch", "transformers")


def say(message: str, level: str = "info") -> None:
    """Prints on rank 0."""
    if (dist.get_rank() if dist.is_initialized() else os.environ.get("RANK", "0")) in (0, "0"):
        log(message, level)


def is_a(value: object, *names: str) -> bool:
    """By name, since importing the class's library would be slow, or fail."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def unwrap(model: object, caller: str) -> nn.Module:
    """The user's model inside DDP, DeepSpeed or torch.compile."""
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"{caller} takes a torch.nn.Module, not {type(model).__name__}")
    for name, attribute in WRAPPERS.items():
        if is_a(model, name):
            return unwrap(getattr(model, attribute), caller)
    return model


def running_ddp() -> Any:
    """The DDP model in whose forward pass this is called, or None."""
    return DistributedDataParallel._active_ddp_module


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> torch.Tensor:
    """The part that this rank holds."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def gathers_inside(module: nn.Module) -> bool:
    """Whether FSDP or ZeRO-3 fetches weights while its forward runs."""
    inner = list(module.modules())[1:]
    return any(is_a(each, "FSDPModule", "FullyShardedDataParallel") for each in inner) or any(
        hasattr(weight, "ds_id") for weight in module.parameters()
    )


def inner_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Where the layers inside it keep their hooks."""
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    return [getattr(each, kind) for each in list(module.modules())[1:] for kind in kinds]


def inner_hooks(module: nn.Module) -> Iterator[str]:
    """The Python module that defines each hook on the layers inside it."""
    for table in inner_hook_tables(module):
        for hook in table.values():
            yield getattr(getattr(hook, "func", hook), "__module__", None) or ""


def has_hooks_of_the_job(module: nn.Module) -> bool:
    """They may collect what they see, as for a loss on features."""
    return any(name.partition(".")[0] not in LIBRARIES for name in inner_hooks(module))


def device_of(module: nn.Module) -> torch.device:
    return next((weight.device for weight in module.parameters()), torch.device("cpu"))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The layers of a transformer, or the residual blocks of a ResNet or a UNet, by name.

    A block is an item of a container, is made of several layers, shares its class with another
    block, and holds no smaller list of blocks: that would make it a stage.
    """
    items = {
        id(item)
        for container in model.modules()
        if isinstance(container, CONTAINERS)
        for item in container.children()
        if not isinstance(item, nn.ModuleList | nn.ModuleDict) and _is_composite(item)
    }
    kinds = collections.Counter(kind_of(each) for each in model.modules() if id(each) in items)

    def is_candidate(module: nn.Module) -> bool:
        return id(module) in items and kinds[kind_of(module)] > 1

    def is_stage(module: nn.Module) -> bool:
        """Its own list holds all its work. A list of experts or heads has company."""
        children = [child for child in module.children() if _weights(child)]
        lists = [module] if isinstance(module, CONTAINERS) else children
        return all(isinstance(each, CONTAINERS) for each in lists) and any(
            is_candidate(item) for each in lists for item in each.children()
        )

    def walk(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            if is_candidate(child) and not is_stage(child):
                yield prefix + name, child
            else:
                yield from walk(child, f"{prefix}{name}.")

    return dict(walk(model, ""))


def kind_of(module: nn.Module) -> str:
    """Its class's name, as it was before FSDP2 derived one from it."""
    name = type(module).__name__
    return name.removeprefix("FSDP") if is_a(module, "FSDPModule") else name


def _weights(module: nn.Module) -> int:
    """How many matrices and filters it holds. ZeRO-3 keeps their shapes aside."""
    return sum(len(getattr(each, "ds_shape", each.shape)) > 1 for each in module.parameters())


def _is_composite(module: nn.Module) -> bool:
    """A Sequential of a layer and its activation is a block. Other modules need two layers."""
    if isinstance(module, nn.Sequential):
        return _weights(module) > 0 and len(module) > 1
    return _weights(module) > 1 and not hasattr(module, "base_layer")  # PEFT's Linear has three.
