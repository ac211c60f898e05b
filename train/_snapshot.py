"""What a forward pass may change beside its outputs, kept so that an extra pass leaves no trace."""

import collections
import contextlib
import copy
import operator
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from accl.train import _models

# FSDP swaps the parameters as it goes, and the rest are hooks.
_NOT_STATE = frozenset(vars(nn.Module())) - {"_buffers"}
CONTAINERS = (list, dict, set, collections.deque)


class TorchRandomState:
    """Of the default generators of the CPU and of a device."""

    def __init__(self, device: torch.device):
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._states = [generator.get_state() for generator in self._generators]

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)

    def seed_torch(self, seed: int) -> None:
        """Only the generators that restore() puts back."""
        for generator in self._generators:
            generator.manual_seed(seed)

    def torch_has_drawn(self) -> bool:
        states = (generator.get_state() for generator in self._generators)
        return not all(map(torch.equal, states, self._states))


class RandomState(TorchRandomState):
    """With Python's and NumPy's."""

    def __init__(self, device: torch.device):
        super().__init__(device)
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()

    def restore(self) -> None:
        super().restore()
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def others_have_drawn(self) -> bool:
        same_numpy = all(map(np.array_equal, np.random.get_state(), self._numpy))
        return random.getstate() != self._python or not same_numpy


class Snapshot:
    """Of a module's buffers and attributes, and the random state."""

    def __init__(self, module: nn.Module):
        self.random = RandomState(_models.device_of(module))
        self._attributes = [(vars(each), _state_of(each)) for each in module.modules()]
        values = [value for _, state in self._attributes for value in state.values()]
        tensors = [*module.buffers(), *filter(is_plain_tensor, values)]
        # By way of .data, which autograd does not take for a change to a tensor that it has saved.
        self._buffers = [(each.data, each.data.clone()) for each in tensors]
        self._containers = [(each, copy.copy(each)) for each in _containers_in(values)]
        self._generators = [
            (value, value.get_state()) for value in values if isinstance(value, torch.Generator)
        ]

    def restore(self) -> None:
        self.random.restore()
        for generator, state in self._generators:
            generator.set_state(state)
        for buffer, saved in self._buffers:
            # An expanded buffer cannot be written, by us or by the module.
            if 0 not in buffer.stride():
                buffer.copy_(saved)
        for attributes, kept in self._attributes:
            for name in attributes.keys() - kept.keys() - _NOT_STATE:
                del attributes[name]
            attributes.update(kept)
        for container, items in self._containers:
            refill(container, items)

    def attributes_changed(self) -> bool:
        return not all(_same_items(*pair) for pair in self._containers) or any(
            name not in _NOT_STATE and (name not in kept or kept[name] is not value)
            for attributes, kept in self._attributes
            for name, value in attributes.items()
        )

    def anything_changed(self) -> bool:
        """Other than torch's default generators."""
        return (
            self.attributes_changed()
            or self.random.others_have_drawn()
            or not all(torch.equal(*pair) for pair in self._buffers)
            or not all(torch.equal(each.get_state(), state) for each, state in self._generators)
        )


@contextlib.contextmanager
def preserved(module: nn.Module) -> Iterator[Snapshot]:
    snapshot = Snapshot(module)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def refill(container: Any, items: Any) -> bool:
    """Makes it like its copy again. Returns whether it had changed."""
    if _same_items(container, items):
        return False
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)
    return True


def _state_of(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _NOT_STATE}


def is_plain_tensor(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.layout == torch.strided
        and not (value.requires_grad or value.is_meta or value.is_inference())
    )


def _containers_in(values: list[Any]) -> list[Any]:
    """At any depth."""
    found, pending = {}, [*values]
    while pending:
        value = pending.pop()
        if isinstance(value, CONTAINERS) and id(value) not in found:
            found[id(value)] = value
            pending.extend(value.values() if isinstance(value, dict) else value)
    return [*found.values()]


def _same_items(one: Any, other: Any) -> bool:
    if isinstance(one, set):
        return bool(one == other)
    if isinstance(one, dict):
        one, other = one.values(), other.values()
    return len(one) == len(other) and all(map(operator.is_, one, other))
