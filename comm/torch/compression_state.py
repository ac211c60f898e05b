"""Saves and restores what compression carries from one step to the next."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from accl import InvalidArgumentError
from accl.torch import autotuner, build, compression, fsdp, models

FORMAT = "accl-compression"
VERSION = 1


def compression_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    """A copy of this rank's carried error, on the CPU, for `torch.save`. Call it between steps.

    It differs between ranks, so each must save its own. It is local.
    """
    return _owner(model, "compression_state_dict").save()


def load_compression_state_dict(model: torch.nn.Module, state: dict[str, Any]) -> None:
    """Restores what the same rank saved, for the same model and method.

    All ranks must call this, between steps and after `compress`.
    """
    _owner(model, "load_compression_state_dict").load(state)


def _owner(model: torch.nn.Module, caller: str) -> "_Replicated | _Sharded":
    if groups := fsdp.groups_in(model):
        return _Sharded(groups)
    return _Replicated(models.unwrap(model, caller, or_sharded=True))


class _Replicated:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._compressor = compression.compressor_of(model)
        method, rank, _ = getattr(model, compression.CHOICE, ("none", 1, 2))
        if compression.low_rank_of(method):
            method += f" of rank {rank}"
        trained = build.load_reducer().parameters(model.reducer) if self._compressor else []
        self._header = _header(method, model.process_group, trained)
        self._header["carries"] = self._compressor is not None

    def save(self) -> dict[str, Any]:
        if self._compressor is None:
            return self._header
        _finish_calls(self._model.device)
        access, reducer = build.load_reducer(), self._model.reducer
        return self._header | {
            "buckets": access.layout(reducer),
            "rebuilt": access.has_rebuilt(reducer),
            **self._compressor.state_dict(),
        }

    def load(self, state: Any) -> None:
        model, problem = self._model, _problem(state, self._header)
        if self._compressor is None:
            return _refuse_if(problem)
        shared = [] if problem else [state.get(key) for key in ("buckets", "rebuilt", "steps")]
        try:
            checksum = zlib.crc32(repr(shared).encode())
            models.check_agreement(model, [bool(problem), checksum], _describe_load)
        finally:
            _refuse_if(problem)  # It says more than the mismatch that it has caused.
        if tuner := autotuner.tuners.get(model):
            tuner.finish_if_moving_buckets()
        _finish_calls(model.device)
        # The error is kept by bucket, and a new model's buckets are not yet those of an old one.
        access = build.load_reducer()
        with _as_damage():
            places = sorted(place for bucket in state["buckets"] for place in bucket)
            if places != list(range(len(access.parameters(model.reducer)))):
                raise ValueError("its buckets do not hold each parameter once")
            self._compressor.load_state_dict(state)
        access.set_layout(model.reducer, state["buckets"])
        if state.get("rebuilt"):
            access.forgo_rebuilding(model.reducer)


class _Sharded:
    def __init__(self, groups: list[Any]) -> None:
        self._units = [fsdp.unit_of(group) for group in groups]
        method = ", ".join(dict.fromkeys(unit.method for unit in self._units))
        parameters = [one.sharded_param for group in groups for one in group.fsdp_params]
        self._header = _header(f"{method} under FSDP", dist.group.WORLD, parameters)

    def save(self) -> dict[str, Any]:
        _finish_calls(self._units[0].device)
        return self._header | {"errors": [unit.errors.state_dict() for unit in self._units]}

    def load(self, state: Any) -> None:
        _refuse_if(_problem(state, self._header))
        with _as_damage():
            for unit, carried in zip(self._units, state["errors"], strict=True):
                unit.errors.load_state_dict(carried)


def _header(method: str, group: Any, parameters: list[torch.Tensor]) -> dict[str, Any]:
    kinds = [(list(parameter.shape), str(parameter.dtype)) for parameter in parameters]
    return {
        "format": FORMAT,
        "version": VERSION,
        "method": method,
        "ranks": group.size(),
        "rank": group.rank(),
        "parameters": zlib.crc32(repr(kinds).encode()),
    }


def _problem(state: Any, header: dict[str, Any]) -> str | None:
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        return "it did not come from compression_state_dict"
    problems = {
        "version": "its version is {}, and this ACCL reads {}",
        "method": "it was saved for {}, but this model has {}",
        "ranks": "it was saved by {} ranks, but there are now {}. Resume without it",
        "rank": "it was saved by rank {}, but this is rank {}. Each rank must save its own",
        "carries": "compression is in force in only one of the job that saved it and this one",
        "parameters": "it was saved for parameters of other shapes or types",
    }
    for key, problem in problems.items():
        if state.get(key) != header.get(key):
            return problem.format(state.get(key), header.get(key))
    return None


def _refuse_if(problem: str | None) -> None:
    if problem:
        raise InvalidArgumentError(f"cannot load the compression state: {problem}") from None


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        _refuse_if(f"it is damaged ({error!r})")


def _describe_load(refused: int, checksum: int) -> str:
    what = "a state that it cannot use" if refused else f"steps and buckets {checksum:08x}"
    return f"load_compression_state_dict with {what}"


def _finish_calls(device: torch.device) -> None:
    """The CPU updates int8's error when a CUDA call's stream gets there."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
