"""CUDA calls that must succeed. Each test runs the scenario of its name, from a .cpp file here."""

import re
from dataclasses import replace

import pytest
from cuda_jobs import Machine, processes, run_well, threads
from cuda_machines import MACHINES, on, on_all

EVERY = " ".join(name for name, machine in MACHINES.items() if not machine.real)
# Kernels alone, kernels and the CPU together, the CPU alone, and two hosts.
EACH_PATH = "switch bridged_pairs three_without_peers two_hosts"
# Transfers and replays are not paced, so threads need hardware queues of their own.
UNPACED = "shared_by_threads_on_one_queue"


@pytest.mark.parametrize("machine", on_all("pcie_pair three_without_peers", slow=EVERY))
def test_collectives(machine):
    run_well("collectives", machine)


@pytest.mark.parametrize(
    "machine",
    on_all("", slow=f"{EACH_PATH} dgx_1v two_sockets one_visible_gpu shared_by_staging_threads"),
)
def test_large_all_reduce(machine):
    log = run_well("large_all_reduce", machine)
    assert re.search(f"all_reduce from .* uses .*{machine.algorithm}", log), log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "level", "algorithm"),
    [
        ((0, 1), "PHB", "direct"),
        ((0, 1), "NVL", "cpu_reduce"),
        ((1, 2), "PHB", "cpu_reduce"),
        ((1, 2), "SYS", "direct"),
    ],
)
def test_peer_access_keeps_to_nccl_p2p_level(gpus, level, algorithm):
    env = {"NCCL_P2P_LEVEL": level, "ACCL_ALGO": "direct"}
    log = run_well("several_streams", Machine(processes(*gpus), "", least_gpus=4, env=env))
    assert set(re.findall(r"all_to_all from .* uses (\w+)", log)) == {algorithm}, log
    assert "warning" not in log


@pytest.mark.parametrize(
    "machine", on_all("", slow="bridged_pairs two_hosts pcie_switch shared_by_time_sliced_kernels")
)
def test_every_algorithm(machine):
    run_well("every_algorithm", machine)


@pytest.mark.parametrize("machine", on("real_pcie", slow="pcie_pair"))
def test_links_over_pcie_are_timed_at_set_up(machine):
    log = run_well("large_all_reduce", replace(machine, env={"ACCL_TIME_LINKS": "1"}))
    timed = re.findall(r"timed at set-up: (\w+) sums", log)
    assert sorted(timed) == ["cpu_reduce", "direct", "ring"][: machine.size], log


@pytest.mark.parametrize(
    "machine",
    on("real_pairs", slow="shared_by_staging_threads one_queue_without_peers two_hosts"),
)
def test_consecutive_calls(machine):
    run_well("consecutive_calls", replace(machine, env={**machine.env, "SIM_CUDA_SMS": "60"}))


@pytest.mark.parametrize(
    ("machine", "level", "is_linked"),
    [
        pytest.param(MACHINES["one_visible_gpu"], "", True, marks=pytest.mark.slow),
        pytest.param(MACHINES["pcie_pair"], "NVL", False, marks=pytest.mark.slow),
        pytest.param(
            Machine(processes(0, 1), "", pcie=lambda a, b: "L"), "", False, marks=pytest.mark.slow
        ),
        pytest.param(MACHINES["real_ipc"], "", True, marks=pytest.mark.gpu),
    ],
)
def test_only_transfers(machine, level, is_linked):
    log = run_well("only_transfers", replace(machine, env={"NCCL_P2P_LEVEL": level}))
    assert log.count("use peer access") == is_linked * machine.size, log


@pytest.mark.parametrize(
    "machine", on("real_ipc", slow="pcie_switch switch shared_by_processes one_queue_without_peers")
)
def test_slots_in_turn(machine):
    run_well("slots_in_turn", machine)


@pytest.mark.parametrize("machine", on_all("", slow=f"{EACH_PATH} undiscovered_mesh"))
def test_uneven_blocks(machine):
    run_well("uneven_blocks", machine)


