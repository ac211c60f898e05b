"""Reads what torchrun, mpirun or srun has told this process about its job."""

import itertools
import os
import re
import socket
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from accl.errors import InvalidArgumentError

# Below Linux's ephemeral ports, where an unrelated connection could be sitting.
_DERIVED_PORTS = range(20000, 29000)


@dataclass(frozen=True)
class Launch:
    """This process's place in a job."""

    name: str  # "torchrun", "mpirun" or "srun".
    rank: int
    size: int
    local_rank: int
    local_size: int
    job: str  # The same on all ranks; differs between jobs that may run at the same time.
    host: str  # Rank 0's host. Empty if all ranks are local, or if the launcher does not say.
    port: int  # A port on that host which the launcher does not use.


def detect(environ: Mapping[str, str] = os.environ) -> Launch | None:
    """The launch that started this process, or None if no launcher did."""
    present = [one for one in _LAUNCHERS if all(map(environ.get, one.required))]
    if not present:
        return None
    return (_innermost(present, environ) if present[1:] else present[0]).read(environ)


def torchrun_variables(launch: Launch, environ: Mapping[str, str]) -> dict[str, str]:
    """What a torch script expects in its environment, less what the user has chosen."""
    place = {
        "RANK": str(launch.rank),
        "WORLD_SIZE": str(launch.size),
        "LOCAL_RANK": str(launch.local_rank),
        "LOCAL_WORLD_SIZE": str(launch.local_size),
    }
    # Both together are an outer launcher's, or `launch` would have come from them. One alone that
    # differs belongs to a script that counts in its own way, as when each task starts workers.
    if not all(map(environ.get, _TORCHRUN.required)):
        if any(environ.get(name) not in (None, "", place[name]) for name in _TORCHRUN.required):
            return {}
        place = {name: value for name, value in place.items() if not environ.get(name)}
    host = "127.0.0.1" if launch.local_size == launch.size else launch.host
    master = {"MASTER_ADDR": host, "MASTER_PORT": str(launch.port)}
    return place | {name: text for name, text in master.items() if text and not environ.get(name)}


def is_in_lone_shell(launch: Launch) -> bool:
    """Whether the job's only task is an ancestor of this process, as after `srun --pty bash`.

    What is run in such a shell is no rank, and may start ranks of its own.
    """
    parent = next(itertools.islice(_lineage(), 1, None), {})
    names = [one.rank for one in _LAUNCHERS if one is not _TORCHRUN and one.rank in os.environ]
    return launch.size == 1 and all(parent.get(name) == os.environ[name] for name in names)


@dataclass(frozen=True)
class _Launcher:
    read: Callable[[Mapping[str, str]], Launch]
    rank: str  # This and the rest are names of variables.
    size: str
    required: tuple[str, ...]
    job: tuple[str, ...]  # With `size`, they tell one of its jobs from another.


def _innermost(present: list[_Launcher], environ: Mapping[str, str]) -> _Launcher:
    """Launchers nest in any order, and ranks inherit the variables of all the outer ones.

    The innermost is the one whose variables reach least far up among this process's ancestors.
    """
    lineage = list(_lineage())
    if _TORCHRUN in present and not _job(environ, *_TORCHRUN.job):
        # As `accl run` copies them. Which ranks have a wrapper must not change the choice.
        place = environ["RANK"], environ["WORLD_SIZE"]
        others = [one for one in present if one is not _TORCHRUN]
        if any((environ[one.rank], environ[one.size]) == place for one in others):
            present = others
    # A script that copies one launcher's rank to another's variable changes it on all ranks but
    # one, and all must choose alike. So a rank counts only where the sizes show that it is no copy.
    sizes_differ = len({environ[one.size] for one in present}) > 1

    def reach(launcher: _Launcher) -> int:
        names = [launcher.size, *launcher.job, *([launcher.rank] if sizes_differ else [])]
        alike = (all(theirs.get(name) == environ.get(name) for name in names) for theirs in lineage)
        return max((level for level, is_alike in enumerate(alike) if is_alike), default=-1)

    least = min(map(reach, present))
    rivals = [one for one in present if reach(one) == least]
    if rivals == [_TORCHRUN] and environ["WORLD_SIZE"] == "1" and not _job(environ, *_TORCHRUN.job):
        # More likely a default from an image or a shell's profile than a wish to train alone.
        rivals += [one for one in present if environ[one.size] != "1"][:1]
    places = {(environ[one.rank], environ[one.size]) for one in rivals}
    if len(places) > 1:
        said = " and ".join(
            f"{one.rank}={environ[one.rank]} with {one.size}={environ[one.size]}" for one in rivals
        )
        raise InvalidArgumentError(
            f"the variables of several launchers disagree: {said}. Unset the rank variable of the "
            f"one that is not meant, as in `env -u {rivals[0].rank} COMMAND`"
        )
    return min(rivals, key=lambda one: one is _TORCHRUN)  # The others say more about the hosts.


