"""CUDA calls that must succeed. Each test runs the scenario of its name, from a .cpp file here."""

import re

import pytest
from cuda_jobs import run_well
from cuda_machines import MACHINES, on

EVERY = " ".join(name for name, machine in MACHINES.items() if not machine.real)
ASSUMED = "real_mesh real_pairs real_ipc"


@pytest.mark.parametrize("machine", on(f"{EVERY} {ASSUMED}"))
def test_collectives(machine):
    run_well("collectives", machine)


@pytest.mark.parametrize("machine", on(ASSUMED, slow=EVERY))
def test_large_all_reduce(machine):
    log = run_well("large_all_reduce", machine)
    assert re.search(f"all_reduce from .* uses .*{machine.algorithm}", log), log


@pytest.mark.parametrize("machine", on(ASSUMED, slow=EVERY))
def test_every_algorithm(machine):
    run_well("every_algorithm", machine)


@pytest.mark.parametrize("machine", on("switch shared_by_processes real_ipc"))
def test_slots_in_turn(machine):
    run_well("slots_in_turn", machine)


@pytest.mark.parametrize("machine", on(ASSUMED, slow=EVERY))
def test_uneven_blocks(machine):
    run_well("uneven_blocks", machine)


@pytest.mark.parametrize("machine", on("pcie_pair", slow="shared_by_threads"))
def test_types_and_ops(machine):
    run_well("types_and_ops", machine)


@pytest.mark.parametrize("machine", on("switch real_ipc", slow="one_visible_gpu shared_by_threads"))
def test_registered_buffers(machine):
    run_well("registered_buffers", machine)


@pytest.mark.parametrize(
    "machine", on(ASSUMED, slow=EVERY.replace("shared_by_threads_on_one_queue", ""))
)
def test_transfers(machine):
    run_well("transfers", machine)


@pytest.mark.parametrize("machine", on("", slow="three_without_peers shared_by_processes"))
def test_late_peer_of_a_batch(machine):
    run_well("late_peer_of_a_batch", machine)


@pytest.mark.parametrize("machine", on(ASSUMED, slow=EVERY))
def test_several_streams(machine):
    run_well("several_streams", machine)


@pytest.mark.parametrize("machine", on(ASSUMED, slow=EVERY))
def test_several_groups(machine):
    run_well("several_groups", machine)


@pytest.mark.parametrize("machine", on("", slow="pcie_pair shared_by_threads"))
def test_many_calls(machine):
    run_well("many_calls", machine)


@pytest.mark.parametrize(
    "machine", on(ASSUMED, slow=EVERY.replace("shared_by_threads_on_one_queue", ""))
)
def test_graphs(machine):
    run_well("graphs", machine)
