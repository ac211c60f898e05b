"""Gives every rank the root's parameters and optimizer state."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from accl.errors import InvalidArgumentError
from accl.horovod import _job
from accl.horovod._calls import broadcast_from
from accl.horovod._objects import allgather_object as allgather_object
from accl.horovod._objects import broadcast_object as broadcast_object
from accl.horovod.common.process_sets import ProcessSet, global_process_set
from accl.horovod.torch._operation import Operation


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites a `state_dict()`, `named_parameters()` or `parameters()` with the root's."""
    if isinstance(params, torch.Tensor) or not isinstance(params, Iterable):
        raise InvalidArgumentError(
            "pass model.state_dict(), or tensors with or without their names, "
            f"not a {type(params).__name__}"
        )
    items = params.items() if isinstance(params, Mapping) else params
    named = [item if isinstance(item, tuple) else (None, item) for item in items]
    call = broadcast_from(root_rank)
    operations = [
        Operation(call, [tensor], name, process_set, in_place=True, unique=False)
        for name, tensor in named
    ]
    for operation in operations:
        operation.wait()


class _Blank(NamedTuple):
    """Stands for a tensor in the pickled state."""

    shape: torch.Size
    dtype: torch.dtype
    is_cuda: bool


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: object = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the root's state and options, whether or not it has taken a step.

    Horovod needs `model` to find sparse parameters. Here the root's state says all.
    """
    is_root = _job.current().rank == root_rank
    tensors: list[torch.Tensor] = []
    parameters = (one for group in optimizer.param_groups for one in group["params"])
    gpu = next((one.device for one in parameters if one.is_cuda), torch.device("cpu"))

    def take_out(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_sparse:
            return value.cpu()
        tensors.append(value.cpu())
        return _Blank(value.shape, value.dtype, value.is_cuda)

    def allocate(value: Any) -> Any:
        if isinstance(value, _Blank):
            tensors.append(torch.empty(value.shape, dtype=value.dtype, device="cpu"))
        return value

    def put_back(value: Any) -> Any:
        if not isinstance(value, _Blank):
            return value
        return next(received).to(gpu) if value.is_cuda else next(received)

    outline = _map(take_out, optimizer.state_dict()) if is_root else None
    outline = broadcast_object(outline, root_rank, "optimizer", process_set)
    if not is_root:
        _map(allocate, outline)
    named = [(f"optimizer.{number}", tensor) for number, tensor in enumerate(tensors)]
    broadcast_parameters(named, root_rank, process_set)
    if not is_root:
        received = iter(tensors)
        with keeping_containers(optimizer):
            optimizer.load_state_dict(_map(put_back, outline))


@contextlib.contextmanager
def keeping_containers(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """`load_state_dict` makes new groups, but a wrapper and what it wraps must share theirs."""
    groups, state = optimizer.param_groups, optimizer.state
    yield
    if optimizer.param_groups is not groups:
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            group.update(loaded)
        optimizer.param_groups = groups
    if optimizer.state is not state:
        state.clear()
        state.update(optimizer.state)
        optimizer.state = state


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(change, item) for item in value)
    return change(value)
