"""Grows torch's default group. Newcomers find it through a store, where rank 0 posts an offer."""

import contextlib
import json
import time
import weakref
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from accl import InvalidArgumentError, _core
from accl.torch import recovery
from accl.torch.recovery import c10d

OFFER = "accl/grow/offer"
POLL_SECONDS = 0.1
LONGEST_PAUSE = 30.0  # Between tries at one offer.

Result = TypeVar("Result")


@dataclass(frozen=True)
class Offer:
    """What a newcomer needs to join, and to describe the group to torch as its members do."""

    id: str  # In hexadecimal.
    label: str
    config: str
    devices: list[str]
    like_gloo: bool
    timeout: float


class _Lobby:
    """Rank 0's id, which lasts until a grow uses it."""

    def __init__(self) -> None:
        self.id: bytes | None = None
        self._posted: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def call(self, store: Store, collective: Callable[[bytes | None], Result]) -> Result:
        if not isinstance(store, Store):
            raise InvalidArgumentError(f"store must be a torch.distributed.Store, not {store!r}")
        if dist.get_rank() != 0:
            return collective(None)
        try:
            self._post(store)
        except Exception:
            with contextlib.suppress(dist.DistBackendError):
                collective(None)  # It fails on the others too, and leaves the group sound.
            raise
        return collective(self.id)

    def _post(self, store: Store) -> None:
        group = c10d._get_default_group()
        if self.id is None:
            self.id = _core.open_to_network(_core.create_local_id(_describe(group).like_gloo))
            self._posted.clear()
        if self._posted.get(group) is not store:
            store.set(OFFER, json.dumps(asdict(_describe(group, self.id))))
            self._posted[group] = store


class _SupersededError(Exception):
    """The store has a newer offer."""


_lobby = _Lobby()


def count_newcomers(store: Store) -> int:
    """A collective of the default group. How many processes are waiting in `join(store)`."""
    backend = recovery.leading_backend()
    return _lobby.call(store, lambda id: int(_adapter().count_newcomers(backend, id)))


def grow(
    count: int, store: Store, *, wait: float | None = None, patience: float = 5.0
) -> dist.ProcessGroup:
    """A collective. Adds `count` processes that call `join(store)`: see accl.Communicator.grow.

    The new group becomes the default one, and all others are destroyed. If it raises, they stay.
    """
    backend = recovery.leading_backend()
    times = None if wait is None else _duration("wait", wait), _duration("patience", patience)
    grown = _lobby.call(store, lambda id: _adapter().grow(backend, count, id, *times))
    _lobby.id = None
    old = c10d._get_default_group()
    offer, device_id = _describe(old), old.bound_device_id
    dist.destroy_process_group()
    return _install(grown, store, offer, device_id)


def join(
    store: Store,
    *,
    wait: float = 600.0,
    timeout: timedelta | None = None,
    device_id: torch.device | None = None,
) -> dist.ProcessGroup:
    """In place of init_process_group: blocks until a job has admitted this process by `grow`.

    It gives up after `wait` seconds. `timeout` is for the group's calls, by default the members'.
    """
    from accl.topo import core_setting

    if not isinstance(store, Store):
        raise InvalidArgumentError(f"store must be a torch.distributed.Store, not {store!r}")
    if dist.is_initialized():
        raise InvalidArgumentError("a newcomer has no default group: destroy_process_group() first")
    adapter = _adapter()
    deadline = time.monotonic() + _duration("wait", wait).total_seconds()
    watch = _Watch(store)
    reason = "no job has called accl.torch.count_newcomers or grow with this store"
    tried, pause, next_try = None, 0.0, 0.0
    while (left := deadline - time.monotonic()) > 0:
        offer = watch.read()
        if offer is None or (offer.id == tried and time.monotonic() < next_try):
            time.sleep(POLL_SECONDS)
            continue
        try:
            backend = adapter.join_as_newcomer(
                bytes.fromhex(offer.id),
                watch.check,
                timedelta(seconds=left),
                timeout or timedelta(seconds=offer.timeout),
                core_setting(),
                offer.like_gloo,
            )
        except _SupersededError:
            continue
        except ConnectionError as error:
            pause = min(2 * pause, LONGEST_PAUSE) if offer.id == tried else 1.0
            tried, next_try, reason = offer.id, time.monotonic() + pause, str(error)
            continue
        return _install(backend, store, offer, device_id)
    raise dist.DistBackendError(f"ACCL: join timed out after {wait:g} s: {reason}")


class _Watch:
    """A newcomer's view of the store. The offer changes after each grow, and with rank 0."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._offer: Offer | None = None
        self._read_at = 0.0

    def read(self) -> Offer | None:
        self._read_at = time.monotonic()
        if self._store.check([OFFER]):
            try:
                self._offer = Offer(**json.loads(self._store.get(OFFER)))
            except (TypeError, ValueError):
                raise dist.DistBackendError(
                    f'ACCL: the store\'s key "{OFFER}" is damaged, or is from another version'
                ) from None
        return self._offer

    def check(self) -> None:
        known = self._offer
        if time.monotonic() - self._read_at > POLL_SECONDS and known:
            offer = self.read()
            if offer and offer.id != known.id:
                raise _SupersededError


def _adapter() -> Any:
    from accl.torch.backend import load_adapter

    return load_adapter()


def _duration(name: str, seconds: float) -> timedelta:
    if not 0 < seconds < 1e9:
        raise InvalidArgumentError(f"{name} must be a number of seconds above 0, not {seconds}")
    return timedelta(seconds=max(seconds, 0.001))


def _describe(group: Any, id: bytes = b"") -> Offer:
    backend = recovery.leading_backend(group)
    return Offer(
        id.hex(),
        str(c10d._world.pg_map[group][0]),
        c10d._world.pg_backend_config[group],
        [device.type for device in recovery.our_backends(group)],
        _adapter().is_like_gloo(backend),
        backend.options._timeout.total_seconds(),
    )


def _install(backend: Any, store: Store, offer: Offer, device_id: Any) -> dist.ProcessGroup:
    parts = {
        torch.device(device): (dist.ProcessGroup.BackendType.CUSTOM, backend)
        for device in offer.devices
    }
    # Later groups take names that have been used. No two grows end with the same global rank.
    global_ranks = _adapter().global_ranks(backend)
    store = PrefixStore(f"grown/{global_ranks[-1]}/", store)
    return recovery.install_default(
        parts, store, offer.label, offer.config, device_id, global_ranks
    )
