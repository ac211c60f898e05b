from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from accl.monitor import Stats
from accl.transfers import Recv, Send, Status

# A NumPy, CuPy or torch array, a DLPack tensor, or a buffer. They have no common type.
_Array: TypeAlias = Any
_Blocks: TypeAlias = _Array | Sequence[_Array]
_Op: TypeAlias = str
_Splits: TypeAlias = Iterable[int] | None

class ErrorFeedback:
    def __init__(self, count: int) -> None: ...
    @property
    def values(self) -> NDArray[np.float32]: ...
    def _core_handle(self) -> Any: ...

class _Options(TypedDict, total=False):
    stream: Any
    timeout: float | None

class _ReduceOptions(_Options, total=False):
    factor: float | None

class _CompressibleOptions(_ReduceOptions, total=False):
    compression: str | None
    feedback: ErrorFeedback | None

class _SplitOptions(_Options, total=False):
    splits: _Splits

class _RootedOptions(_SplitOptions, total=False):
    even: bool

class _ScatterOptions(_CompressibleOptions, _SplitOptions, total=False): ...

class _BatchOptions(_Options, total=False):
    status: Status | None

class _ReceiveOptions(_BatchOptions, total=False):
    partial: bool

VERSION: str
DTYPES: frozenset[str]
OBJECT_FORMAT: int
FORMATS: int
LATENCY_BUCKETS: int
PROFILE_VERSION: int
MOST_PROFILE_BYTES: int

class BuildInfo:
    version: str
    compiler: str
    cuda_toolkit: str
    cuda_architectures: str
    simd: str

class SettingInfo:
    name: str
    values: str
    default: str
    help: str
    value: str

class Joined:
    @property
    def parent_ranks(self) -> tuple[int, ...]: ...

