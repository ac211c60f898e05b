"""Loads torch's distributed_test.py so that as many of its tests apply as can.

Its assertions stay as they are. What changes is which tests it skips, and which GPU a rank uses.
"""

import ast
import contextlib
import functools
import importlib.util
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

SUITE = "torch.testing._internal.distributed.distributed_test"
# The reasons for skipping that say only which of torch's own backends have a feature.
HOST_GATE = re.compile(r"(?i)^only (mpi|gloo)|^gloo batch")
CUDA_GATE = re.compile(r"(?i)^only nccl|^nccl .* only$")
GPU_GATES = ("skip_if_lt_x_gpu", "nccl_skip_if_lt_x_gpu", "require_n_gpus_for_nccl_backend")


@functools.cache
def load(backend: str, size: int, share_gpus: bool) -> ModuleType:
    """Its decorators read the backend and the size, so each pair needs a module of its own."""
    os.environ.update(BACKEND=backend, WORLD_SIZE=str(size), INIT_METHOD="file://")
    from torch.testing._internal import common_distributed, common_utils

    for backends in common_distributed.DistTestCases.backend_feature.values():
        backends.add("accl")
    spec = importlib.util.find_spec(SUITE)
    tree = _QuickBarrier().visit(ast.parse(Path(spec.origin).read_text()))
    # Under a name of its own, by which its objects can be pickled.
    module = ModuleType(f"distributed_test_{backend}_{size}")
    module.__file__ = spec.origin
    sys.modules[module.__name__] = module
    with contextlib.ExitStack() as stack:

        def replace(owner: ModuleType, name: str, value: Any) -> None:
            stack.enter_context(mock.patch.object(owner, name, value))

        skip_if = common_utils.skip_but_pass_in_sandcastle_if

        def skip_unless_by_name(condition: bool, reason: str) -> Any:
            if CUDA_GATE.search(reason):
                no_cuda = common_distributed.TEST_SKIPS["no_cuda"].message
                return skip_if(not torch.cuda.is_available(), no_cuda)
            return skip_if(condition and not HOST_GATE.search(reason), reason)

        if backend == "accl":
            replace(common_utils, "skip_but_pass_in_sandcastle_if", skip_unless_by_name)
        if share_gpus:
            tree = _SharedGpu().visit(tree)
            module.on_first_gpu = on_first_gpu
            replace(
                common_distributed, "init_multigpu_helper", lambda n, _: {r: [0] for r in range(n)}
            )
            replace(common_distributed, "skip_if_no_gpu", lambda test: test)
            for gate in GPU_GATES:
                replace(common_distributed, gate, lambda *_, **__: lambda test: test)
        exec(compile(ast.fix_missing_locations(tree), spec.origin, "exec"), vars(module))
    # It looks for events named after the group's backend, and ours are "accl:..." in any group.
    for name in ("", "CUDA_", "SEND_RECV_"):
        getattr(module, f"{name}PROFILING_SUPPORTED_BACKENDS")[:] = ["accl"]
    return module


def on_first_gpu(device: Any) -> Any:
    """Whatever names a GPU then names the first."""
    if isinstance(device, list):
        return list(map(on_first_gpu, device))
    if isinstance(device, torch.device) and device.type == "cuda" and device.index:
        return torch.device("cuda", 0)
    if isinstance(device, str):
        return re.sub(r"^cuda:\d+$", "cuda:0", device)
    return 0 if type(device) is int else device


class _SharedGpu(ast.NodeTransformer):
    """The tests put rank r on GPU r. This passes each GPU that they name through on_first_gpu."""

    METHODS = ("cuda", "to", "set_device", "device", "synchronize", "current_stream", "Stream")
    KEYWORDS = ("device", "device_id", "device_ids", "output_device")

    def visit_Call(self, call: ast.Call) -> ast.AST:
        self.generic_visit(call)
        for keyword in call.keywords:
            if keyword.arg in self.KEYWORDS:
                keyword.value = self._moved(keyword.value)
        if ast.unparse(call.func) == "torch.device":
            return self._moved(call)
        if getattr(call.func, "attr", None) in self.METHODS and call.args:
            call.args[0] = self._moved(call.args[0])
        return call

    def visit_JoinedStr(self, text: ast.JoinedStr) -> ast.AST:
        return self._moved(text) if ast.unparse(text)[2:].startswith("cuda:") else text

    @staticmethod
    def _moved(device: ast.expr) -> ast.expr:
        return ast.Call(ast.Name("on_first_gpu", ast.Load()), [device], [])


class _QuickBarrier(ast.NodeTransformer):
    """The suite's own barrier polls files ten times a second, where most of its time would go."""

    def visit_ClassDef(self, definition: ast.ClassDef) -> ast.AST:
        if definition.name == "Barrier":
            for node in ast.walk(definition):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "time.sleep":
                    node.args = [ast.Constant(0.005)]
        return definition