def _lineage() -> Iterator[dict[str, str]]:
    """The variables that this process was started with, then its parent's, and so on."""
    pid = "self"
    while pid != "0":
        try:
            entries = os.fsdecode(Path("/proc", pid, "environ").read_bytes()).split("\0")
            pid = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()[1].decode()
        except OSError:
            return  # It is another user's, such as Slurm's daemon.
        yield dict(entry.partition("=")[::2] for entry in entries)


def _torchrun(environ: Mapping[str, str]) -> Launch:
    rank, size = _place(environ, "RANK", "WORLD_SIZE")
    # A script that sets these variables itself rarely says which ranks are local.
    loopback = environ.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1", "::1")
    local_rank = _integer(environ, "LOCAL_RANK", rank if loopback else 0)
    local_size = _integer(environ, "LOCAL_WORLD_SIZE", size if loopback else 1)
    job = _job(environ, "TORCHELASTIC_RUN_ID", "MASTER_PORT")
    if local_size == size:
        # Each host's agent counts only the restarts that its own workers caused.
        job += "/" + _job(environ, "TORCHELASTIC_RESTART_COUNT")
        # The default run id is a constant. The agent's folder is private, and has a random name.
        error_file = environ.get("TORCHELASTIC_ERROR_FILE", "")
        if folder := re.fullmatch(r"(.*)/attempt_\d+/\d+/error\.json", error_file):
            job += folder[1]
    return _launch(environ, "torchrun", rank, size, local_rank, local_size, job)


