"""The thread that serves one process set: it negotiates in rounds, and runs what is ready."""

import itertools
import sys
import threading
import time
from collections.abc import Iterable, Sequence

import numpy as np

from accl._ranks import name_ranks
from accl.communicator import Communicator
from accl.errors import Error, InvalidArgumentError
from accl.horovod._engine import reports
from accl.horovod._engine.executor import Executor
from accl.horovod._engine.negotiation import Census, Entry, Flag, Negotiator
from accl.horovod._engine.request import Key, Kind, Request

# A round begins at once if a thread waits for a result or if this much is queued.
EAGER_BYTES = 4 << 20
# Otherwise requests gather for this long, so that they can be fused.
CYCLE_SECONDS = 0.01
# A rank with no requests takes part this often, so that the others can tell what it lacks.
HEARTBEAT_SECONDS = 0.5
WARNING_SECONDS = 30.0
# How long a rank that leaves waits for a round in which to say so.
LEAVING_SECONDS = 5.0


class Engine:
    def __init__(
        self, comm: Communicator, members: Sequence[int], timeout: float, *, is_only_set: bool
    ) -> None:
        """It takes `comm` over. `members` are its ranks' numbers in the job."""
        self.rank, self.members = comm.rank, tuple(members)
        self.optimizer_numbers = itertools.count(1)
        self._comm = comm
        self._timeout = timeout
        self._negotiator = Negotiator(comm)
        self._executor = Executor(comm, self.members, is_only_set)

        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._has_results = threading.Condition(self._lock)
        self._queues: dict[tuple[Kind, str], list[Request]] = {}
        self._queued_bytes = 0
        self._wanted: dict[Request, float] = {}  # Queued requests, and since when they are awaited.
        self._join: Request | None = None
        self._is_leaving = False
        self._failure: Error | None = None

        # Only the thread changes these.
        self._running: list[Request] = []
        self._matched = 0
        self._rounds = 0
        self._joined_in = 0  # The first round in which this rank was joined, or 0.
        self._matched_at = time.monotonic()
        self._first_warning = self._warning_after = min(WARNING_SECONDS, timeout / 2)
        self._pause = 0.0

        self._thread = threading.Thread(target=self._serve, name="accl-horovod", daemon=True)
        self._thread.start()

    def submit(self, request: Request, *, unique: bool = False) -> None:
        """With `unique`, a name that is already queued is an error."""
        kind = request.signature.call.kind
        request.submitted_at = time.monotonic()
        with self._lock:
            if self._failure:
                raise _about(request, self._failure)
            was_idle = not self._queues
            if kind == "join":
                if self._join:
                    raise InvalidArgumentError("another thread of this rank is in hvd.join()")
                self._join = request
            else:
                queue = self._queues.setdefault((kind, request.name), [])
                if unique and request.name and queue and not queue[-1].signature.rejection:
                    raise InvalidArgumentError(
                        f"{request} is still pending. Synchronize it first, or use another name"
                    )
                queue.append(request)
                request.is_queued = True
                self._queued_bytes += request.nbytes
            if was_idle or self._is_eager():
                self._has_work.notify()

    def hurry(self, request: Request) -> None:
        """Says that the program is waiting for `request`, which also starts its timeout."""
        with self._lock:
            if request.is_queued and request not in self._wanted:
                self._wanted[request] = time.monotonic()
                self._has_work.notify()

    def wait(self, request: Request) -> None:
        if not request.is_done:
            self.hurry(request)
            with self._lock:
                self._has_results.wait_for(lambda: request.is_done)
        if request.error:
            raise _about(request, request.error)

    def leave(self) -> None:
        """Tells the other ranks, in the next round. `close` waits for that."""
        with self._lock:
            self._is_leaving = True
            self._has_work.notify()

    def close(self, failure: str = "") -> None:
        """`failure` is what the program is ending with, if not well."""
        self._thread.join(LEAVING_SECONDS)
        while self._running and self._thread.is_alive() and not failure:
            self._thread.join(LEAVING_SECONDS)  # Peers are owed this data. Each call has a timeout.
        if self._thread.is_alive():
            self._executor.abort(failure or "it called hvd.shutdown() or exited")
            self._thread.join()
        self._executor.close()

    def _is_eager(self) -> bool:
        has_waiter = bool(self._wanted or self._join)
        return has_waiter or self._is_leaving or self._queued_bytes >= EAGER_BYTES

    def _serve(self) -> None:
        try:
            while not (ending := self._take_turn()):
                pass
        except BaseException as error:
            ending = reports.breakdown(error, self.members)
            if isinstance(error, Error) and error.ranks:
                # A failed CUDA call must go on holding its stream, and peers know already.
                self._comm.abort(str(ending))
            else:
                self._executor.abort(str(ending))
        with self._lock:
            self._failure = ending
            left = [request for queue in self._queues.values() for request in queue]
            left += [request for request in (*self._running, self._join) if request]
            self._queues.clear()
            self._wanted.clear()
            self._running = []
        self._finish([request for request in left if not request.is_done], ending)

    def _take_turn(self) -> Error | None:
        """One round. Returns the reason if it was the last."""
        pending, flags = self._gather()
        self._rounds += 1
        if flags & Flag.JOINED:
            self._joined_in = self._joined_in or self._rounds
        agreed, ready, has_conflict = self._negotiator.round(pending, flags)

        errors: dict[Key, Error] = {}
        census = None
        # A joined rank can stand in for an allreduce only. Naming it in the error takes a census.
        barred = [key for key, _ in ready if key.kind not in ("allreduce", "barrier")]
        is_odd = agreed & (Flag.STALLED | Flag.EXPIRED | Flag.LEAVING)
        if has_conflict or is_odd or (barred and agreed & Flag.JOINED):
            census = self._negotiator.census()
            errors = self._judge(census, barred)
        if ready or errors:
            self._run(pending, ready, errors)
        if ready or errors or agreed & Flag.PATIENT or not agreed & Flag.ACTIVE:
            self._pause = 0.0
        else:  # All ranks are eager, each for something else. Without a pause they would spin.
            self._pause = min(CYCLE_SECONDS, 2 * self._pause or 1e-4)
        if not agreed & Flag.ACTIVE:
            self._end_join()
            return None
        if census is None:
            return None
        return self._conclude(census, agreed, has_moved=bool(ready or errors))

    def _gather(self) -> tuple[dict[Entry, Request], int]:
        """Waits until a round is due, and returns what this rank brings to it."""
        with self._lock:
            if self._pause:
                self._has_work.wait(self._pause)
            heartbeat = min(HEARTBEAT_SECONDS, self._timeout / 4)
            if self._has_work.wait_for(lambda: self._queues or self._is_eager(), heartbeat):
                self._has_work.wait_for(self._is_eager, CYCLE_SECONDS)
            pending = {
                (Key(kind, name, position), request.signature): request
                for (kind, name), queue in self._queues.items()
                for position, request in enumerate(queue)
            }
            flags: int = Flag.JOINED if self._join else Flag.ACTIVE
            if not self._is_eager():
                flags |= Flag.PATIENT
            if self._is_leaving:
                flags |= Flag.LEAVING
            now = time.monotonic()
            submitted = min((queue[0].submitted_at for queue in self._queues.values()), default=now)
            wanted = next(iter(self._wanted.values()), now)
            if self._join:  # It may last as long as the others go on training.
                wanted = min(wanted, max(self._join.submitted_at, self._matched_at))
        age = now - min(submitted, wanted)
        if age < self._first_warning:
            self._warning_after = self._first_warning
        elif age >= self._warning_after:
            self._warning_after *= 2
            flags |= Flag.STALLED
        if now - wanted >= self._timeout:
            flags |= Flag.EXPIRED
        return pending, flags

    def _judge(self, census: Census, barred: list[Key]) -> dict[Key, Error]:
        """The requests that must fail. Each waits for all ranks, to keep the queues in step."""
        errors: dict[Key, Error] = {}
        if joined := [self.members[rank] for rank in census.ranks_with(Flag.JOINED)]:
            message = f"{name_ranks(joined)} called hvd.join(), after which only allreduce can run"
            errors = {key: reports.failure(message, joined) for key in barred}
        for key, signatures in census.requests.items():
            if len(set(signatures.values())) > 1 and not census.missing(key):
                errors[key] = reports.mismatch(census, key, self.members)
        return errors

    def _run(
        self, pending: dict[Entry, Request], ready: list[Entry], errors: dict[Key, Error]
    ) -> None:
        failed = {request: errors[key] for (key, _), request in pending.items() if key in errors}
        requests = []
        for entry in ready:
            key, signature = entry
            if key not in errors:
                requests.append(pending.get(entry) or self._executor.stand_in(signature))
                requests[-1].serial = self._matched
                self._matched += 1
        with self._lock:
            self._running = [*requests, *failed]
            self._dequeue(self._running)
        for request, error in failed.items():
            self._finish([request], error)
        self._executor.run(requests, self._finish)
        self._running = []
        self._matched_at = time.monotonic()

    def _dequeue(self, requests: list[Request]) -> None:
        touched = set()
        for request in requests:
            if request.is_queued:
                request.is_queued = False
                self._queued_bytes -= request.nbytes
                self._wanted.pop(request, None)
                touched.add((request.signature.call.kind, request.name))
        for which in touched:
            if rest := [request for request in self._queues[which] if request.is_queued]:
                self._queues[which] = rest
            else:
                del self._queues[which]

    def _finish(self, requests: Iterable[Request], error: Error | None = None) -> None:
        callbacks = []
        with self._lock:
            for request in requests:
                request.error = error
                request.is_queued = False
                request.is_done = True
                if request.on_done:
                    callbacks.append(request.on_done)
            self._has_results.notify_all()
        for callback in callbacks:
            callback()

    def _end_join(self) -> None:
        last = np.array([self._joined_in * self._comm.size + self.rank], np.int64)
        self._comm.all_reduce(last, "max")
        with self._lock:
            request, self._join = self._join, None
        assert request
        self._joined_in = 0
        request.outputs = [np.array(last[0] % self._comm.size, np.int32)]
        self._finish([request])

    def _conclude(self, census: Census, agreed: int, has_moved: bool) -> Error | None:
        if agreed & Flag.LEAVING:
            return reports.departure(census, self.members)
        if agreed & Flag.EXPIRED and not has_moved:  # Or what was late may just have come.
            return reports.stall(census, self.members, self._timeout)
        is_stuck = not has_moved or any(map(census.missing, census.requests))
        if is_stuck and census.ranks_with(Flag.STALLED)[:1] == [self.rank]:
            stall = reports.stall(census, self.members, self._warning_after / 2)
            print(f"ACCL warning: Horovod is still waiting: {stall}", file=sys.stderr, flush=True)
        return None


def _about(request: Request, cause: Error) -> Error:
    error = reports.failure(f"{request}: {cause}", cause.ranks)
    error.__cause__ = cause.__cause__
    return error