@pytest.mark.parametrize(
    "machine", on("three_without_peers", slow="shared_by_staging_threads shared_by_threads")
)
def test_short_and_long_blocks(machine):
    run_well("short_and_long_blocks", machine)


@pytest.mark.parametrize(
    "machine", on_all("switch", slow=f"{EACH_PATH} shared_by_time_sliced_kernels", never=UNPACED)
)
def test_counted_blocks(machine):
    run_well("counted_blocks", machine)


@pytest.mark.parametrize("machine", on("pcie_pair", slow="shared_by_threads"))
@pytest.mark.parametrize("way", [{}, {"TEST_PACKETS": "1"}], ids=["slots", "packets"])
def test_types_and_ops(machine, way):
    # The sign of a zero in a complex product depends on the order of the ranks.
    run_well("types_and_ops", replace(machine, env={"ACCL_DETERMINISTIC": "1", **way}))


@pytest.mark.parametrize("machine", on("", slow="pcie_pair shared_by_threads"))
def test_own_block_of_every_type(machine):
    run_well("own_block_of_every_type", machine)


@pytest.mark.parametrize("machine", on("", slow="shared_by_staging_threads shared_by_processes"))
def test_two_gpus_swap_their_inputs(machine):
    pair = threads(0, 0) if len(machine.processes) == 1 else processes(0, 0)
    assert "one shot" in run_well("swapped_inputs", replace(machine, processes=pair))


@pytest.mark.parametrize(
    "machine", on("pcie_pair", slow="shared_by_staging_threads shared_by_processes")
)
def test_own_block_in_place(machine):
    run_well("own_block_in_place", machine)


@pytest.mark.parametrize("machine", on("real_ipc real_threads", slow="switch"))
def test_registered_buffers(machine):
    run_well("registered_buffers", machine)


@pytest.mark.parametrize(
    "machine", on_all("switch", slow=f"{EACH_PATH} one_queue shared_by_processes", never=UNPACED)
)
def test_transfers(machine):
    run_well("transfers", machine)


@pytest.mark.parametrize(
    "scenario", ["small_transfers_in_any_batches", "full_mailbox", "small_transfers_in_graphs"]
)
@pytest.mark.parametrize("machine", on("real_threads real_ipc", slow="pcie_pair two_hosts"))
def test_mailboxes(machine, scenario):
    # Its four streams' kernels wait for each other.
    run_well(scenario, replace(machine, env={**machine.env, "SIM_CUDA_SMS": "60"}))


@pytest.mark.parametrize("machine", on("", slow="shared_by_time_sliced_kernels"))
def test_receives_after_the_sender_has_left(machine):
    run_well("receives_after_the_sender_has_left", machine)


@pytest.mark.parametrize("machine", on("", slow="three_without_peers shared_by_processes"))
def test_late_peer_of_a_batch(machine):
    run_well("late_peer_of_a_batch", machine)


@pytest.mark.parametrize(
    "machine", on_all("", slow=f"{EACH_PATH} one_queue shared_by_threads_on_one_queue")
)
def test_several_streams(machine):
    run_well("several_streams", machine)


@pytest.mark.parametrize("machine", on_all("", slow=f"{EACH_PATH} one_queue dgx_1v"))
def test_several_groups(machine):
    run_well("several_groups", machine)


@pytest.mark.parametrize(
    "machine", on("real_pairs", slow="switch shared_by_staging_threads shared_by_threads")
)
def test_fused_calls(machine):
    assert "in packets" in run_well("fused_calls", machine)


@pytest.mark.parametrize("machine", on("real_threads", slow="pcie_pair"))
def test_many_calls(machine):
    run_well("many_calls", machine)


@pytest.mark.parametrize(
    "machine",
    on_all(
        "switch", slow=f"{EACH_PATH} one_queue one_visible_gpu shared_by_threads", never=UNPACED
    ),
)
def test_graphs(machine):
    run_well("graphs", machine)