def _open_mpi(environ: Mapping[str, str]) -> Launch:
    rank, size = _place(environ, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    local_rank, local_size = _place(
        environ, "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"
    )
    job = _job(
        environ,
        "PMIX_NAMESPACE",
        "OMPI_MCA_ess_base_jobid",
        "OMPI_MCA_orte_precondition_transports",
    )
    return _launch(environ, "mpirun", rank, size, local_rank, local_size, job)


def _hydra(environ: Mapping[str, str]) -> Launch:
    """The mpirun of MPICH and of Intel MPI."""
    rank, size = _place(environ, "PMI_RANK", "PMI_SIZE")
    local_rank, local_size = _place(environ, "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    job = _job(environ, "SLURM_JOB_ID", "MASTER_PORT")
    if local_size == size:
        # Hydra exports no job id, but one proxy leads the session of every local rank's parent.
        job += f"/{os.getsid(os.getppid())}"
    return _launch(environ, "mpirun", rank, size, local_rank, local_size, job)


def _srun(environ: Mapping[str, str]) -> Launch:
    rank, size = _place(environ, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    counts = _slurm_task_counts(environ.get("SLURM_STEP_TASKS_PER_NODE") or str(size))
    node = _integer(environ, "SLURM_NODEID", 0)
    if not 0 <= node < len(counts):
        raise InvalidArgumentError(f"SLURM_NODEID={node} is not in SLURM_STEP_TASKS_PER_NODE")
    local_rank = _integer(environ, "SLURM_LOCALID", rank)
    # A heterogeneous step numbers its nodes in another order than it counts their tasks.
    local_size = tasks.count(",") + 1 if (tasks := environ.get("SLURM_GTIDS")) else counts[node]
    job = _job(environ, "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    return _launch(environ, "srun", rank, size, local_rank, local_size, job)


_TORCHRUN = _Launcher(
    _torchrun, "RANK", "WORLD_SIZE", required=("RANK", "WORLD_SIZE"), job=("TORCHELASTIC_RUN_ID",)
)
_LAUNCHERS = (
    _TORCHRUN,
    _Launcher(
        _open_mpi,
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        required=("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        job=("PMIX_NAMESPACE",),
    ),
    _Launcher(
        _hydra, "PMI_RANK", "PMI_SIZE", required=("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"), job=()
    ),
    # A batch script has SLURM_PROCID too, but is no step's task.
    _Launcher(
        _srun,
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        required=("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        job=("SLURM_JOB_ID", "SLURM_STEP_ID"),
    ),
)


def _launch(
    environ: Mapping[str, str],
    name: str,
    rank: int,
    size: int,
    local_rank: int,
    local_size: int,
    job: str,
) -> Launch:
    host = ""
    if local_size != size:
        host = environ.get("MASTER_ADDR") or _slurm_node_of_rank_0(environ, name, rank)
    if store_port := _integer(environ, "MASTER_PORT", 0):
        if not 0 < store_port < 65536:
            raise InvalidArgumentError(f"MASTER_PORT={store_port} is not a port")
        port = store_port + 1 if store_port < 65535 else store_port - 1
    else:
        port = _DERIVED_PORTS[zlib.crc32(job.encode()) % len(_DERIVED_PORTS)]
    return Launch(name, rank, size, local_rank, local_size, f"{name}/{job}", host, port)


def _job(environ: Mapping[str, str], *names: str) -> str:
    return "/".join(environ.get(name, "") for name in names)


def _integer(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    text = environ.get(name, "")
    if not text and default is not None:
        return default
    try:
        return int(text)
    except ValueError:
        raise InvalidArgumentError(f"{name}={text!r} is not a whole number") from None


def _place(environ: Mapping[str, str], rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = _integer(environ, rank_name), _integer(environ, size_name)
    if not 0 <= rank < size:
        raise InvalidArgumentError(f"{rank_name}={rank} is out of range for {size_name}={size}")
    return rank, size


def _slurm_task_counts(text: str) -> list[int]:
    """Expands "4(x2),3" to [4, 4, 3]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def _slurm_node_of_rank_0(environ: Mapping[str, str], launcher: str, rank: int) -> str:
    """Empty if it may be another node than the first."""
    is_arbitrary = environ.get("SLURM_DISTRIBUTION", "").startswith("arbitrary")
    if is_arbitrary or _integer(environ, "SLURM_HET_SIZE", 1) > 1:
        return ""
    # Under mpirun, the step is that of its own daemons, which leaves out the node that it runs on.
    step = "" if launcher == "mpirun" else environ.get("SLURM_STEP_NODELIST")
    nodes = _slurm_nodes(step or environ.get("SLURM_JOB_NODELIST", ""))
    if launcher == "mpirun" and rank == 0 and socket.gethostname().partition(".")[0] in nodes[1:]:
        return ""  # As after `mpirun --host`. This rank's error makes mpirun end the others.
    return nodes[0] if nodes else ""


def _slurm_nodes(text: str) -> list[str]:
    """Expands "gpu[03-04,09],cpu1" to gpu03, gpu04, gpu09 and cpu1."""
    nodes = []
    for pattern in re.findall(r"(?:[^,[]|\[[^]]*])+", text):
        if not (ranges := re.search(r"\[([^]]*)]", pattern)):
            nodes.append(pattern)
            continue
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges[1]):
            for number in range(int(first), int(last or first) + 1):
                nodes += _slurm_nodes(pattern.replace(ranges[0], str(number).zfill(len(first)), 1))
    return nodes
