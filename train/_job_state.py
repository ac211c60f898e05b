"""Finds what a forward pass writes outside its module: globals, closures and the job's objects."""

import argparse
import contextlib
import copy
import dis
import functools
import gc
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from accl.train import _models, _snapshot

_ABSENT = object()
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class JobState:
    """What the job's own functions can reach by the names in their code, as it was when they ran.

    Installed libraries are left out: their globals are caches and registries, which must stay.
    """

    def __init__(self) -> None:
        self._bindings: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._entered: set[types.CodeType] = set()
        # Objects and imports that the pass made, by id. To undo those would leave them half made.
        self._born: dict[int, object] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For an eager pass. It slows each call, so once is best, with restore() after others."""
        tracer = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(tracer)

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        changed = False
        for owner, name, value in self._bindings.values():
            now = _read(owner, name)
            if now is not value and not isinstance(now, types.ModuleType):  # An import stays.
                _write(owner, name, value)
                changed = True
        for value, kept in self._copies.values():
            changed |= _put_back(value, kept)
        return changed

    def _on_call(self, frame: types.FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        if not _is_of_the_job(frame.f_globals.get("__name__")):
            return
        if code.co_name == "<module>":
            self._born[id(frame.f_globals)] = frame.f_globals
        elif code.co_name == "__init__" and code.co_argcount:
            made = frame.f_locals[code.co_varnames[0]]
            self._born[id(made)] = made
        if id(frame.f_globals) in self._born:
            return
        names, seen = _names_in(code), set[int]()
        self._note_names(frame.f_globals, names, seen)
        for name, value in frame.f_locals.items():
            # Other arguments are the pass's own tensors, and lists of them.
            if name in code.co_freevars or _holds_state(value) or isinstance(value, nn.Module):
                self._note(value, names, seen)
        if code not in self._entered:
            self._entered.add(code)
            for cell in _rebound_cells(code):
                self._bind(cell, "cell_contents")

    def _note_names(self, owner: Any, names: frozenset[str], seen: set[int]) -> None:
        for name in names:
            self._note(self._bind(owner, name), names, seen)

    def _bind(self, owner: Any, name: str) -> Any:
        return self._bindings.setdefault((id(owner), name), (owner, name, _read(owner, name)))[2]

    def _note(self, value: Any, names: frozenset[str], seen: set[int]) -> None:
        if id(value) in seen or id(value) in self._born:
            return
        seen.add(id(value))
        if isinstance(value, nn.Module):  # A snapshot has the rest of it.
            self._note(type(value), names, seen)
            for name in names & vars(value).keys():
                if _holds_state(vars(value)[name]):
                    self._note(vars(value)[name], names, seen)
        elif _holds_state(value):
            self._note_names(value, names, seen)
            for kind in value.__bases__ if isinstance(value, type) else [type(value)]:
                self._note(kind, names, seen)
        elif id(value) in self._copies:
            return
        elif _snapshot.is_plain_tensor(value):
            self._copies[id(value)] = value, value.data.clone()
        elif isinstance(value, torch.Generator):
            self._copies[id(value)] = value, value.get_state()
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._copies[id(value)] = value, value.copy()
        elif isinstance(value, _snapshot.CONTAINERS):
            self._copies[id(value)] = value, copy.copy(value)
            for item in list(value.values() if isinstance(value, dict) else value):
                # A list of tensors may be a whole data set. A table of them is more often totals.
                if isinstance(value, dict) or not torch.is_tensor(item):
                    self._note(item, names, seen)


def _is_of_the_job(module: object) -> bool:
    package = str(module).partition(".")[0]
    if package in _models.LIBRARIES or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    return package == "__main__" or (isinstance(file, str) and not _is_installed(file, str(module)))


@functools.cache
def _is_installed(file: str, module: str) -> bool:
    """Whether its package lies in a folder that an installer has filled."""
    depth = module.count(".") + (Path(file).stem == "__init__")
    return any(any(each.glob("*.dist-info")) for each in Path(file).parents[depth : depth + 1])


def _holds_state(value: Any) -> bool:
    """Whether it is one of the job's Python modules, classes or objects."""
    if isinstance(value, _NAMESPACES):
        return True
    if not hasattr(value, "__dict__") or isinstance(value, (torch.Tensor, *_snapshot.CONTAINERS)):
        return False
    if isinstance(value, types.ModuleType):
        return _is_of_the_job(vars(value).get("__name__"))
    return _is_of_the_job((value if isinstance(value, type) else type(value)).__module__)


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """With those of its inner functions, which may be hooks that run in the backward pass."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _rebound_cells(code: types.CodeType) -> list[types.CellType]:
    """Those that it assigns with `nonlocal`. A frame does not lead to them, but a function does."""
    stored = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF"}
    if stored.isdisjoint(code.co_freevars):
        return []
    functions = (each for each in gc.get_referrers(code) if isinstance(each, types.FunctionType))
    return [cell for function in functions for cell in function.__closure__ or ()]


def _read(owner: Any, name: str) -> Any:
    if isinstance(owner, types.CellType):
        try:
            return owner.cell_contents
        except ValueError:
            return _ABSENT
    return (owner if isinstance(owner, dict) else vars(owner)).get(name, _ABSENT)


def _write(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type | types.CellType):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
        return
    table = owner if isinstance(owner, dict) else vars(owner)
    if value is _ABSENT:
        del table[name]
    else:
        table[name] = value


def _put_back(value: Any, kept: Any) -> bool:
    """Returns whether it had changed."""
    if isinstance(value, torch.Generator):
        changed = not torch.equal(value.get_state(), kept)
        value.set_state(kept)
    elif isinstance(value, torch.Tensor):
        changed = value.shape != kept.shape or not value.isclose(kept, 0, 0, equal_nan=True).all()
        if changed:
            value.data.resize_as_(kept).copy_(kept)
    elif isinstance(value, np.ndarray):
        if changed := value.tobytes() != kept.tobytes():
            value[...] = kept
    else:
        changed = _snapshot.refill(value, kept)
    return changed
