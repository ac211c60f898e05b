"""What a report measures: each testbed's flags, and what it needs."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")
MIB = 1 << 20
CHECKOUT = Path(__file__).resolve().parents[2]  # Only in an editable install.


@dataclass(frozen=True)
class Testbed:
    name: str
    title: str
    kind: Literal["sweep", "train", "script"]
    flags: str  # For `accl bench`. A script's are its command, in a checkout.
    peers: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # See machine.py.
    cores: int = 1
    network: tuple[str, ...] = ()  # The rates of two emulated hosts, as test-hosts takes them.
    limit: str | None = None  # The physical limit to show, as a sweep's JSON names it.
    sizes: tuple[int, int, int] = (1024, 256 * MIB, 8)  # First, last and factor.
    collectives: tuple[str, ...] = COLLECTIVES
    types: tuple[str, ...] = ("float", "bfloat16")


def _on_host_memory(ranks: int) -> list[Testbed]:
    return [
        Testbed(
            f"host-{ranks}",
            f"Host memory, {ranks} ranks",
            "sweep",
            f"--np {ranks}",
            peers=("mpi",),
            cores=ranks,
            limit="memory",
        ),
        Testbed(
            f"torch-{ranks}",
            f"Host memory through torch, {ranks} ranks",
            "sweep",
            f"--np {ranks} --api torch",
            peers=("gloo",),
            needs=("torch",),
            cores=ranks,
            limit="memory",
        ),
    ]


def _on_gpus(name: str, title: str, ranks: int, flags: str, limit: str) -> Testbed:
    return Testbed(
        f"{name}-{ranks}",
        f"GPUs {title}, {ranks} ranks",
        "sweep",
        f"-g {ranks} {flags}",
        peers=("nccl",),
        needs=("gpu",),
        cores=ranks,
        limit=limit,
        sizes=(16 * MIB if name == "registered" else 1024, 256 * MIB, 4),
    )


def _in_graphs(ranks: int) -> Testbed:
    testbed = _on_gpus("graph", "with peer access, in a CUDA graph", ranks, "-G 20 -n 50", "memory")
    return replace(testbed, sizes=(1024, MIB // 4, 4))


def _across_gpu_hosts(name: str, title: str, flags: str, *network: str, each: int = 4) -> Testbed:
    return Testbed(
        name,
        f"2 hosts of {each} GPU rank{'s' * (each > 1)}{title}",
        "sweep",
        f"-g {2 * each} {flags}",
        peers=("nccl",),
        needs=("gpu",),
        cores=2 * each,
        network=network,
        limit="wire",
    )


def _training_on_gpus(name: str, flags: str, *network: str) -> Testbed:
    return Testbed(
        name,
        "Training on 2 hosts of 1 GPU rank",
        "train",
        f"--np 2 --device cuda {flags}",
        peers=("nccl", "nccl-tuned", "nccl-plugin"),
        needs=("gpu", "torch", "transformers"),
        cores=2,
        network=network,
    )


def _studies() -> list[Testbed]:
    """A checkout's own scripts, which are not installed."""
    file = CHECKOUT / "benchmarks" / "studies.json"
    listed = json.loads(file.read_bytes()) if file.exists() else {}
    return [
        Testbed(name, study["title"], "script", study["command"], needs=tuple(study["needs"]))
        for name, study in listed.items()
    ]


_NCCL_THREE_WAYS = (
    "--setting nccl:default --setting 'nccl:NCCL_SOCKET_NTHREADS=2 NCCL_NSOCKS_PERTHREAD=4' "
    "--setting nccl:NCCL_NET_PLUGIN=accl"
)

TESTBEDS = (
    *_on_host_memory(2),
    *_on_host_memory(8),
    Testbed(
        "tcp",
        "2 hosts of 2 ranks on host memory, through torch",
        "sweep",
        "--np 4 --api torch",
        peers=("gloo",),
        needs=("torch",),
        network=("2gbit", "500mbit"),
        limit="wire",
        sizes=(1024, 32 * MIB, 8),
    ),
    Testbed(
        "compression",
        "2 hosts of 2 ranks on host memory, sending float32 as bfloat16",
        "sweep",
        "--np 4 --compression bf16",
        peers=("uncompressed",),
        network=("2gbit", "500mbit"),
        limit="wire",
        sizes=(MIB // 2, 32 * MIB, 8),
        collectives=("all_reduce", "reduce_scatter"),
        types=("float",),
    ),
    *(_on_gpus("pcie", "without peer access", n, "--no-peer-access", "pcie") for n in (2, 4, 8)),
    *(_on_gpus("peer", "with peer access", ranks, "", "memory") for ranks in (2, 8)),
    *map(_in_graphs, (2, 8)),
    *(_on_gpus("registered", "with registered buffers", n, "-R 1", "memory") for n in (2, 8)),
    _across_gpu_hosts("cloud-25", "", _NCCL_THREE_WAYS, "25gbit", "5gbit"),
    _across_gpu_hosts("cloud-10", "", "", "10gbit"),
    _across_gpu_hosts("cloud-100", "", "", "100gbit"),
    _across_gpu_hosts("cloud-100-1", "", "", "100gbit", each=1),
    _across_gpu_hosts("cloud-pcie", " without peer access", "--no-peer-access", "25gbit", "5gbit"),
    Testbed(
        "train-cpu",
        "Training on 2 hosts of 1 CPU rank",
        "train",
        "--np 2 --batch 2 --sequence 64 --image 160 -w 2 -n 3",
        peers=("gloo",),
        needs=("torch", "transformers"),
        cores=2,
        network=("2gbit", "500mbit"),
    ),
    _training_on_gpus("train-gpu", "-n 8", "25gbit", "5gbit"),
    _training_on_gpus(
        "train-gpu-10", "--model llama-130m --parallel ddp,fsdp2 -w 3 -n 6", "10gbit"
    ),
    *_studies(),
)
BY_NAME = {testbed.name: testbed for testbed in TESTBEDS}


def find(name: str, result: object) -> Testbed | None:
    """That of a stored job. A script's output can be quoted even where the script is unknown."""
    return BY_NAME.get(name) or (
        Testbed(name, name, "script", "") if isinstance(result, str) else None
    )
