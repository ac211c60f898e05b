"""The simulated driver keeps CUDA's rules, and catches faults that are put into the product."""

import re
import signal
import subprocess
from pathlib import Path

import pytest
from cuda_jobs import BUILD, Machine, require_program, run, run_well, threads
from cuda_machines import MACHINES, ONE_QUEUE
from mutants import MUTANTS

SIMULATED_AND_REAL = pytest.mark.parametrize(
    "real", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["simulated", "real"]
)
HAS_PROTECTION_KEYS = "ospke" in Path("/proc/cpuinfo").read_text().split()


@SIMULATED_AND_REAL
@pytest.mark.xfail(not HAS_PROTECTION_KEYS, reason="needs a processor with protection keys")
def test_host_touches_gpu_memory(real):
    machine = Machine(threads(0), "", real=real)
    run_well("host_touches_gpu_memory", machine, last_status=-signal.SIGSEGV)


@SIMULATED_AND_REAL
def test_wait_holds_up_its_queue(real):
    run_well("wait_holds_up_its_queue", Machine(threads(0), "", env=ONE_QUEUE, real=real))


@SIMULATED_AND_REAL
@pytest.mark.parametrize("scenario", ["wait_spares_other_queues", "allocation_spoils_a_capture"])
def test_other_rules(scenario, real):
    run_well(scenario, Machine(threads(0), "", real=real))


@pytest.fixture(scope="module")
def mutated():
    """The folder of a library and a driver that hold all mutants. TEST_MUTANT picks one."""
    require_program()
    command = ["cmake", "--build", BUILD, "--target", "accl_mutants"]
    built = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert built.returncode == 0, built.stdout + built.stderr
    return BUILD / "tests/cuda/mutated"


@pytest.mark.slow
@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(mutated, name):
    mutant = MUTANTS[name]
    outcome = run(mutant.scenario, MACHINES[mutant.machine], [mutated], {"TEST_MUTANT": name})
    assert any(outcome.statuses), f"{name} has survived"
    assert re.search(mutant.symptom, outcome.log), outcome.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "machine"), sorted({(m.scenario, m.machine) for m in MUTANTS.values()})
)
def test_that_build_passes_when_no_mutant_is_picked(mutated, scenario, machine):
    outcome = run(scenario, MACHINES[machine], [mutated])
    assert not any(outcome.statuses), outcome.log
