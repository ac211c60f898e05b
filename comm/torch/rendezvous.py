"""Hands rank 0's group id to the other ranks through torch's store.

The store can hold anything that an earlier group of the same name left in it, even one whose ranks
were killed half-way: torch reuses names after destroy_process_group, and torchrun keeps its store
across restarts. So no rank reads a key that could have existed before it arrived. Each takes a
ticket from a counter, and rank 0 answers under that ticket's number.

Rank 0 opens a port only once a ticket has come from another host, which it tells by the beacon that
each rank names beside its ticket.

A rank 0 that nobody can call asks for an id. Once a ticket has come from another host, the first
rank that can be called makes it. If there is none, they may yet share a network, so rank 0 makes it
after all. It also does if all turn out to be on its host, and then opens no port.
"""

import contextlib
import math
import time
from collections.abc import Callable

from torch._C._distributed_c10d import Store
from torch.distributed import DistBackendError

from accl import Error, _core, _start_up, setting
from accl.torch.names import Names

TICKETS = "accl/tickets"  # How many have been taken.
ANSWERED = "accl/answered"  # How many of those need no answer any more.
LEADERS = "accl/leaders"  # How many processes have been rank 0.

DECLINE_SECONDS = 10.0  # How long a rank that cannot start waits for the others, to tell them why.
BEACON_SECONDS = 1.0  # How long after its ticket a rank may name its beacon. It may have died.


def _poll(done: Callable[[], bool], limit: float) -> bool:
    """Unlike Store.wait, hears Ctrl-C. It slows down as it goes, to spare the store."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > limit:
            return False
        time.sleep(min(0.0002 + waited / 8, 1.0))
    return True


def _takes_calls() -> bool:
    with contextlib.suppress(Error):  # A bad value is reported when the rank joins.
        return setting("ACCL_ADVERTISE").lower() != "none"
    return True


def _volunteer(store: Store, leader: int, for_gloo: bool, rank: int) -> None:
    try:
        group_id = _core.create_local_id(for_gloo)
        if store.check([_spread(leader)]):
            group_id = _core.open_to_network(group_id)
        answer = b"id " + (group_id if rank == 0 else _core.as_another_ranks(group_id))
    except Error as error:
        answer = b"error " + _start_up.describe(error)
    store.set(_volunteered(leader), answer)  # type: ignore[arg-type]


def _await_volunteer(
    store: Store, names: Names, leader: int, timeout: float, meanwhile: Callable[[], object]
) -> bytes:
    def has_come() -> bool:
        meanwhile()
        return store.check([_volunteered(leader)])

    place = f'ACCL: start-up in group "{names.group}": rank {names.ranks[0]} takes no calls, and'
    if not _poll(has_come, timeout):
        raise DistBackendError(
            f"{place} in {timeout:g} s too few ranks have come to choose one that does"
        )
    kind, body = store.get(_volunteered(leader)).split(b" ", 1)
    if kind != b"id":
        reason = body.decode(errors="replace")
        raise DistBackendError(f"{place} the rank that was to take them cannot start: {reason}")
    return body


class Leader:
    """Rank 0's side."""

    def __init__(self, store: Store, names: Names) -> None:
        self._store = store
        self._names = names
        self._others = len(names.ranks) - 1
        self._number = store.add(LEADERS, 1)
        self._answer = b""
        self._local_id: bytes | None = None  # Until it is opened to the network.
        self._awaited: tuple[int, float] | None = None  # A ticket with no beacon, and since when.
        self._answered = store.add(ANSWERED, 0)
        self._finished = False
        self._asks = False  # For an id, until a ticket has come from another host.

    def create_id(self, for_gloo: bool, timeout: float = math.inf) -> bytes:
        """`timeout` counts only if another rank has to make it."""
        if self._others and not _takes_calls():
            return self._ask_for_id(for_gloo, timeout)
        try:
            self._local_id = _core.create_local_id(for_gloo)
        except Error as error:
            raise self._give_up(error) from None
        self._answer = b"%d id %b" % (self._number, self._local_id)
        return self._local_id

    def decline(self, error: Exception) -> None:
        """Gives the other ranks the error in place of an id."""
        local_id, self._local_id = self._local_id, None
        self._answer = b"%d error %b" % (self._number, _start_up.describe(error))
        _poll(self.serve, DECLINE_SECONDS)
        if local_id is not None:  # Some have had it already.
            _start_up.decline(local_id, 0, self._others + 1, error, timeout=0.5)

    def serve_briefly(self) -> None:
        """Serves the ranks that are on time. Late ones are served while rank 0 waits in the core,
        which can then report what is wrong with those that have come."""
        _poll(self.serve, limit=0.25)

    def serve(self) -> bool:
        """Answers new tickets, and returns whether every rank has had its answer."""
        if self._finished:
            return True
        # In this order: a ticket for the next group of this name is taken only after every rank
        # has had this group's id, and must be left for that group.
        tickets = self._store.add(TICKETS, 0)
        self._finished = self._store.add(_receipts(self._number), 0) >= self._others
        if self._finished:
            return True
        self._check_alone()
        before = self._answered
        while self._answered < tickets and self._prepare_for(self._answered + 1):
            self._answered += 1
            self._store.set(_answer(self._answered), self._answer)  # type: ignore[arg-type]
        if self._answered != before:
            self._store.set(ANSWERED, str(self._answered))
        return False

    def _ask_for_id(self, for_gloo: bool, timeout: float) -> bytes:
        def meanwhile() -> None:
            if self.serve() and (
                self._asks or self._store.add(_hidden(self._number), 0) == self._others
            ):
                _volunteer(self._store, self._number, for_gloo, 0)

        self._asks = True
        self._answer = b"%d ask %d" % (self._number, for_gloo)
        return _await_volunteer(self._store, self._names, self._number, timeout, meanwhile)

    def _prepare_for(self, ticket: int) -> bool:
        """Returns whether the answer now suits the ticket's holder."""
        if self._local_id is None and not self._asks:
            return True
        if self._store.check([_beacon(ticket)]):
            if _start_up.is_nearby(self._store.get(_beacon(ticket)).decode()):
                return True
        else:
            if self._awaited is None or self._awaited[0] != ticket:
                self._awaited = (ticket, time.monotonic())
            if time.monotonic() - self._awaited[1] < BEACON_SECONDS:
                return False
        if self._local_id is None:
            self._asks = False
            self._store.set(_spread(self._number), "1")
            return True
        try:
            self._answer = b"%d id %b" % (self._number, _core.open_to_network(self._local_id))
        except Error as error:
            raise self._give_up(error) from None
        self._local_id = None
        return True

    def _give_up(self, error: Error) -> Exception:
        self.decline(error)
        return _rank_0_failure(self._names, str(error))

    def _check_alone(self) -> None:
        latest = self._store.add(LEADERS, 0)
        if latest != self._number:
            self._store.set(_clash(latest), "1")  # The later one cannot tell by itself.
        elif not self._store.check([_clash(self._number)]):
            return
        raise DistBackendError(
            f'ACCL: two processes joined group "{self._names.group}" as rank '
            f"{self._names.ranks[0]}; check how RANK is set"
        )


