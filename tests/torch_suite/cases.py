"""What a rank does for a test of the suite. Torch starts processes for each; these ranks stay."""

import gc
import os
import unittest
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from torch_suite.exceptions import NEED_EXACT_SUMS, NEED_OWN_GPUS, VARIABLES

BARRIER_SECONDS = 60


class Setup(NamedTuple):
    backend: str  # The name that the group asks for. Under ACCL_ENABLE, all get ACCL.
    size: int

    def __str__(self) -> str:
        return f'{self.size} ranks as "{self.backend}"'


def prepare(me, setup: Setup, on_gloo: bool) -> list[str]:
    """Returns the names of the tests."""
    import torch

    from accl.torch import build
    from torch_suite.loading import load

    os.environ["ACCL_ENABLE"] = "0" if on_gloo else "1"
    build.load()
    suite = load(*setup, share_gpus=0 < torch.cuda.device_count() < setup.size)

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def _barrier(self, wait_for=None, timeout=0):
            super()._barrier(wait_for, max(timeout, BARRIER_SECONDS))

    me.state[setup] = suite, Case
    return unittest.TestLoader().getTestCaseNames(Case)


def run(me, setup: Setup, name: str, folder: Path) -> str | None:
    """Returns the reason if the test skips itself."""
    import torch
    import torch.distributed as dist
    from torch.testing._internal import common_distributed, common_utils

    suite, case_type = me.state[setup]
    if reason := getattr(getattr(case_type, name), "__unittest_skip_why__", None):
        return reason
    if setup.backend == "nccl" and not torch.cuda.is_available():
        return common_distributed.TEST_SKIPS["no_cuda"].message
    shares_gpus = hasattr(suite, "on_first_gpu")
    if shares_gpus and name in NEED_OWN_GPUS:
        return "needs a GPU for each rank"
    if name in NEED_EXACT_SUMS and setup.size.bit_count() != 1:
        return "needs a world size that is a power of two"
    case = case_type(name)
    case.rank, case.file_name = me.rank, str(folder / "store")
    suite.INIT_METHOD = f"file://{folder}/second-store"
    suite.Barrier.barrier_id = 0
    variables = {"BACKEND": setup.backend, "WORLD_SIZE": str(setup.size), "TEMP_DIR": str(folder)}
    variables |= VARIABLES.get(name, {}) | ({"LOCAL_RANK": "0"} if shares_gpus else {})
    with mock.patch.dict(os.environ, variables), torch.enable_grad():
        timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout))
        dist.init_process_group(setup.backend, case.init_method, timeout, setup.size, me.rank)
        case._barrier()
        common_utils.set_rng_seed()
        reason = None
        try:
            getattr(case, name)()
        except unittest.SkipTest as skip:
            reason = str(skip)
        except SystemExit as stop:
            skips = {
                skip.exit_code: skip.message for skip in common_distributed.TEST_SKIPS.values()
            }
            reason = skips[stop.code]
        case._barrier()
        if dist.is_initialized():
            dist.destroy_process_group()
    dist.set_debug_level_from_env()
    gc.collect(1)
    return reason
