"""Calls that return what they receive: Python objects, which travel as pickles, and new arrays."""

import functools
import math
import operator
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, overload

from accl import _core
from accl._ranks import check_alike
from accl.errors import InvalidArgumentError, MismatchError
from accl.transfers import Status

if TYPE_CHECKING:  # `import accl` stays quick without NumPy.
    import numpy.typing as npt

Op = str | Callable[[Any, Any], Any]


def _extreme(ufunc: str, of_objects: Callable[..., Any], one: Any, other: Any) -> Any:
    np: Any = sys.modules.get("numpy")
    if np and (isinstance(one, np.ndarray) or isinstance(other, np.ndarray)):
        return getattr(np, ufunc)(one, other)
    # A NaN wins, as in arrays. Python keeps the first of two that are not ordered.
    is_nan = isinstance(other, (float, np.generic) if np else float) and other != other
    return other if is_nan else of_objects(one, other)


_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": functools.partial(_extreme, "minimum", min),
    "max": functools.partial(_extreme, "maximum", max),
    "avg": operator.add,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}


class ObjectCalls(_core.Group):
    """The part of Communicator that is mpi4py's lowercase calls. The collectives all block."""

    def broadcast_object(
        self, value: Any = None, root: int = 0, *, timeout: float | None = None
    ) -> Any:
        """Returns the root's value on every rank."""
        return self._trade("broadcast", lambda at: [value] * (at == self.rank), root, timeout)[0]

    def gather_object(
        self, value: Any, root: int = 0, *, timeout: float | None = None
    ) -> list[Any] | None:
        """Returns every rank's value on the root, and None on the others."""
        return self._trade("gather", lambda _: [value], root, timeout) or None

    def all_gather_object(self, value: Any, *, timeout: float | None = None) -> list[Any]:
        """Returns every rank's value."""
        return self._trade("all_gather", lambda _: [value], 0, timeout)

    def scatter_object(
        self, values: Iterable[Any] | None = None, root: int = 0, *, timeout: float | None = None
    ) -> Any:
        """Returns the root's values[r] on rank r."""

        def select(at: int) -> list[Any]:
            return self._one_for_each(values) if at == self.rank else []

        return self._trade("scatter", select, root, timeout)[0]

    def all_to_all_object(
        self, values: Iterable[Any], *, timeout: float | None = None
    ) -> list[Any]:
        """Returns every rank's values[r] on rank r."""
        return self._trade("all_to_all", lambda _: self._one_for_each(values), 0, timeout)

    def all_reduce_object(self, value: Any, op: Op = "sum", *, timeout: float | None = None) -> Any:
        """Combines the ranks' values in order. `op` may be a function of two of them."""
        return self._reduce("all_reduce", value, op, 0, timeout)

    def reduce_object(
        self, value: Any, root: int = 0, op: Op = "sum", *, timeout: float | None = None
    ) -> Any:
        """The same on the root, and None on the others."""
        return self._reduce("reduce", value, op, root, timeout)

    def scan_object(self, value: Any, op: Op = "sum", *, timeout: float | None = None) -> Any:
        """Combines the values of ranks 0 to this one."""
        return self._reduce("scan", value, op, 0, timeout)

    def exscan_object(self, value: Any, op: Op = "sum", *, timeout: float | None = None) -> Any:
        """Combines the values of the ranks before this one. Returns None on rank 0."""
        return self._reduce("exscan", value, op, 0, timeout)

    @overload
    def send_object(
        self,
        value: Any,
        peer: int,
        tag: int = 0,
        *,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> _core.Work: ...
    @overload
    def send_object(
        self,
        value: Any,
        peer: int,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> None: ...
    def send_object(
        self,
        value: Any,
        peer: int,
        tag: int = 0,
        *,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Sends the value as it is now, so it may change while an async call is pending."""
        return self._send_pickle(_dump(value), peer, tag, async_op=async_op, timeout=timeout)

    def recv_object(
        self,
        peer: int | None = None,
        tag: int | None = None,
        *,
        status: Status | None = None,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Returns a value from send_object, or with `async_op` a Work whose result it is."""
        wanted = ("uint8", _core.OBJECT_FORMAT, 1, _load)
        return self._recv_new(peer, tag, *wanted, status, async_op=async_op, timeout=timeout)

    def sendrecv_object(
        self,
        value: Any,
        peer: int,
        tag: int = 0,
        source: int | None = None,
        source_tag: int | None = None,
        *,
        status: Status | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Sends to `peer` while it receives from `source`, so that a ring cannot deadlock."""
        sending = self.send_object(value, peer, tag, async_op=True, timeout=timeout)
        received = self.recv_object(source, source_tag, status=status, timeout=timeout)
        sending.wait()
        return received

    def recv_array(
        self,
        peer: int | None = None,
        tag: int | None = None,
        *,
        dtype: "npt.DTypeLike | None" = None,
        status: Status | None = None,
        async_op: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Returns a host message of any length from `send`, as a new, flat NumPy array.

        Without `dtype` it takes numbers of any type. With `async_op` it returns a Work.
        """
        from accl._layout import describe_new_array

        wanted = describe_new_array(dtype)
        return self._recv_new(peer, tag, *wanted, status, async_op=async_op, timeout=timeout)

    def _trade(
        self, collective: str, select: Callable[[int], list[Any]], root: int, timeout: float | None
    ) -> list[Any]:
        """`select(root)` gives the values to send. The other ranks are told if it raises."""
        pickles = self._exchange(collective, lambda at: list(map(_dump, select(at))), root, timeout)
        return list(map(pickle.loads, pickles))

    def _one_for_each(self, values: Iterable[Any] | None) -> list[Any]:
        if not isinstance(values, Iterable):
            raise InvalidArgumentError(f"values must be a list, not {values!r}")
        if len(listed := list(values)) != self.size:
            raise InvalidArgumentError(f"there are {len(listed)} values for {self.size} ranks")
        return listed

    def _reduce(
        self, name: str, value: Any, op: Op, root: int, timeout: float | None, flaw: str = ""
    ) -> Any:
        """Each rank that wants a result gets the values, and so needs no function to be sent."""

        def select(_: int) -> list[Any]:
            if flaw:
                raise InvalidArgumentError(flaw)
            if not callable(op) and not (isinstance(op, str) and op in _OPS):
                names = ", ".join(_OPS)
                raise InvalidArgumentError(f"op must be a function or one of {names}, not {op!r}")
            return [(f"{name} with {'a function' if callable(op) else f'op {op}'}", value)]

        entries = self._trade("gather" if name == "reduce" else "all_gather", select, root, timeout)
        count = {"scan": self.rank + 1, "exscan": self.rank}.get(name, len(entries))
        if entries:
            self._check_alike(name, entries)
        if count == 0:
            return None
        values = [theirs for _, theirs in entries[:count]]
        if op == "avg":
            return _mean(values)
        return functools.reduce(op if callable(op) else _OPS[op], values)

    def _check_alike(self, name: str, entries: list[Any]) -> None:
        calls = [
            entry[0] if type(entry) is tuple and len(entry) == 2 and type(entry[0]) is str else None
            for entry in entries
        ]
        try:
            deeds = [f"called {call or 'another collective'}" for call in calls]
            check_alike(deeds, self.global_ranks)
        except MismatchError as error:
            error.args = (f'{name} in group "{self.name}": {error}',)
            self.abort(str(error))  # The others of a reduce have not seen it.
            raise

    def _reduce_scalar(
        self, name: str, array: Any, op: Op, timeout: float | None, root: int = 0, **rest: Any
    ) -> Any:
        """Where all_reduce, reduce, scan and exscan go with a scalar. Only reduce has an `out`."""
        out = rest.pop("out")
        given = [key for key, value in rest.items() if value is not None and value is not False]
        flaw = f"{given[0]} goes only with an array, not with a scalar" if given else ""
        if out is not None and root == self.rank and math.prod(getattr(out, "shape", [0])) != 1:
            flaw = "out must be an array of one element, since the input is a scalar"
        result = self._reduce(name, array, op, root, timeout, flaw)
        if out is None or result is None:
            return result
        out[...] = result
        return None


def _mean(values: list[Any]) -> Any:
    """The sum of narrow NumPy numbers may not fit their type, although their mean does."""
    np: Any = sys.modules.get("numpy")
    if not np or not all(isinstance(value, np.generic | np.ndarray) for value in values):
        return functools.reduce(operator.add, values) / len(values)
    result_type = (values[0] / len(values)).dtype
    wide = np.promote_types(result_type, np.float64)
    total = functools.reduce(operator.add, (value.astype(wide) for value in values))
    return (total / len(values)).astype(result_type)


def _dump(value: Any) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidArgumentError(f"the value cannot be pickled: {error}") from error


def _load(_: Status, data: Any) -> Any:
    return pickle.loads(data)
