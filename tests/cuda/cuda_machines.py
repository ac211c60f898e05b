"""The machines that scenarios run on."""

import os
from dataclasses import replace

import pytest
from cuda_jobs import Machine, processes, threads

EIGHT = range(8)
# fmt: off
DGX_1V = {
    (0, 1): 1, (0, 2): 1, (0, 3): 2, (0, 4): 2, (1, 2): 2, (1, 3): 1, (1, 5): 2, (2, 3): 2,
    (2, 6): 1, (3, 7): 1, (4, 5): 1, (4, 6): 1, (4, 7): 2, (5, 6): 2, (5, 7): 1, (6, 7): 2,
}
# fmt: on
KITE = {(0, 1): 2, (0, 2): 1, (1, 2): 2, (2, 3): 2}  # It has no ring.
PAIRS = {(0, 1): 4, (2, 3): 4}
ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}


def within_socket(a: int, b: int) -> str:
    return "P" if a // 4 == b // 4 else "-"


def nowhere(a: int, b: int) -> str:
    return "-"


SIMULATED = {
    "two_sockets": Machine(processes(*EIGHT), "cpu_reduce"),
    "two_sockets_apart": Machine(threads(*EIGHT), "cpu_reduce", pcie=within_socket),
    "no_peer_access": Machine(processes(*EIGHT), "cpu_reduce", pcie=nowhere),
    "dgx_1v": Machine(processes(*EIGHT), "ntrees", DGX_1V, pcie=within_socket),
    "bridged_pairs": Machine(processes(0, 1, 2, 3), "inside islands", PAIRS, pcie=nowhere),
    "undiscovered_mesh": Machine(threads(0, 1, 2, 3), "ntrees", KITE, discovered=False),
    "one_visible_gpu": Machine(
        processes(0, 1, 2, 3), "direct", switch_lanes=12, one_visible_gpu=True
    ),
    "switch": Machine([[0, 1], [2]], "direct", switch_lanes=12),
    "pcie_pair": Machine(threads(0, 1), "direct", least_gpus=4),
    "pcie_switch": Machine(processes(0, 1, 2), "", least_gpus=6),
    "one_queue": Machine(processes(0, 1, 2, 3), "inside islands", PAIRS, env=ONE_QUEUE),
    "three_without_peers": Machine(threads(0, 1, 2), "cpu_reduce", pcie=nowhere),
    "one_queue_without_peers": Machine(
        processes(0, 1, 2), "cpu_reduce", pcie=nowhere, env=ONE_QUEUE
    ),
    "two_hosts": Machine(
        processes(0, 1, 2), "hybrid", {(0, 1): 4}, hosts="aab", env={"ACCL_ALGO": "ntrees"}
    ),
}

# These need one GPU, so each is both simulated and real. Where the two differ, the simulator is
# wrong.
SHARED_GPU = {
    "threads": Machine(threads(0, 0, 0, 0), "direct"),
    "threads_on_one_queue": Machine(threads(0, 0, 0), "direct", env=ONE_QUEUE),
    "staging_threads": Machine(threads(0, 0, 0), "cpu_reduce", env={"NCCL_P2P_DISABLE": "1"}),
    "processes": Machine(processes(0, 0, 0), "cpu_reduce"),
    "time_sliced_kernels": Machine(processes(0, 0), "direct", env={"ACCL_ALGO": "direct"}),
}

MACHINES = {
    **SIMULATED,
    **{f"shared_by_{name}": machine for name, machine in SHARED_GPU.items()},
    **{f"real_{name}": replace(machine, real=True) for name, machine in SHARED_GPU.items()},
    "real_mesh": Machine(threads(0, 1, 2, 3), "ntrees", KITE, real=True),
    "real_pairs": Machine(threads(0, 1, 2, 3), "inside islands", PAIRS, real=True),
    "real_pcie": Machine(threads(0, 1, 2), "", least_gpus=6, real=True),
    "real_ipc": Machine(processes(0, 1), "direct", {(0, 1): 4}, real=True),
}


def on(quick: str, slow: str = "") -> list:
    """Parameters for the machines of those names. A simulated shared GPU brings the real one."""
    parameters = {}
    for names, marks in ((quick, []), (slow, [pytest.mark.slow])):
        for name in names.split():
            for twin in (name, name.replace("shared_by_", "real_")):
                own = [pytest.mark.gpu] if MACHINES[twin].real else marks
                parameters.setdefault(twin, pytest.param(MACHINES[twin], id=twin, marks=own))
    return list(parameters.values())


def on_all(quick: str, slow: str = "", never: str = "") -> list:
    """As on(), with every real machine too. TEST_MACHINES='*' adds the other simulated ones."""
    wants_all = os.environ.get("TEST_MACHINES") == "*"
    named = {parameter.id: parameter for parameter in on(quick, slow)}
    others = [name for name, machine in MACHINES.items() if machine.real or wants_all]
    parameters = {parameter.id: parameter for parameter in on("", " ".join(others))} | named
    left_out = {parameter.id for parameter in on(never)}
    return [parameter for name, parameter in parameters.items() if name not in left_out]
