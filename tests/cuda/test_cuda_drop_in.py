"""The drop-in on CUDA buffers. The scenarios are in drop_in.cpp."""

import signal

import pytest
from cuda_jobs import Machine, run_well, threads
from cuda_machines import KITE, nowhere, on


@pytest.mark.parametrize(
    "machine", on("switch", slow="one_visible_gpu one_queue shared_by_processes shared_by_threads")
)
def test_nccl_calls(machine):
    run_well("nccl_calls", machine)


@pytest.mark.parametrize("links", [KITE, {}], ids=["mesh", "no_peer_access"])
def test_nccl_on_all_gpus(links):
    run_well("nccl_on_all_gpus", Machine(threads(0), "", links, pcie=nowhere, least_gpus=4))


@pytest.mark.parametrize("machine", on("", slow="switch shared_by_processes"))
def test_nccl_killed_rank(machine):
    run_well("nccl_killed_rank", machine, last_status=-signal.SIGKILL)


@pytest.mark.parametrize("machine", on("switch", slow="one_visible_gpu shared_by_processes"))
def test_nccl_revoke_and_grow(machine):
    run_well("nccl_revoke_and_grow", machine)


@pytest.mark.parametrize("machine", on("switch"))
def test_nccl_revoked_replay(machine):
    run_well("nccl_revoked_replay", machine)


def test_nccl_out_of_memory():
    run_well("nccl_out_of_memory", Machine(threads(0), ""))