class Work:
    @property
    def source(self) -> int | None: ...
    @property
    def status(self) -> Status | None: ...
    @property
    def cancelled(self) -> bool: ...
    def done(self) -> bool: ...
    def result(self) -> Any: ...
    def cancel(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...

class Group:
    def __init__(self, joined: Joined, /) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def global_ranks(self) -> tuple[int, ...]: ...
    @property
    def closed(self) -> bool: ...
    @property
    def hosts(self) -> tuple[int, ...]: ...
    @overload
    def all_reduce(
        self,
        array: _Array,
        op: _Op = "sum",
        out: _Array = None,
        *,
        async_op: Literal[True],
        **options: Unpack[_CompressibleOptions],
    ) -> Work: ...
    @overload
    def all_reduce(
        self,
        array: _Array,
        op: _Op = "sum",
        out: _Array = None,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_CompressibleOptions],
    ) -> Any: ...
    @overload
    def all_gather(
        self,
        array: _Array,
        out: _Blocks,
        *,
        async_op: Literal[True],
        **options: Unpack[_SplitOptions],
    ) -> Work: ...
    @overload
    def all_gather(
        self,
        array: _Array,
        out: _Blocks,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_SplitOptions],
    ) -> None: ...
    @overload
    def reduce_scatter(
        self,
        array: _Blocks,
        out: _Array,
        op: _Op = "sum",
        *,
        async_op: Literal[True],
        **options: Unpack[_ScatterOptions],
    ) -> Work: ...
    @overload
    def reduce_scatter(
        self,
        array: _Blocks,
        out: _Array,
        op: _Op = "sum",
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_ScatterOptions],
    ) -> None: ...
    @overload
    def broadcast(
        self, array: _Array, root: int = 0, *, async_op: Literal[True], **options: Unpack[_Options]
    ) -> Work: ...
    @overload
    def broadcast(
        self,
        array: _Array,
        root: int = 0,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def reduce(
        self,
        array: _Array,
        root: int = 0,
        op: _Op = "sum",
        out: _Array = None,
        *,
        async_op: Literal[True],
        **options: Unpack[_ReduceOptions],
    ) -> Work: ...
    @overload
    def reduce(
        self,
        array: _Array,
        root: int = 0,
        op: _Op = "sum",
        out: _Array = None,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_ReduceOptions],
    ) -> Any: ...
    @overload
    def gather(
        self,
        array: _Array,
        out: _Blocks = None,
        root: int = 0,
        *,
        async_op: Literal[True],
        **options: Unpack[_RootedOptions],
    ) -> Work: ...
    @overload
    def gather(
        self,
        array: _Array,
        out: _Blocks = None,
        root: int = 0,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_RootedOptions],
    ) -> None: ...
    @overload
    def scatter(
        self,
        array: _Blocks,
        out: _Array,
        root: int = 0,
        *,
        async_op: Literal[True],
        **options: Unpack[_RootedOptions],
    ) -> Work: ...
    @overload
    def scatter(
        self,
        array: _Blocks,
        out: _Array,
        root: int = 0,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_RootedOptions],
    ) -> None: ...
    @overload
    def all_to_all(
        self,
        array: _Blocks,
        out: _Blocks = None,
        splits: _Splits = None,
        out_splits: _Splits = None,
        *,
        async_op: Literal[True],
        **options: Unpack[_Options],
    ) -> Work: ...
    @overload
    def all_to_all(
        self,
        array: _Blocks,
        out: _Blocks = None,
        splits: _Splits = None,
        out_splits: _Splits = None,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def all_to_all_counted(
        self,
        array: _Array,
        out: _Array,
        counts: _Array,
        out_counts: _Array,
        *,
        async_op: Literal[True],
        **options: Unpack[_Options],
    ) -> Work: ...
    @overload
    def all_to_all_counted(
        self,
        array: _Array,
        out: _Array,
        counts: _Array,
        out_counts: _Array,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True], **options: Unpack[_Options]) -> Work: ...
    @overload
    def barrier(self, *, async_op: Literal[False] = False, **options: Unpack[_Options]) -> None: ...
    @overload
    def send(
        self,
        array: _Array,
        peer: int,
        tag: int = 0,
        *,
        async_op: Literal[True],
        **options: Unpack[_Options],
    ) -> Work: ...
    @overload
    def send(
        self,
        array: _Array,
        peer: int,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_Options],
    ) -> None: ...
    @overload
    def recv(
        self,
        array: _Array,
        peer: int | None = None,
        tag: int | None = 0,
        *,
        async_op: Literal[True],
        **options: Unpack[_ReceiveOptions],
    ) -> Work: ...
    @overload
    def recv(
        self,
        array: _Array,
        peer: int | None = None,
        tag: int | None = 0,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_ReceiveOptions],
    ) -> int | None: ...
    @overload
    def batch(
        self,
        transfers: Iterable[Send | Recv],
        *,
        async_op: Literal[True],
        **options: Unpack[_BatchOptions],
    ) -> Work: ...
    @overload
    def batch(
        self,
        transfers: Iterable[Send | Recv],
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_BatchOptions],
    ) -> int | None: ...
    def scan(
        self, array: _Array, op: _Op = "sum", out: _Array = None, *, timeout: float | None = None
    ) -> Any: ...
    def exscan(
        self, array: _Array, op: _Op = "sum", out: _Array = None, *, timeout: float | None = None
    ) -> Any: ...
    @overload
    def probe(
        self,
        peer: int | None = None,
        tag: int | None = None,
        *,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work: ...
    @overload
    def probe(
        self,
        peer: int | None = None,
        tag: int | None = None,
        *,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> Status: ...
    def iprobe(self, peer: int | None = None, tag: int | None = None) -> Status | None: ...
    def _send_pickle(
        self, array: bytes, peer: int, tag: int, *, async_op: bool, timeout: float | None
    ) -> Work | None: ...
    def _recv_new(
        self,
        peer: int | None,
        tag: int | None,
        dtype: str | None,
        format: int,
        item_bytes: int,
        decode: Callable[..., Any],
        status: Status | None,
        *,
        async_op: bool,
        timeout: float | None,
    ) -> Any: ...
    def _exchange(
        self,
        collective: str,
        pack: Callable[[int], list[bytes]],
        root: int,
        timeout: float | None,
        /,
    ) -> list[bytes]: ...
    def synchronize(self) -> None: ...
    def abort(self, reason: str = "") -> None: ...
    def _close(self, at_exit: bool, failure: str, /) -> None: ...
    def _count_newcomers(self, id: bytes | None, timeout: float | None, /) -> int: ...
    def _grow(
        self,
        count: int,
        id: bytes | None,
        wait: float | None,
        patience: float | None,
        name: str,
        timeout: float | None,
        hold_streams: bool,
        machine: str,
        /,
    ) -> Joined: ...
    def _shrink(
        self,
        exclude: Iterable[int] | None,
        min_size: int | None,
        patience: float | None,
        name: str,
        timeout: float | None,
        hold_streams: bool,
        machine: str,
        /,
    ) -> Joined: ...
    def _split(
        self,
        color: int | None,
        key: int,
        name: str,
        timeout: float | None,
        hold_streams: bool,
        machine: str,
        /,
    ) -> Joined | None: ...
    def _register(self, address: int, bytes: int, device: int, /) -> int: ...
    def _deregister(self, id: int, /) -> None: ...
    def attach_device(self, device: int | None) -> None: ...

def wait_all(works: Iterable[Work | None], timeout: float | None = None) -> bool: ...
def wait_any(works: Iterable[Work | None], timeout: float | None = None) -> int | None: ...
def join(
    id: bytes,
    rank: int,
    size: int,
    name: str,
    timeout: float | None,
    hold_streams: bool,
    machine: str,
    /,
) -> Joined: ...
def join_as_newcomer(
    id: bytes,
    rank: int | None,
    wait: float | None,
    name: str,
    timeout: float | None,
    hold_streams: bool,
    machine: str,
    /,
) -> Joined: ...
def id_at(address: str, /) -> bytes: ...
def explain(
    collective: str,
    block_bytes: int,
    dtype: str,
    machine: str,
    ranks_per_host: int,
    hosts: int,
    on_device: bool,
    *,
    compression: str | None = None,
    network: float = 0,
    memory: float = 0,
    pcie: float = 0,
    lane: float = 0,
    gpu: float = 0,
    cache: float = 0,
    cache_bytes: float = 0,
    socket: float = 0,
    conversion: float = 0,
    call_seconds: float = 0,
    check: bool = False,
) -> dict[str, Any]: ...
def footprint(
    collective: str,
    block_bytes: int,
    dtype: str,
    machine: str,
    ranks_per_host: int,
    hosts: int,
    on_device: bool,
) -> dict[str, int]: ...
def candidates(
    group: object, collective: str, nbytes: int, cuda: bool, dtype: str, op: _Op, /
) -> list[dict[str, Any]]: ...
def rules(group: object, /) -> list[dict[str, Any]]: ...
def set_rules(group: object, rules: Iterable[object], /) -> None: ...
def cluster_shape(group: object, device: int | None, /) -> dict[str, str]: ...
def parse_profile(data: bytes, /) -> list[tuple[dict[str, str], list[dict[str, Any]]]]: ...
def profile_path() -> bytes: ...
def check_ctrl_c() -> None: ...
def fail_at_exit() -> None: ...
def create_id() -> bytes: ...
def create_local_id(for_gloo: bool, /) -> bytes: ...
def as_another_ranks(id: bytes, /) -> bytes: ...
def open_to_network(id: bytes, /) -> bytes: ...
def decline(id: bytes, rank: int, size: int, reason: bytes, timeout: float | None, /) -> None: ...
def derive_id(job: str, host: str, port: int, /) -> bytes: ...
def read_dlpack(
    capsule: object, /
) -> tuple[int, int, int, tuple[int, ...], tuple[int, ...] | None, bool]: ...
def reduce_local(
    arrays: Iterable[_Array], out: _Array, op: _Op = "sum", *, factor: float | None = None
) -> None: ...
def stats() -> Stats: ...
def dump() -> list[tuple[bytes, bytes]]: ...
def records() -> list[bytes]: ...
def record_call_sites(
    start: bytes, standard_library: bytes, plumbing: Iterable[bytes], /
) -> None: ...
def set_main_thread(ident: int, /) -> None: ...
def build_info() -> BuildInfo: ...
def setting(name: str) -> str: ...
def list_settings() -> list[SettingInfo]: ...
def host_info() -> dict[str, Any]: ...
def check_peer_access(
    id: bytes, rank: int, size: int, device: int, timeout: float, /
) -> list[int]: ...
