"""Compresses the gradient reductions of fully_shard: its reduce_scatter, and HSDP's all_reduce.

Older torch has no hook for the second, so both are reached through the arguments of its
foreach_reduce. Nothing else that runs there, such as the user's hooks, is compressed.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from accl import UnsupportedError, setting
from accl.torch import models, narrowing

_UNIT = "_accl_unit"  # An attribute of FSDP's parameter groups, and of their parameters.
_PLACE = "_accl_place"
_ARGUMENTS = (
    "fsdp_params",
    "unsharded_grads",
    "reduce_dtype",
    "reduce_scatter_group",
    "reduce_scatter_comm",
    "all_reduce_group",
)


class Unit:
    """The compression of parameters that FSDP reduces together."""

    def __init__(self, theirs: Any, method: str) -> None:
        self.method = method
        self.errors = narrowing.Errors()
        self.device = theirs.device
        self._crosses: dict[Any, bool] = {}
        setattr(theirs, _UNIT, self)
        for place, parameter in enumerate(theirs.fsdp_params):
            setattr(parameter, _UNIT, self)
            setattr(parameter, _PLACE, place)

    def applies(self, groups: list[Any], dtype: torch.dtype, comms: list[Any]) -> bool:
        """Warns if it was wanted in vain."""
        if self.method == "none":
            return False
        if reason := self._obstacle(groups, dtype, comms):
            message = f"{self.method} compression is off for an FSDP module, because {reason}"
            models.warn_once(dist.group.WORLD, message)
        return reason is None

    def reroute(self, given: dict[str, Any]) -> None:
        """Changes the arguments of one call of foreach_reduce."""
        shards, replicas = given["reduce_scatter_group"], given["all_reduce_group"]
        dtype = given["reduce_dtype"] or given["unsharded_grads"][0].dtype
        comms = [given["reduce_scatter_comm"], given.get("all_reduce_comm")]
        if not self.applies([shards, replicas], dtype, comms):
            return
        places = [getattr(parameter, _PLACE) for parameter in given["fsdp_params"]]
        reduce = functools.partial(self._reduce, places)
        if self._crosses_hosts(shards):
            given["reduce_scatter_comm"] = _ReduceScatter(given["reduce_scatter_comm"], reduce)
        if self._crosses_hosts(replicas):
            given["all_reduce_group"] = _Replicas(replicas, reduce)

    def _reduce(
        self,
        places: list[int],
        name: str,
        source: torch.Tensor,
        target: torch.Tensor,
        call: Callable[[torch.Tensor, torch.Tensor], None],
    ) -> None:
        feedback = self.errors.of(name, places, source.numel()) if self.method == "int8" else None
        wide_source = source.float()
        wide_target = wide_source if target is source else target.float()
        with narrowing.sending(self.method, feedback):
            call(wide_source, wide_target)
        target.copy_(wide_target)

    def _obstacle(self, groups: list[Any], dtype: torch.dtype, comms: list[Any]) -> str | None:
        if self.method not in narrowing.FORMS:
            return f"only {', '.join(narrowing.FORMS)} apply to sharded gradients"
        homes = [type(comm).__module__ for comm in comms if comm is not None]
        if not all(home.startswith("torch.distributed.fsdp") for home in homes):
            return "it has a collective of its own, which wins"
        if not narrowing.takes(self.method, dtype):
            return f"it reduces its gradients in {dtype}"
        if any(map(self._crosses_hosts, groups)):
            return None
        if any(group and not models.backend_for(group, self.device) for group in groups):
            return models.NOT_OURS
        return models.ONE_HOST

    def _crosses_hosts(self, group: Any) -> bool:
        if group is not None and group not in self._crosses:
            backend = models.backend_for(group, self.device)
            self._crosses[group] = backend is not None and narrowing.crosses_hosts(backend)
        return self._crosses.get(group, False)


class _ReduceScatter:
    def __init__(self, theirs: Any, reduce: Callable[..., None]) -> None:
        self.allocate = theirs.allocate
        self._theirs = theirs
        self._reduce = reduce

    def __call__(self, output_tensor: Any, input_tensor: Any, group: Any, op: Any) -> None:
        def call(source: torch.Tensor, target: torch.Tensor) -> None:
            self._theirs(output_tensor=target, input_tensor=source, group=group, op=op)

        self._reduce("reduce_scatter", input_tensor, output_tensor, call)


class _Replicas:
    """Stands for HSDP's replicate group in a blocking dist.all_reduce."""

    def __init__(self, group: Any, reduce: Callable[..., None]) -> None:
        self._group = group
        self._reduce = reduce

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group, name)

    def allreduce(self, tensors: list[torch.Tensor], opts: Any) -> None:
        def call(source: torch.Tensor, target: torch.Tensor) -> None:
            dist.all_reduce(source, opts.reduceOp, self._group)

        self._reduce("all_reduce", tensors[0], tensors[0], call)


def groups_in(model: torch.nn.Module) -> list[Any]:
    """FSDP's parameter groups, in the order of the modules."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    found: list[Any] = []
    for module in model.modules():
        if isinstance(module, sharded):
            state = module._get_fsdp_state()
            several = getattr(state, "_fsdp_param_groups", None)
            found += [state._fsdp_param_group] if several is None else several
    return [group for group in dict.fromkeys(found) if group is not None]


def unit_of(theirs: Any) -> Unit:
    return getattr(theirs, _UNIT, None) or Unit(theirs, "none")


def compress(groups: list[Any], method: str) -> bool:
    """Local. Returns whether any gradients will be compressed."""
    install()
    applies = False
    for theirs in groups:
        unit = Unit(theirs, method)
        parameters = [parameter.sharded_param for parameter in theirs.fsdp_params]
        if trained := [parameter for parameter in parameters if parameter.requires_grad]:
            names = ("shard_process_group", "replicate_process_group")
            policy = theirs.mp_policy
            applies |= unit.applies(
                [getattr(theirs.mesh_info, name, None) for name in names],
                policy.reduce_dtype or policy.param_dtype or trained[0].dtype,
                [theirs._reduce_scatter_comm, getattr(theirs, "_all_reduce_comm", None)],
            )
    return applies


@functools.cache
def install() -> None:
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group

    module: Any = _fsdp_param_group
    their_reduce = module.foreach_reduce
    signature = inspect.signature(their_reduce)

    @functools.wraps(their_reduce)
    def foreach_reduce(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        unit = getattr(bound.args[0][0], _UNIT, None)
        if unit and unit.method != "none":
            if missing := [name for name in _ARGUMENTS if name not in bound.arguments]:
                raise UnsupportedError(
                    f"ACCL cannot compress FSDP's gradients on torch {torch.__version__}, whose "
                    f"foreach_reduce has no {missing[0]}. Turn compression off for this model."
                )
            unit.reroute(bound.arguments)
        return their_reduce(*bound.args, **bound.kwargs)

    module.foreach_reduce = models.untraced(foreach_reduce)
    models.follow(
        module.FSDPParamGroup, "__init__", lambda theirs: Unit(theirs, setting("ACCL_COMPRESSION"))
    )
