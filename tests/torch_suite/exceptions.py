"""The tests that cannot pass, and why. docs/testing.md lists them too."""

CUSTOM = 'torch logs the name of every third-party backend as "custom"'
WATCHDOG = "it expects the words of NCCL's watchdog"

CANNOT_PASS = {
    "test_ddp_logging_data_cpu": CUSTOM,
    "test_monitored_barrier_allreduce_hang": WATCHDOG,
    "test_monitored_barrier_allreduce_hang_wait_all_ranks": WATCHDOG,
}
