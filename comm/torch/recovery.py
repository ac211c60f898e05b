"""Shrinks torch's process groups, and says whom a failed one blames."""

import contextlib
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from accl import InvalidArgumentError
from accl.torch import names
from accl_torch_autoload import NAME

c10d: Any = dist.distributed_c10d
Parts = dict[Any, tuple[Any, Any]]  # For each device, a backend's type and the backend.


def ranks_at_fault(group: dist.ProcessGroup | None = None) -> list[int]:
    """The ranks, counted within the group, that its error blames. Empty while it is sound."""
    backends = our_backends(group).values()
    return sorted({rank for backend in backends for rank in backend.ranks_at_fault()})


def parent_ranks(group: dist.ProcessGroup | None = None) -> list[int]:
    """For each rank, its rank in the group that this one was shrunk, split or grown from."""
    return list(leading_backend(group).parent_ranks())


def shrink(
    group: dist.ProcessGroup | None = None, *, min_size: int | None = None, patience: float = 5.0
) -> dist.ProcessGroup:
    """As dist.shrink_group, but leaves out whoever is lost: see accl.Communicator.shrink.

    The new group takes the old one's place. If that is the default group, all others are destroyed.
    """
    backends = our_backends(group)
    if not 0 < patience < 1e9:
        raise InvalidArgumentError(f"patience must be a number of seconds above 0, not {patience}")
    leading = _leading(backends)
    for backend in backends.values():
        if backend is not leading:
            backend.abort()  # Ranks that are waiting in it must come to the shrink too.
    shrunk = leading.shrink_to_survivors(min_size or 0, timedelta(seconds=patience))
    return replace(group or c10d._get_default_group(), shrunk)


def replace(old: Any, shrunk: Any) -> dist.ProcessGroup:
    """Puts a group around a backend that `old`'s was shrunk to, and destroys `old`.

    Torch's own way serves one device type only, and needs the store, which may have been lost.
    """
    world = c10d._world
    backends = our_backends(old)
    leading = _leading(backends)
    kinds = dist.ProcessGroup.BackendType
    parts = {
        # A group holds one backend of each type.
        device: (kinds.CUSTOM, shrunk)
        if one is leading
        else (kinds.UNDEFINED, one.shrink_like(shrunk))
        for device, one in backends.items()
    }
    is_default = old is c10d._get_default_group()
    (label, store), config = world.pg_map[old], world.pg_backend_config[old]
    global_ranks = dist.get_process_group_ranks(old)
    first_numbers = names.global_ranks([global_ranks[rank] for rank in shrunk.parent_ranks()])
    name, device_id = f"{old.group_name}/shrunk", old.bound_device_id
    description = f"{old.group_desc}/shrunk"

    if is_default:
        for other in list(world.pg_map):
            if other is not old:
                # Its calls may be waiting for a rank that is left out. Not every backend can.
                with contextlib.suppress(RuntimeError):
                    other.abort()
    dist.destroy_process_group(old)
    store = c10d.PrefixStore("shrunk/", store)  # Later groups take names that have been used.
    if is_default:
        return install_default(parts, store, label, config, device_id, first_numbers)
    members = [global_ranks[rank] for rank in shrunk.parent_ranks()]
    return _install(parts, store, label, config, device_id, name, description, members)


def install_default(
    parts: Parts, store: Any, label: str, config: str, device_id: Any, global_ranks: list[int]
) -> dist.ProcessGroup:
    """Makes the default group, where there is none, of backends that have already formed."""
    name = c10d._process_group_name([], use_hashed_name=False)
    members = list(range(len(global_ranks)))
    group = _install(parts, store, label, config, device_id, name, "default_pg", members)
    c10d._update_default_pg(group)
    names.keep_global_ranks(group, global_ranks)
    return group


def _install(
    parts: Parts,
    store: Any,
    label: str,
    config: str,
    device_id: Any,
    name: str,
    description: str,
    members: list[int],
) -> dist.ProcessGroup:
    world = c10d._world
    _, any_backend = next(iter(parts.values()))
    group = c10d.ProcessGroup(store, any_backend.rank(), any_backend.size())
    if device_id is not None:
        group.bound_device_id = device_id
    for device, (kind, backend) in parts.items():
        group._register_backend(device, kind, backend)
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    group._set_group_name(name)
    group._set_group_desc(description)

    world.pg_map[group] = (label, store)
    world.pg_names[group] = name
    world.pg_backend_config[group] = config
    world.pg_group_ranks[group] = {member: rank for rank, member in enumerate(members)}
    world.pg_to_tag[group] = f"ptd:{name}"
    for tag in ("", f"ptd:{name}"):
        world.tags_to_pg.setdefault(tag, []).append(group)
    c10d._register_process_group(name, group)
    result: dist.ProcessGroup = group
    return result


def our_backends(group: Any) -> dict[Any, Any]:
    """ACCL's, by device."""
    group = c10d._get_default_group() if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidArgumentError(f"this rank is not in the group {group!r}")
    backends = {device: group._get_backend(device) for device in group._device_types}
    ours = {device: backend for device, backend in backends.items() if backend.name() == NAME}
    if not ours:
        raise InvalidArgumentError(f'the group is on "{dist.get_backend(group)}", and not on ACCL')
    return ours


def leading_backend(group: Any = None) -> Any:
    return _leading(our_backends(group))


def _leading(backends: dict[Any, Any]) -> Any:
    """The one that dist.shrink_group shrinks."""
    return backends[max(backends, key=lambda device: device.type == "cuda")]
