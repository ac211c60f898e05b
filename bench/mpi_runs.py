"""Which MPIs a sweep times, in which settings, and how their ranks are started."""

import os
import subprocess
from pathlib import Path

from accl._spawn.processes import Command
from accl.bench.options import Options
from accl.bench.results import Run

# Each MPI's quickest way between the ranks of one host, with no network but loopback. As
# variables, not flags, because other MPIs then ignore them.
LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_oob_tcp_if_include": "lo",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "HYDRA_IFACE": "lo",
    "UCX_TLS": "self,sm",
}
OPEN_MPI_ON_CORES = {"OMPI_MCA_hwloc_base_binding_policy": "core:overload-allowed"}
MPICH_ON_CORES = {"HYDRA_BINDING": "core"}
# UCC has no Python API, so it runs as Open MPI's collectives, over UCX.
UCC = {
    "OMPI_MCA_coll_ucc_enable": "1",
    "OMPI_MCA_coll_ucc_priority": "100",
    "OMPI_MCA_pml": "ucx",
    "OMPI_MCA_pml_ucx_tls": "any",
    "OMPI_MCA_pml_ucx_devices": "any",
}


def plan(options: Options) -> list[Run]:
    """The MPI on the PATH, then those of --mpi."""
    runs = []
    for folder in (None, *options.mpi_folders):
        built_in: list[dict[str, str]] = [{}]
        has_cores = not options.launch and options.ranks <= _cores()
        if folder and not (folder / "bin/ompi_info").exists():
            built_in += [MPICH_ON_CORES] if has_cores else []
        else:
            # Left alone, Open MPI gives ranks cores of their own only if there are at most two.
            bound = OPEN_MPI_ON_CORES if has_cores and options.ranks > 2 else {}
            built_in += [bound] if bound else []
            built_in += [UCC | bound] if folder and _has_ucc(folder) else []
        for setting in options.settings_of("mpi", built_in):
            notes = ["collectives by UCC"] if UCC.items() <= setting.items() else []
            runs.append(Run("mpi", setting, notes=notes, installation=folder))
    return runs


def command(run: Run, ranks: int, program: list[str], environment: dict[str, str]) -> Command:
    mpirun, own = "mpirun", {}
    if folder := run.installation:
        mpirun = str(folder / "bin/mpirun")
        own["MPI4PY_LIBMPI"] = str(min(folder.glob("lib/libmpi.so*")))  # Its wheel serves any MPI.
    if ranks > _cores():
        own["OMPI_MCA_mpi_yield_when_idle"] = "1"
    return Command([mpirun, "-n", str(ranks), *program], LOCAL_MPI | own | environment)


def _has_ucc(folder: Path) -> bool:
    info = subprocess.run([folder / "bin/ompi_info", "--parsable"], capture_output=True)
    return b"mca:coll:ucc:" in info.stdout


def _cores() -> int:
    return len(os.sched_getaffinity(0))
