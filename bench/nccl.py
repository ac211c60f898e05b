"""NCCL as a peer: finding it, the settings it is tried in, and what its log must show."""

import gzip
import importlib.util
import math
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

from accl._paths import lib_dir
from accl.bench.collectives import Trial
from accl.bench.elements import BITWISE_OPS, NCCL_ELEMENTS
from accl.bench.options import Options
from accl.bench.results import Run
from accl.errors import InvalidArgumentError

TUNED_SOCKETS = {"NCCL_SOCKET_NTHREADS": "2", "NCCL_NSOCKS_PERTHREAD": "4"}
# All ranks' kernels must fit on a shared GPU at once, or they wait for each other for ever.
CTAS_ON_A_GPU = 128


def make_copies(options: Options, folder: Path) -> list[Path]:
    """A file for each host: a loaded NCCL knows one host, and a file is loaded only once."""
    source = options.nccl_lib or in_wheel()
    if source.suffix != ".gz" and source.is_file() and len(options.netns) < 2:
        return [source.resolve()]
    copies = [folder / f"libnccl-{host}.so" for host in range(options.hosts[-1] + 1)]
    try:
        with (gzip.open if source.suffix == ".gz" else open)(source, "rb") as original:
            copies[0].write_bytes(original.read())
    except (OSError, EOFError) as error:
        raise InvalidArgumentError(f"cannot read NCCL from {source}: {error}") from None
    for copy in copies[1:]:
        shutil.copyfile(copies[0], copy)
    return copies


def find_p2p_transport(library: Path) -> int:
    """The address in the file of the table that decides on peer access."""
    if not shutil.which("nm"):
        raise InvalidArgumentError("--no-peer-access needs `nm`, from binutils")
    symbols = subprocess.run(["nm", library], capture_output=True, text=True).stdout
    if match := re.search(r"^(\w+) [dD] p2pTransport$", symbols, re.MULTILINE):
        return int(match[1], 16)
    raise InvalidArgumentError(
        "--no-peer-access needs an NCCL with its symbol table, such as the nvidia-nccl wheel's"
    )


def supports(trial: Trial) -> bool:
    if trial.element not in NCCL_ELEMENTS or trial.op in BITWISE_OPS:
        return False
    if trial.op == "avg" and trial.element.is_inexact:
        # It multiplies by a rounded 1/ranks first, so no exact result can be asked of it.
        return math.log2(trial.ranks).is_integer()
    return not (trial.collective == "all_to_all" and trial.in_place)


def environment(sharing: int) -> dict[str, str]:
    """What every setting starts from, when `sharing` ranks have one GPU."""
    logged = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT"}
    if sharing == 1:
        return logged
    return logged | {
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_MAX_CTAS": str(min(max(CTAS_ON_A_GPU // sharing, 1), 64)),
        "NCCL_RUNTIME_CONNECT": "0",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_RAS_ENABLE": "0",
    }


def settings(options: Options, sharing: int) -> list[dict[str, str]]:
    fewer = (2, 4, 8) if options.no_peer_access else ()
    tried = [{}, *({"NCCL_MAX_CTAS": str(n)} for n in fewer if n < CTAS_ON_A_GPU // sharing)]
    if len(options.netns) > 1 or (options.launch and options.launch.host):
        tried = [{}, *(setting | TUNED_SOCKETS for setting in tried)]
    return options.settings_of("nccl", tried)


def resolve(setting: dict[str, str]) -> dict[str, str]:
    """Gives ACCL's plugin by its path, since its folder is not on the library path."""
    if not _asks_for_plugin(setting):
        return setting
    return setting | {"NCCL_NET_PLUGIN": str(lib_dir() / "libnccl-net-accl.so")}


def read_log(options: Options, run: Run, log: str) -> None:
    """Notes the transports that NCCL used, and drops its results if they were not those meant."""
    if run.failure and "Duplicate GPU detected" in log:
        run.failure = "ranks share a GPU, which needs NCCL 2.30 or later: name one with --nccl-lib"
    used = sorted(set(re.findall(r"\d\] (?:\[\w+\] )?via (\w+)", log)))
    if used:
        run.notes.append("via " + " and ".join(used))
    networks = set(re.findall(r"\] via NET/(\w+)", log))
    if networks == {"ACCL"}:
        run.notes.append("on ACCL's plugin")
    # NCCL falls back to its own networks without a word. A rank may also have no use for any.
    elif _asks_for_plugin(run.setting) and (networks or not options.launch):
        run.results.clear()
        run.failure = run.failure or "its log does not show that it went through ACCL's plugin"
    # Under a launcher this log is one process's, which may have no neighbour on its host.
    has_neighbours = not options.launch and max(Counter(options.hosts).values()) > 1
    if options.no_peer_access and ("P2P" in used or (has_neighbours and "SHM" not in used)):
        run.results.clear()
        run.failure = run.failure or "its log does not show that it went through host memory"


def _asks_for_plugin(setting: dict[str, str]) -> bool:
    return setting.get("NCCL_NET_PLUGIN") == "accl"


def in_wheel() -> Path:
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or ():
        if (library := Path(folder, "nccl/lib/libnccl.so.2")).exists():
            return library
    raise InvalidArgumentError("no nvidia-nccl wheel is installed: name a file with --nccl-lib")
