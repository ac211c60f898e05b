"""The tests that cannot pass, or not as they are. docs/internals/testing.md lists them too."""

CUSTOM = 'torch logs the name of every third-party backend as "custom"'
WATCHDOG = "it expects the words of NCCL's watchdog"

CANNOT_PASS = {
    "test_DistributedDataParallel": "DDP loses a step's sum after unpickling a static graph",
    "test_ddp_logging_data_cpu": CUSTOM,
    "test_ddp_profiling_execution_trace": 'it counts events whose names start with "nccl:"',
    "test_nccl_high_priority_stream": "it makes torch's own ProcessGroupNCCL",
    "test_monitored_barrier_allreduce_hang": WATCHDOG,
    "test_monitored_barrier_allreduce_hang_wait_all_ranks": WATCHDOG,
}

# These check a GPU's number, or take it for a rank.
NEED_OWN_GPUS = {
    "test_ddp_device",
    "test_ddp_hook_parity_allreduce_process_group",
    "test_ddp_logging_data_gpu",
    "test_new_subgroups_by_enumeration",
}

# They compare, to the last few bits, sums of buckets that are laid out differently. One is divided
# by the number of ranks, and the other multiplied by its inverse.
NEED_EXACT_SUMS = {
    "test_ddp_apply_optim_in_backward",
    "test_ddp_apply_optim_in_backward_grad_as_bucket_view_false",
}

VARIABLES = {
    **{name: {"ACCL_DETERMINISTIC": "1"} for name in NEED_EXACT_SUMS},
    # Rank 0 is left in a CUDA call, whose failure would otherwise end its process.
    "test_ddp_model_diff_shape_across_ranks": {"TORCH_NCCL_BLOCKING_WAIT": "1"},
}
