"""Hands rank 0's group id to the other ranks through torch's store.

The store can hold anything that an earlier group of the same name left in it, even one whose ranks
were killed half-way: torch reuses names after destroy_process_group, and torchrun keeps its store
across restarts. So no rank reads a key that could have existed before it arrived. Each takes a
ticket from a counter, and rank 0 answers under that ticket's number.
"""

import time
from collections.abc import Callable

from torch._C._distributed_c10d import Store
from torch.distributed import DistBackendError

TICKETS = "accl/tickets"  # How many have been taken.
ANSWERED = "accl/answered"  # How many of those need no answer any more.
LEADERS = "accl/leaders"  # How many processes have been rank 0.


def _poll(done: Callable[[], bool], limit: float) -> bool:
    """Unlike Store.wait, hears Ctrl-C. It slows down as it goes, to spare the store."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > limit:
            return False
        time.sleep(min(0.0002 + waited / 8, 1.0))
    return True


class Leader:
    """Rank 0's side."""

    def __init__(self, store: Store, name: str, size: int, group_id: bytes) -> None:
        self._store = store
        self._name = name
        self._others = size - 1
        self._number = store.add(LEADERS, 1)
        self._answer = b"%d %b" % (self._number, group_id)
        self._answered = store.add(ANSWERED, 0)
        self._finished = False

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
        if tickets > self._answered:
            for ticket in range(self._answered + 1, tickets + 1):
                self._store.set(_answer(ticket), self._answer)  # type: ignore[arg-type]
            self._store.set(ANSWERED, str(tickets))
            self._answered = tickets
        return False

    def _check_alone(self) -> None:
        latest = self._store.add(LEADERS, 0)
        if latest != self._number:
            self._store.set(_clash(latest), "1")  # The later one cannot tell by itself.
        elif not self._store.check([_clash(self._number)]):
            return
        raise DistBackendError(
            f'ACCL: two processes joined group "{self._name}" as rank 0; check how RANK is set'
        )


def fetch_id(store: Store, name: str, rank: int, timeout: float) -> bytes:
    """The other ranks' side."""
    key = _answer(store.add(TICKETS, 1))
    if not _poll(lambda: store.check([key]), timeout):
        raise DistBackendError(
            f'ACCL: rank {rank} timed out after {timeout:g} s waiting for rank 0 to start group "'
            f'{name}"'
        )
    leader, _, group_id = store.get(key).partition(b" ")
    store.add(_receipts(int(leader)), 1)
    return group_id


def _answer(ticket: int) -> str:
    return f"accl/answer/{ticket}"


def _receipts(leader: int) -> str:
    return f"accl/receipts/{leader}"


def _clash(leader: int) -> str:
    return f"accl/clash/{leader}"
