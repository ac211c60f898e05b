"""Gives each run processes of its own, forked from one that has imported torch and transformers.

A backend reads its environment once in a process, and may crash or hang. Forking isolates it
without paying for the imports again, which can take longer than the steps.
"""

import ctypes
import functools
import os
import sys
from datetime import timedelta
from pathlib import Path

from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from accl._spawn import ranks
from accl._spawn.processes import Command, Send, supervise
from accl.bench.libraries.torch_distributed import launcher_store
from accl.bench.train.options import Options
from accl.bench.train.rank import Rank
from accl.bench.train.runs import Run
from accl.errors import Error
from accl.launcher import Launch

CUDA_ERROR_NOT_INITIALIZED = 3

StoreAddress = Path | tuple[str, int]  # Its file, or its host and port.


class Runner:
    def __init__(self, options: Options, scratch: Path):
        self.options = options
        self.scratch = scratch
        self.started = 0
        self.store = launcher_store(options.launch) if options.launch else None

    def execute(self, run: Run, on_record: Send) -> None:
        options, store, address = self.options, self.store, self.rendezvous()
        prefix = f"accl-bench-train/{self.started}"
        rank = functools.partial(_run_rank, options, run, address, prefix)
        program = (
            ranks.as_program(rank, options.netns, self.scratch)
            if _cuda_has_started()
            else ranks.as_fork(rank, options.netns)
        )
        # Under a launcher, a failure is posted at this key, so that no rank waits on.
        key = f"{prefix}/failed"
        run.failure = supervise(
            [Command(program, environment) for environment in self._environments(run)],
            on_record,
            options.timeout,
            first=options.launch.rank if options.launch else 0,
            elsewhere=lambda: store.get(key).decode() if store and store.check([key]) else None,
        )
        if store and run.failure:
            store.set(key, run.failure)

    def rendezvous(self) -> StoreAddress:
        """Waits for the launcher's other ranks. Returns the store of the next run's ranks."""
        self.started += 1
        launch, store = self.options.launch, self.store
        if not (launch and store):
            return self.scratch / f"store{self.started}"
        keys = [f"accl-bench-train/ready/{self.started}/{rank}" for rank in range(launch.size)]
        store.set(keys[launch.rank], "")
        store.wait(keys, timedelta(seconds=2 * self.options.timeout + 60))
        # Rank 0 may hold the store, and must outlast the others' use of it.
        if launch.rank:
            store.set(f"{keys[launch.rank]}/left", "")
        elif others := [f"{key}/left" for key in keys[1:]]:
            store.wait(others)
        while isinstance(store, PrefixStore):
            store = store.underlying_store
        assert isinstance(store, TCPStore)
        return store.host, store.port

    def _environments(self, run: Run) -> list[dict[str, str]]:
        """One for each child that this process starts."""
        options, common = self.options, dict(os.environ)
        if not (options.launch.host if options.launch else options.netns):
            common = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | common
        if options.launch:
            return [common | run.setting]
        environments = ranks.local_environments(common, options.ranks, options.netns)
        if options.netns and run.backend == "nccl":
            for own, host in zip(environments, options.hosts, strict=True):
                own["NCCL_HOSTID"] = options.netns[host]
                own["NCCL_SOCKET_IFNAME"] = "=" + own["GLOO_SOCKET_IFNAME"]
        return [own | run.setting for own in environments]


def _run_rank(
    options: Options, run: Run, address: StoreAddress, prefix: str, launch: Launch, send: Send
) -> None:
    store: Store = FileStore(str(address), -1) if isinstance(address, Path) else TCPStore(*address)
    store.set_timeout(timedelta(seconds=options.timeout))
    try:
        Rank(options, run, launch, PrefixStore(prefix, store), send).train()
    except Error as error:
        sys.exit(f"accl bench train: rank {launch.rank}: {error}")


def _cuda_has_started() -> bool:
    """If an import has started the driver, a forked child cannot use it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_ERROR_NOT_INITIALIZED)
