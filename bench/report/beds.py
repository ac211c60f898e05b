"""What a report measures: each bed's flags, what it needs, and what ACCL aims for on it."""

from dataclasses import dataclass
from typing import Literal

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all")
MIB = 1 << 20


@dataclass(frozen=True)
class Aim:
    """From `size` on, ACCL should reach `ratio` to the best peer, or `share` of the limit."""

    ratio: float | None = None
    share: float | None = None
    size: int = 0

    def reached(self, size: int, ratio: float | None, share: float | None) -> float | None:
        """1 or more if it is met. None if it does not apply, or there is nothing to judge by."""
        pairs = ((ratio, self.ratio), (share, self.share))
        parts = [value / wanted for value, wanted in pairs if value is not None and wanted]
        return max(parts) if parts and size >= self.size else None


NEVER_SLOWER = Aim(ratio=1)
FILLS_THE_WIRE = Aim(share=0.95, size=32 * MIB)


@dataclass(frozen=True)
class Bed:
    name: str
    title: str
    kind: Literal["sweep", "train", "script"]
    flags: str  # For `accl bench`. A script's are its command, in a checkout.
    peers: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # See machine.py.
    cores: int = 1
    network: tuple[str, ...] = ()  # The rates of two emulated hosts, as test-hosts takes them.
    aims: tuple[Aim, ...] = (NEVER_SLOWER,)
    limit: str | None = None  # The physical limit to show, as a sweep's JSON names it.
    sizes: tuple[int, int, int] = (1024, 256 * MIB, 8)  # First, last and factor.
    collectives: tuple[str, ...] = COLLECTIVES
    types: tuple[str, ...] = ("float", "bfloat16")


def _on_host_memory(ranks: int, *aims: Aim) -> list[Bed]:
    return [
        Bed(
            f"host-{ranks}",
            f"Host memory, {ranks} ranks",
            "sweep",
            f"--np {ranks}",
            peers=("mpi",),
            cores=ranks,
            aims=(NEVER_SLOWER, *aims),
            limit="memory",
        ),
        Bed(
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


def _on_gpus(name: str, title: str, ranks: int, flags: str, limit: str, *aims: Aim) -> Bed:
    return Bed(
        f"{name}-{ranks}",
        f"GPUs {title}, {ranks} ranks",
        "sweep",
        f"-g {ranks} {flags}",
        peers=("nccl",),
        needs=("gpu",),
        cores=ranks,
        aims=(NEVER_SLOWER, *aims),
        limit=limit,
        sizes=(16 * MIB if name == "registered" else 1024, 256 * MIB, 4),
    )


def _across_gpu_hosts(name: str, title: str, flags: str, *network: str) -> Bed:
    return Bed(
        name,
        f"2 hosts of 4 GPU ranks{title}",
        "sweep",
        f"-g 8 {flags}",
        peers=("nccl",),
        needs=("gpu",),
        cores=8,
        network=network,
        aims=(NEVER_SLOWER, FILLS_THE_WIRE),
        limit="wire",
    )


def _script(name: str, title: str, command: str, *needs: str) -> Bed:
    return Bed(name, title, "script", command, needs=("checkout", *needs), aims=())


_NCCL_THREE_WAYS = (
    "--setting nccl:default --setting 'nccl:NCCL_SOCKET_NTHREADS=2 NCCL_NSOCKS_PERTHREAD=4' "
    "--setting nccl:NCCL_NET_PLUGIN=accl"
)

BEDS = (
    *_on_host_memory(2),
    *_on_host_memory(8, Aim(ratio=2), Aim(ratio=3, size=32 * MIB)),
    Bed(
        "tcp",
        "2 hosts of 2 ranks on host memory, through torch",
        "sweep",
        "--np 4 --api torch",
        peers=("gloo",),
        needs=("torch",),
        network=("2gbit", "500mbit"),
        aims=(NEVER_SLOWER, FILLS_THE_WIRE),
        limit="wire",
        sizes=(1024, 32 * MIB, 8),
    ),
    Bed(
        "compression",
        "2 hosts of 2 ranks on host memory, sending float32 as bfloat16",
        "sweep",
        "--np 4 --compression bf16",
        peers=("uncompressed",),
        network=("2gbit", "500mbit"),
        aims=(Aim(ratio=1.8, size=32 * MIB),),
        limit="wire",
        sizes=(MIB // 2, 32 * MIB, 8),
        collectives=("all_reduce", "reduce_scatter"),
        types=("float",),
    ),
    _on_gpus("pcie", "without peer access", 4, "--no-peer-access", "pcie"),
    _on_gpus("pcie", "without peer access", 8, "--no-peer-access", "pcie", Aim(2, 0.95, 4 * MIB)),
    *(_on_gpus("peer", "with peer access", ranks, "", "memory") for ranks in (2, 8)),
    *(_on_gpus("registered", "with registered buffers", n, "-R 1", "memory") for n in (2, 8)),
    _across_gpu_hosts("cloud-25", "", _NCCL_THREE_WAYS, "25gbit", "5gbit"),
    _across_gpu_hosts("cloud-10", "", "", "10gbit"),
    _across_gpu_hosts("cloud-pcie", " without peer access", "--no-peer-access", "25gbit", "5gbit"),
    Bed(
        "train-cpu",
        "Training on 2 hosts of 1 CPU rank",
        "train",
        "--np 2 --batch 2 --sequence 64 --image 160 -w 2 -n 3",
        peers=("gloo",),
        needs=("torch", "transformers"),
        cores=2,
        network=("2gbit", "500mbit"),
        aims=(Aim(ratio=1.5),),
    ),
    Bed(
        "train-gpu",
        "Training on 2 hosts of 1 GPU rank",
        "train",
        "--np 2 --device cuda -n 8",
        peers=("nccl", "nccl-plugin"),
        needs=("gpu", "torch", "transformers"),
        cores=2,
        network=("25gbit", "5gbit"),
        aims=(Aim(ratio=1.3),),
    ),
    _script("planning", "Planning and N-trees, modelled", "python benchmarks/planning.py"),
    _script("scaling", "2 to 2,048 hosts, modelled", "python benchmarks/scaling.py"),
    _script(
        "slow-connection",
        "One connection slowed tenfold",
        "benchmarks/slow_connection.sh",
        "namespaces",
    ),
    _script(
        "staging",
        "Memory a rank",
        "mpirun -n 4 python benchmarks/staging_memory.py",
        "mpi",
    ),
    _script(
        "fresh-inputs",
        "Beside MPI, with inputs that are rewritten between calls",
        "mpirun -n 2 python benchmarks/fresh_inputs.py",
        "mpi",
    ),
    _script("tuning", "Tuned, untuned and exhaustive", "python benchmarks/tuned_speed.py"),
    _script(
        "compression-loss",
        "distilgpt2's loss after 200 steps, with and without bf16 compression",
        "env ACCL_TRANSPORT=tcp torchrun --nproc-per-node 2 --master-addr 127.0.0.1 "
        "benchmarks/compression_loss.py",
        "torch",
        "transformers",
    ),
    _script("start-up", "Start-up of 8 ranks", "python benchmarks/start_up.py --ranks 8"),
    _script(
        "start-up-hosts",
        "Start-up of 64 ranks on 8 hosts",
        "python benchmarks/start_up.py --ranks 64 --hosts 8",
        "namespaces",
    ),
    _script("drop-in", "The cost of a call to the drop-in", "python benchmarks/dropin_overhead.py"),
    _script("watching", "The cost of checks and the record", "python benchmarks/watching_cost.py"),
)
BY_NAME = {bed.name: bed for bed in BEDS}
