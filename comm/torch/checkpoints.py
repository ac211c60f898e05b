"""Gives the thread of `torch.distributed.checkpoint.async_save` a group of its own.

Torch runs that thread's collectives in the group that the caller goes on training with. Each rank
would then mix the two threads' host calls in another order.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

c10d: Any = dist.distributed_c10d

EXECUTOR = "torch.distributed.checkpoint._async_thread_executor"
CPU = torch.device("cpu")


@functools.cache
def install() -> None:
    if EXECUTOR in sys.modules:
        _wrap(sys.modules[EXECUTOR])
    else:
        sys.meta_path.insert(0, _OnImport())  # Importing it now would cost every job seconds.


class _OnImport:
    def __init__(self) -> None:
        self._asking_others = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != EXECUTOR or self._asking_others:
            return None
        self._asking_others = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._asking_others = False
        execute = spec.loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            _wrap(module)

        spec.loader.exec_module = execute_and_wrap
        found: ModuleSpec = spec
        return found


def _wrap(module: Any) -> None:
    executor = module._ThreadBasedAsyncCheckpointExecutor
    executor.execute_save = _in_own_group(executor.execute_save)


def _in_own_group(execute: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(execute)
    def execute_save(*args: Any, **kwargs: Any) -> Any:
        group = kwargs.get("process_group") or dist.group.WORLD
        # Without collectives, one rank may be saving alone.
        alone = kwargs.get("no_dist") or not kwargs.get("use_collectives", True)
        backend = None if alone or group is None else group._get_backend(CPU)
        if not hasattr(backend, "background"):
            return execute(*args, **kwargs)
        own = _group_around(backend, group)
        saving = execute(*args, **{**kwargs, "process_group": own})
        saving.add_done_callback(lambda _: _forget(own))
        return saving

    return execute_save


def _group_around(backend: Any, model: Any) -> Any:
    """It has no name, so that the names of later groups are what they would have been."""
    kind = dist.ProcessGroup.BackendType.CUSTOM
    group = c10d.ProcessGroup(c10d._get_process_group_store(model), model.rank(), model.size())
    group._register_backend(CPU, kind, backend.background())
    group._set_default_backend(kind)
    for table in _tables():
        table[group] = table[model]
    return group


def _forget(group: Any) -> None:
    for table in _tables():
        table.pop(group, None)


def _tables() -> list[dict[Any, Any]]:
    return [c10d._world.pg_map, c10d._world.pg_group_ranks]