def fetch_id(store: Store, names: Names, rank: int, timeout: float) -> bytes:
    """The other ranks' side."""
    with _start_up.beacon() as beacon:
        ticket = store.add(TICKETS, 1)
        store.set(_beacon(ticket), beacon)
        if not _poll(lambda: store.check([_answer(ticket)]), timeout):
            raise DistBackendError(
                f"ACCL: rank {names.ranks[rank]} timed out after {timeout:g} s waiting for rank "
                f'{names.ranks[0]} to start group "{names.group}"'
            )
    leader, kind, body = store.get(_answer(ticket)).split(b" ", 2)
    store.add(_receipts(int(leader)), 1)
    if kind == b"ask":
        return _answer_request(store, names, rank, int(leader), body == b"1", timeout)
    if kind != b"id":
        raise _rank_0_failure(names, body.decode(errors="replace"))
    return body


def _answer_request(
    store: Store, names: Names, rank: int, leader: int, for_gloo: bool, timeout: float
) -> bytes:
    may_offer = _takes_calls()
    if not may_offer:
        store.add(_hidden(leader), 1)

    def meanwhile() -> None:
        nonlocal may_offer
        if may_offer and store.check([_spread(leader)]):
            may_offer = False
            if store.add(_volunteers(leader), 1) == 1:
                _volunteer(store, leader, for_gloo, rank)

    return _await_volunteer(store, names, leader, timeout, meanwhile)


def decline(store: Store, names: Names, rank: int, error: Exception) -> None:
    """Tells the other ranks why this one will not join, if they can be told."""
    with contextlib.suppress(RuntimeError, Error):
        if rank == 0:
            Leader(store, names).decline(error)
        else:
            group_id = fetch_id(store, names, rank, DECLINE_SECONDS)
            _start_up.decline(group_id, rank, len(names.ranks), error)


def _rank_0_failure(names: Names, reason: str) -> Exception:
    error = DistBackendError(
        f'ACCL: start-up in group "{names.group}": rank {names.ranks[0]} cannot start: {reason}'
    )
    vars(error).update(ranks=(0,), global_ranks=(names.ranks[0],))
    return error


def _answer(ticket: int) -> str:
    return f"accl/answer/{ticket}"


def _beacon(ticket: int) -> str:
    return f"accl/beacon/{ticket}"


def _receipts(leader: int) -> str:
    return f"accl/receipts/{leader}"


def _hidden(leader: int) -> str:
    return f"accl/hidden/{leader}"


def _spread(leader: int) -> str:
    return f"accl/spread/{leader}"


def _volunteers(leader: int) -> str:
    return f"accl/volunteers/{leader}"


def _volunteered(leader: int) -> str:
    return f"accl/volunteered/{leader}"


def _clash(leader: int) -> str:
    return f"accl/clash/{leader}"
