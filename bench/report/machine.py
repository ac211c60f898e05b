"""What this machine has for a report to run on, and the emulated hosts that it can make."""

import contextlib
import functools
import importlib.util
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from accl.bench import nccl
from accl.bench.native_runs import ask_driver
from accl.errors import Error, UnsupportedError

TEST_HOSTS = Path(__file__).parents[1] / "test-hosts"


class Machine:
    def __init__(self, nccl_lib: Path | None):
        self.nccl_lib = nccl_lib
        self.cores = len(os.sched_getaffinity(0))
        self.prefix = f"report{os.getpid()}_"
        self.lacks = functools.cache(self._lacks)

    @functools.cached_property
    def gpus(self) -> list[str]:
        with Path(os.devnull).open("wb") as log:  # Having no CUDA driver is no error here.
            return [row["gpu"] for row in ask_driver("gpus", 120, log)]

    def describe(self) -> str:
        model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        text = f"{self.cores} cores of {model[1] if model else platform.machine()}"
        return text + (f", {len(self.gpus)} {self.gpus[0]}" if self.gpus else "")

    @contextlib.contextmanager
    def hosts(self, network: Sequence[str]) -> Iterator[None]:
        """Makes two, named after `prefix`, unless there is no network."""
        if not network:
            yield
            return
        try:
            self._test_hosts("up", "2", *network)
            yield
        finally:
            self._test_hosts("down")

    def _lacks(self, need: str) -> str | None:
        """Why this machine cannot give `need`, or None if it can."""
        match need:
            case "gpu":
                return None if self.gpus else "no GPU was found"
            case "mpi":
                return self.lacks("mpi4py") if shutil.which("mpirun") else "mpirun is not on PATH"
            case "gloo":
                return self.lacks("torch")
            case "nccl" | "namespaces":
                try:
                    self._try(need)
                except Error as error:
                    return str(error)
                return None
            case "uncompressed":
                return None
        return None if importlib.util.find_spec(need) else f"{need} is not installed"

    def _try(self, need: str) -> None:
        if need == "nccl":
            if not self.nccl_lib:
                nccl.in_wheel()
        elif os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
            raise UnsupportedError("making network namespaces needs root, ip and tc")
        else:
            with self.hosts(["1gbit"]):
                pass

    def _test_hosts(self, *words: str) -> None:
        environment = os.environ | {"TEST_HOSTS_PREFIX": self.prefix}
        done = subprocess.run(
            ["bash", TEST_HOSTS, *words], env=environment, capture_output=True, text=True
        )
        if done.returncode:
            cause = done.stderr.strip().partition("\n")[0]
            raise UnsupportedError(f"cannot make network namespaces: {cause}")
