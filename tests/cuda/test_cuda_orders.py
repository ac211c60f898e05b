"""Calls of several groups and streams, which wait for each other no more than NCCL's do."""

import re
from dataclasses import replace

import pytest
from cuda_jobs import run_well
from cuda_machines import MACHINES, on

# Room for a kernel of each call that a rank has pending.
ROOMY = {"SIM_CUDA_SMS": "60"}


def roomy(machine, queues, **env):
    queues = {"CUDA_DEVICE_MAX_CONNECTIONS": str(queues)}
    return replace(machine, env={**machine.env, **ROOMY, **queues, **env})


@pytest.mark.parametrize("queues", [1, 8, 32])
@pytest.mark.parametrize(
    "machine", on("", slow="switch bridged_pairs three_without_peers two_hosts shared_by_processes")
)
def test_random_orders(machine, queues):
    run_well("random_orders", roomy(machine, queues, TEST_SEED=str(queues + machine.size)))


@pytest.mark.parametrize("queues", [1, 8])
@pytest.mark.parametrize("machine", on("switch", slow="three_without_peers shared_by_processes"))
def test_late_peer_of_another_group(machine, queues):
    run_well("late_peer_of_another_group", roomy(machine, queues))


@pytest.mark.parametrize("machine", on("real_ipc", slow="pcie_pair"))
def test_many_groups(machine):
    run_well("many_groups", machine)


@pytest.mark.slow
def test_cycle_of_groups():
    log = run_well("cycle_of_groups", MACHINES["pcie_pair"])
    verdicts = re.findall("^error: (.*)", log, re.MULTILINE)
    assert len(verdicts) == 2, log
    for verdict in verdicts:
        assert all(words in verdict for words in ('"first"', '"second"', "deadlock")), verdict
