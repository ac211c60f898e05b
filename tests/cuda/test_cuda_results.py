"""CUDA calls that must succeed. Each test runs the scenario of its name, from a .cpp file here."""

import pytest

from cuda_jobs import run_well
from cuda_machines import MACHINES, on

EVERY = " ".join(name for name, machine in MACHINES.items() if not machine.real)
ASSUMED = "real_mesh real_pairs real_ipc"


@pytest.mark.parametrize("machine", on(ASSUMED, slow=EVERY))
def test_collectives(machine):
    run_well("collectives", machine)
