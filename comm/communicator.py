"""Starting, dividing and ending groups. The calls that move data are in C++, for speed."""

import atexit
import functools
import itertools
import os
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

from accl import _core, _leaving, _start_up, launcher, metrics
from accl.errors import Error, InvalidArgumentError
from accl.objects import ObjectCalls
from accl.tuning import Tunable

if TYPE_CHECKING:
    from typing_extensions import Self

_open: "weakref.WeakSet[Communicator]" = weakref.WeakSet()
_groups_from_env = itertools.count()


def unique_id() -> bytes:
    """Starts the rendezvous for one group. Call it on rank 0, and hand the id to every rank."""
    return _core.create_id()


def id_at(address: str) -> bytes:
    """An id for "HOST:PORT" on rank 0's host, which every rank can make alone.

    It serves any number of groups or grows, one after another. It is no secret: set ACCL_SECRET.
    """
    if not isinstance(address, str):
        raise InvalidArgumentError(f'the address must be "HOST:PORT", not {address!r}')
    return _core.id_at(address)


def _machine() -> str:
    from accl.topo import core_setting  # Not at the top, so that `import accl` stays quick.

    return core_setting()


class Communicator(ObjectCalls, Tunable):
    """One rank's handle on a group of ranks.

    `name` names the group in errors. `timeout` is how many seconds start-up or a call may go
    without progress; the default is 600, and ACCL_TIMEOUT overrides both.

    A failed CUDA call keeps its stream blocked until `abort`, `shrink` or `close`, so that no later
    kernel reads its output. With `hold_streams=False` the stream goes on at once, and the program
    must check each call before it uses the result.
    """

    def __init__(
        self,
        id: bytes,
        rank: int,
        size: int,
        *,
        name: str = "world",
        timeout: float | None = None,
        hold_streams: bool = True,
    ) -> None:
        """Joins the group that `id` was made for, and blocks until all `size` ranks have."""
        try:
            machine = _machine()
        except Error as error:
            _start_up.decline(id, rank, size, error, timeout)
            raise
        joined = _core.join(id, rank, size, name, timeout, hold_streams, machine)
        self._adopt(joined, timeout, hold_streams)

    @classmethod
    def from_mpi(
        cls,
        comm: Any,
        *,
        name: str = "world",
        timeout: float | None = None,
        hold_streams: bool = True,
    ) -> "Self":
        """A group of the ranks of an mpi4py communicator, used for a gather and a broadcast."""
        if comm.Is_inter():
            raise InvalidArgumentError("from_mpi needs an intracommunicator; call Merge() first")
        message: bytes | Error = b""
        with _start_up.beacon() as beacon:
            beacons = comm.gather(beacon, root=0)
            if comm.Get_rank() == 0:
                try:
                    is_one_host = all(map(_start_up.is_nearby, beacons))
                    message = _core.create_local_id(False) if is_one_host else unique_id()
                except Error as error:
                    message = error  # The others are waiting in the broadcast.
            message = comm.bcast(message, root=0)
        if isinstance(message, Error):
            raise message
        return cls(
            message,
            comm.Get_rank(),
            comm.Get_size(),
            name=name,
            timeout=timeout,
            hold_streams=hold_streams,
        )

    @classmethod
    def from_env(
        cls, *, name: str = "world", timeout: float | None = None, hold_streams: bool = True
    ) -> "Self":
        """A group of all the ranks that torchrun, mpirun or srun started.

        Every rank's nth call joins the same group.
        """
        number = next(_groups_from_env)
        launch = launcher.detect()
        if launch is None:
            raise InvalidArgumentError(
                "found no launcher: start this program with torchrun, mpirun or srun, "
                "or set RANK and WORLD_SIZE"
            )
        if launch.local_size != launch.size and not launch.host:
            raise InvalidArgumentError(
                f"the job spans hosts, and {launch.name} does not say where rank 0 is: "
                "set MASTER_ADDR, or use Communicator.from_mpi"
            )
        id = _core.derive_id(f"{launch.job}/{number}", launch.host, launch.port)
        return cls(
            id, launch.rank, launch.size, name=name, timeout=timeout, hold_streams=hold_streams
        )

    @classmethod
    def join(
        cls,
        id: bytes,
        *,
        rank: int | None = None,
        wait: float | None = None,
        name: str | None = None,
        timeout: float | None = None,
        hold_streams: bool = True,
    ) -> "Self":
        """Blocks until a group has admitted this process by `grow` with the same id.

        Newcomers follow the members in the order in which they came, unless they ask for a `rank`.
        It gives up after `wait` seconds, by default the timeout.
        """
        name = "" if name is None else name
        joined = _core.join_as_newcomer(id, rank, wait, name, timeout, hold_streams, _machine())
        group = cls.__new__(cls)
        group._adopt(joined, timeout, hold_streams)
        return group

    def split(
        self,
        color: int | None,
        key: int = 0,
        *,
        name: str | None = None,
        timeout: float | None = None,
    ) -> "Self | None":
        """A collective. Ranks with the same `color` form a group, ordered by `key`, then by rank.

        A rank whose color is None or negative joins none.
        """
        timeout = self._timeout if timeout is None else timeout
        name = f"{self.name}/{color}" if name is None else name
        joined = self._split(color, key, name, timeout, self._hold_streams, _machine())
        return None if joined is None else self._child(joined, timeout)

    def split_by_host(
        self, key: int = 0, *, name: str | None = None, timeout: float | None = None
    ) -> "Self":
        """A collective. The ranks of each host form a group, ordered as by `split`."""
        host = self.hosts[self.rank]
        name = f"{self.name}/host{host}" if name is None else name
        return cast("Self", self.split(host, key, name=name, timeout=timeout))

    def shrink(
        self,
        exclude: Iterable[int] | None = None,
        *,
        min_size: int | None = None,
        patience: float | None = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> "Self":
        """A collective of the ranks that stay, which keep their order. It works after a failure.

        With `exclude`, exactly those ranks are left out, and they make no call. Without it, this
        group is aborted and whoever is lost is left out: ranks that have died, and those that give
        no answer for `patience` seconds (default 5). A majority must remain, or else `min_size`.

        All get the same group, whose `parent_ranks` says who stayed. A rank that the survivors of
        a failure have left out gets AbortedError. Close this group afterwards.
        """
        timeout = self._timeout if timeout is None else timeout
        name = f"{self.name}/shrunk" if name is None else name
        joined = self._shrink(
            exclude, min_size, patience, name, timeout, self._hold_streams, _machine()
        )
        return self._child(joined, timeout)

    def grow(
        self,
        count: int,
        id: bytes | None = None,
        *,
        wait: float | None = None,
        patience: float | None = None,
        name: str | None = None,
        timeout: float | None = None,
    ) -> "Self":
        """A collective. Makes a group of these ranks and `count` newcomers that call `join(id)`.

        Members keep their ranks, and this group stays usable. Only one member needs the id, which a
        grow that succeeds uses up. Newcomers have `wait` seconds to come, by default the timeout,
        and may then be silent for `patience` seconds (default 5). If too few come, or one is lost,
        all members get the same error, and this group is still sound.
        """
        timeout = self._timeout if timeout is None else timeout
        name = "" if name is None else name
        joined = self._grow(
            count, id, wait, patience, name, timeout, self._hold_streams, _machine()
        )
        return self._child(joined, timeout)

    def count_newcomers(self, id: bytes | None = None, *, timeout: float | None = None) -> int:
        """A collective. How many newcomers are waiting in `join(id)`. One member needs the id."""
        return self._count_newcomers(id, timeout)

    @property
    def parent_ranks(self) -> tuple[int, ...]:
        """For each rank, its rank in the group that this one was shrunk, split or grown from.

        Newcomers come after these.
        """
        return self._parent_ranks

    def register(self, array: Any) -> None:
        """Lets other ranks' kernels use a contiguous CUDA array, or any part of it, in place.

        It is local. Large all_reduce, all_gather and reduce_scatter calls then skip their copies
        if every rank has registered its arrays. The array is kept until `deregister` or `close`.
        """
        from accl._layout import layout_of

        try:
            layout = layout_of(array, 0)
            if not layout.is_contiguous():
                raise InvalidArgumentError("is not contiguous")
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"the array to register {error}") from None
        if id(array) not in self._registered:
            number = self._register(layout.address, layout.count * layout.itemsize, layout.device)
            self._registered[id(array)] = (number, (array, layout))

    def deregister(self, array: Any) -> None:
        """Waits for pending calls, and lets go of an array that `register` was given."""
        if id(array) not in self._registered:
            raise InvalidArgumentError("the array is not registered")
        self._deregister(self._registered[id(array)][0])
        del self._registered[id(array)]

    def close(self) -> None:
        """Finishes this rank's collectives and sends, cancels its host receives, and leaves.

        It then raises the error of a failed call, if the program has not been given it. While an
        exception is being handled, pending calls are aborted if they stand still for a second.
        """
        self._leave(False, _leaving.current_failure())

    def _child(self, joined: _core.Joined, timeout: float | None) -> "Self":
        group = type(self).__new__(type(self))
        group._adopt(joined, timeout, self._hold_streams)
        return group

    def _adopt(self, joined: _core.Joined, timeout: float | None, hold_streams: bool) -> None:
        self._parent_ranks = joined.parent_ranks
        super().__init__(joined)
        self._timeout = timeout
        self._hold_streams = hold_streams
        self._registered: dict[int, tuple[int, object]] = {}
        _open.add(self)
        metrics.serve_if_asked()

    def _leave(self, at_exit: bool, failure: str) -> None:
        try:
            self._close(at_exit, failure)
        finally:
            self._registered.clear()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(False, _leaving.describe_failure(error))

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ""
        return f"<accl.Communicator {self.name!r}: rank {self.rank} of {self.size}{state}>"


@atexit.register
def _close_all() -> None:
    """Leaves while Python and CUDA still work, so that peers get what this rank owes them."""
    _leaving.close_at_exit([functools.partial(one._leave, True) for one in _open])


os.register_at_fork(after_in_child=_open.clear)
