"""Reads what torchrun, mpirun or srun has told this process about its job."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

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
    # Innermost first: srun often starts torchrun or mpirun, whose ranks inherit its variables.
    if environ.get("RANK") and environ.get("WORLD_SIZE"):
        return _torchrun(environ)
    if environ.get("OMPI_COMM_WORLD_RANK"):
        return _open_mpi(environ)
    if environ.get("PMI_RANK") and environ.get("MPI_LOCALNRANKS"):
        return _hydra(environ)
    # A batch script has SLURM_PROCID too, but is no step's task.
    if environ.get("SLURM_PROCID") and environ.get("SLURM_STEP_NUM_TASKS"):
        return _srun(environ)
    return None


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


def _launch(
    environ: Mapping[str, str],
    name: str,
    rank: int,
    size: int,
    local_rank: int,
    local_size: int,
    job: str,
) -> Launch:
    host = "" if local_size == size else environ.get("MASTER_ADDR") or _first_slurm_node(environ)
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


def _first_slurm_node(environ: Mapping[str, str]) -> str:
    """Finds "gpu03" in "gpu[03-05,09],cpu1". Empty if rank 0 may be on another node."""
    is_arbitrary = environ.get("SLURM_DISTRIBUTION", "").startswith("arbitrary")
    if is_arbitrary or _integer(environ, "SLURM_HET_SIZE", 1) > 1:
        return ""
    nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST", "")
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).split(",")[0]
