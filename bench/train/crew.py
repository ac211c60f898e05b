"""Gives each run processes of its own, forked from one that has imported torch and transformers.

A backend reads its environment once in a process, and may crash or hang. Forking isolates it
without paying for the imports again, which can take longer than the steps.
"""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from accl._spawn import netns
from accl._spawn.processes import TIMEOUT_HINT, Record, end_with_parent, fate
from accl.bench.libraries.torch_distributed import launcher_store
from accl.bench.train.options import Options
from accl.bench.train.rank import Rank
from accl.bench.train.runs import Run
from accl.errors import Error
from accl.launcher import detect

CUDA_ERROR_NOT_INITIALIZED = 3

Meeting = Path | tuple[str, int]  # The store's file, or its host and port.


class Crew:
    def __init__(self, options: Options, scratch: Path):
        self.options = options
        self.scratch = scratch
        self.started = 0
        self.store = launcher_store(options.launch) if options.launch else None
        self.context = (
            multiprocessing.get_context("spawn")
            if _cuda_has_started()
            else multiprocessing.get_context("fork")
        )

    def execute(self, run: Run, on_record: Callable[[Record], None]) -> None:
        meeting = self.meet()
        prefix = f"accl-bench-train/{self.started}"
        reader, writer = self.context.Pipe(duplex=False)
        children: list[BaseProcess] = []
        try:
            for environment in self._environments(run):
                pipe = None if children else writer
                arguments = (self.options, run, environment, meeting, prefix, pipe)
                child = self.context.Process(target=_run_rank, args=arguments)
                child.start()
                children.append(child)
                writer.close()  # Or a record that its writer's death cut short is awaited for ever.
            run.failure = self._follow(children, reader, on_record, f"{prefix}/failed")
        finally:
            for started in children:
                started.kill()
                started.join()
            reader.close()
            writer.close()

    def meet(self) -> Meeting:
        """Waits for the launcher's other ranks. Returns where the next run's ranks meet."""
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
        """What each child that this process starts adds to its environment."""
        options = self.options
        one_host = not (options.launch.host if options.launch else options.netns)
        names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if one_host else ()
        common = {name: "lo" for name in names if name not in os.environ}
        if options.launch:
            return [common | run.setting]
        places = netns.as_torchrun(options.netns, options.hosts, uuid.uuid4().hex)
        if options.netns and run.backend == "nccl":
            for place, host in zip(places, options.hosts, strict=True):
                place["NCCL_HOSTID"] = options.netns[host]
                place["NCCL_SOCKET_IFNAME"] = "=" + place["GLOO_SOCKET_IFNAME"]
        return [common | place | run.setting for place in places]

    def _follow(
        self,
        children: list[BaseProcess],
        reader: Connection,
        on_record: Callable[[Record], None],
        alarm: str,
    ) -> str | None:
        """Under a launcher, a failure is posted at the key `alarm`, so that no rank waits on."""
        launch, store, heard = self.options.launch, self.store, time.monotonic()
        while time.monotonic() - heard < self.options.timeout:
            codes = [child.exitcode for child in children]  # First, or a record could be missed.
            if (record := _receive(reader, 0.1)) is not None:
                on_record(record)
                heard = time.monotonic()
            elif any(codes):
                places = enumerate(codes, launch.rank if launch else 0)
                failure = ", ".join(fate(rank, code) for rank, code in places if code)
                if store:
                    store.set(alarm, failure)
                return failure
            elif None not in codes:
                return None
            elif store and time.monotonic() - heard > 1 and store.check([alarm]):
                return store.get(alarm).decode()
        return f"no progress for {self.options.timeout:g} s{TIMEOUT_HINT}"


def _receive(reader: Connection, seconds: float) -> Record | None:
    try:
        return reader.recv() if reader.poll(seconds) else None
    except (EOFError, OSError):  # The writer has ended.
        time.sleep(seconds)
        return None


def _run_rank(
    options: Options,
    run: Run,
    environment: dict[str, str],
    meeting: Meeting,
    prefix: str,
    pipe: Connection | None,
) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears it, and ends its children.
    end_with_parent()
    gc.freeze()  # Or each collection would walk, and so copy, all that the imports made.
    os.dup2(2, 1)  # Standard output is for the table alone.
    if options.netns:
        netns.forget_real_host(os.environ)
    os.environ.update(environment)
    launch = detect()
    assert launch
    if options.netns:
        netns.enter(options.netns[options.hosts[launch.rank]])
    store: Store = FileStore(str(meeting), -1) if isinstance(meeting, Path) else TCPStore(*meeting)
    store.set_timeout(timedelta(seconds=options.timeout))
    try:
        send = pipe.send if pipe else lambda record: None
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
