"""CUDA calls that fail, or meet a fault of the machine. The scenarios are in failures.cpp."""

import signal
from dataclasses import replace

import pytest
from cuda_jobs import Machine, processes, run_well
from cuda_machines import on

# A kernel that waits for peers, two that wait for their CPU, and a stream that does.
PROCESSES = "bridged_pairs one_visible_gpu one_queue_without_peers shared_by_processes"
ANY = f"{PROCESSES} undiscovered_mesh three_without_peers shared_by_threads"


@pytest.mark.parametrize("machine", on("switch", slow=f"{PROCESSES} dgx_1v two_hosts"))
def test_killed_rank(machine):
    run_well("killed_rank", machine, last_status=-signal.SIGKILL)


@pytest.mark.parametrize("machine", on("", slow="switch shared_by_processes"))
def test_killed_sender(machine):
    run_well("killed_sender", machine, last_status=-signal.SIGKILL)


@pytest.mark.parametrize("machine", on("switch", slow=f"{ANY} shared_by_time_sliced_kernels"))
def test_aborted_call(machine):
    run_well("aborted_call", machine)


@pytest.mark.parametrize("machine", on("", slow=PROCESSES))
def test_absent_rank(machine):
    run_well("absent_rank", machine)


@pytest.mark.parametrize("machine", on("switch", slow=ANY))
def test_mismatched_counts(machine):
    run_well("mismatched_counts", machine)


@pytest.mark.parametrize(
    "machine", on("real_ipc", slow="switch one_queue_without_peers shared_by_time_sliced_kernels")
)
def test_counts_that_do_not_fit(machine):
    run_well("counts_that_do_not_fit", machine)


@pytest.mark.parametrize("machine", on("", slow="switch shared_by_processes"))
def test_aborted_replay(machine):
    run_well("aborted_replay", machine)


@pytest.mark.parametrize("machine", on("switch", slow="shared_by_processes"))
def test_unseen_error(machine):
    run_well("unseen_error", machine)


@pytest.mark.parametrize("machine", on("", slow="dgx_1v bridged_pairs shared_by_processes"))
def test_failure_beyond_a_neighbour(machine):
    run_well("failure_beyond_a_neighbour", machine)


@pytest.mark.parametrize(
    "scenario",
    [
        "aborted_call",
        "aborted_replay",
        "aborted_sum_in_place",
        "mismatched_counts",
        "mismatch_in_a_fused_launch",
    ],
)
@pytest.mark.parametrize("machine", on("real_ipc", slow="switch three_without_peers"))
def test_failure_of_a_call_in_packets(machine, scenario):
    machine = replace(machine, env={"TEST_PACKETS": "1"})
    if machine.real:  # Of two ranks that disagree, neither is the odd one out.
        machine = replace(machine, processes=processes(0, 1, 2), nvlinks={}, switch_lanes=12)
    log = run_well(scenario, machine)
    assert "uses direct, in packets" in log


@pytest.mark.parametrize("machine", on("", slow="switch three_without_peers"))
def test_mismatch_of_a_short_block(machine):
    run_well("mismatch_of_a_short_block", machine)


@pytest.mark.parametrize("machine", on("", slow="one_visible_gpu one_queue_without_peers"))
def test_rank_killed_among_packets(machine):
    machine = replace(machine, env={**machine.env, "TEST_PACKETS": "1"})
    run_well("killed_rank", machine, last_status=-signal.SIGKILL)


@pytest.mark.parametrize(
    ("scenario", "last_status"),
    [
        ("killed_sender", -signal.SIGKILL),
        ("killed_receiver", -signal.SIGKILL),
        ("mismatched_transfer", 0),
    ],
)
@pytest.mark.parametrize("machine", on("", slow="switch shared_by_processes"))
def test_failure_of_a_small_transfer(machine, scenario, last_status):
    run_well(scenario, replace(machine, env={"TEST_PACKETS": "1"}), last_status)


@pytest.mark.parametrize("scenario", ["exit_after_a_transfer", "exit_before_a_large_batch_ends"])
@pytest.mark.parametrize("machine", on("", slow="shared_by_time_sliced_kernels"))
def test_abrupt_exit_fails_no_finished_transfer(machine, scenario):
    run_well(scenario, machine)


@pytest.mark.parametrize("machine", on("", slow="switch three_without_peers"))
def test_refused_launch(machine):
    run_well("refused_launch", machine)


@pytest.mark.parametrize("machine", on("switch"))
def test_refused_pinning(machine):
    run_well("refused_pinning", machine)


@pytest.mark.parametrize("machine", on("switch"))
def test_no_room_for_slots(machine):
    assert "MiB free for peer access" in run_well("no_room_for_slots", machine)


@pytest.mark.parametrize("machine", on("pcie_pair"))
def test_buffer_on_another_gpu(machine):
    run_well("buffer_on_another_gpu", machine)


def test_peer_access_that_loses_data_is_not_used():
    log = run_well("large_all_reduce", Machine(processes(0, 1), "", pcie=lambda a, b: "L"))
    assert "loses data" in log
    assert "uses cpu_reduce" in log
