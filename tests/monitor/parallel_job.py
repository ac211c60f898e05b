"""A rank of a job with data, tensor and pipeline parallelism, which one of its ranks breaks."""

import ctypes
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SHAPE = {"dp": 2, "pp": 2, "tp": 2}
SIZE = 8
STEPS = 5
LAYERS = 2
# A step's calls: the two in each layer, the pipeline's, the gradients' and the loss's.
COLLECTIVES = ["forward 0", "forward 1", "backward 0", "backward 1", "gradients", "loss"]
PLACES = [*COLLECTIVES, "activations", "their gradients"]
SLOW_SECONDS = 0.3
PATIENCE_SECONDS = 1.8  # Of the scheduler, with a job that stands still.
SIM_DRIVER = (
    Path(__file__)
    .parents[2]
    .joinpath(
        os.environ.get("TEST_BUILD", f"build/{sys.implementation.cache_tag}"),
        "tests/sim_driver/libcuda.so.1",
    )
)


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    step: int
    place: str


class OnHost:
    """accl.Communicator, with NumPy arrays."""

    def __init__(self, rank):
        import accl

        world = accl.Communicator.from_env()
        self.groups = {"world": world}
        ranks = np.arange(SIZE).reshape(*SHAPE.values())
        for axis, name in enumerate(SHAPE):
            rows = np.moveaxis(ranks, axis, -1).reshape(-1, SHAPE[name])
            self.groups[name] = world.split(int(np.argwhere(rows == rank)[0, 0]), name=name)

    def all_reduce(self, group, count):
        self.groups[group].all_reduce(np.ones(count, "float32"))

    def transfer(self, sends, peer, count):
        pipeline = self.groups["pp"]
        (pipeline.send if sends else pipeline.recv)(np.ones(count, "float32"), peer)

    def end_step(self):
        pass


class OnTorch(OnHost):
    """A DeviceMesh, with CPU tensors."""

    def __init__(self, rank):
        import torch
        from torch.distributed.device_mesh import init_device_mesh

        self.torch, self.dist = torch, torch.distributed
        self.dist.init_process_group("accl")
        mesh = init_device_mesh("cpu", tuple(SHAPE.values()), mesh_dim_names=tuple(SHAPE))
        self.groups = {"world": None} | {name: mesh.get_group(name) for name in SHAPE}

    def all_reduce(self, group, count):
        self.dist.all_reduce(self.torch.ones(count), group=self.groups[group])

    def transfer(self, sends, peer, count):
        call = self.dist.send if sends else self.dist.recv
        call(
            self.torch.ones(count),
            self.dist.get_global_rank(self.groups["pp"], peer),
            self.groups["pp"],
        )


class GpuArray:
    """Floats at an address on a GPU, as a DLPack tensor."""

    def __init__(self, address, count, gpu):
        self.gpu = gpu
        self.shape = ctypes.c_int64(count)
        float32 = 2 | 32 << 8 | 1 << 16
        fields = address, 2 | gpu << 32, 1 | float32 << 32, ctypes.addressof(self.shape)
        self.tensor = (ctypes.c_uint64 * 8)(*fields)

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, **options):
        signature = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        )
        return signature(("PyCapsule_New", ctypes.pythonapi))(self.tensor, b"dltensor", None)


class OnGpu(OnHost):
    """accl.Communicator on simulated GPUs. The CPU runs ahead of its stream until a step ends."""

    link = "P"

    def __init__(self, rank):
        rows = ("".join("X" if a == b else self.link for b in range(SIZE)) for a in range(SIZE))
        os.environ.update(SIM_CUDA_LINKS=",".join(rows), SIM_CUDA_SMS="32", ACCL_TIME_LINKS="0")
        self.gpu = rank
        cuda = ctypes.CDLL(str(SIM_DRIVER))  # ACCL then finds it by its name.
        context, self.stream, self.memory = (ctypes.c_void_p() for _ in range(3))
        assert not (
            cuda.cuInit(0)
            or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), rank)
            or cuda.cuCtxSetCurrent(context)
            or cuda.cuStreamCreate(ctypes.byref(self.stream), 1)
            or cuda.cuMemAlloc_v2(ctypes.byref(self.memory), ctypes.c_size_t(4096))
        )
        super().__init__(rank)
        for group in self.groups.values():
            group.attach_device(rank)
        self.works = []

    def all_reduce(self, group, count):
        self.start(self.groups[group].all_reduce, count)

    def transfer(self, sends, peer, count):
        self.start(self.groups["pp"].send if sends else self.groups["pp"].recv, count, peer)

    def start(self, call, count, *arguments):
        array = GpuArray(self.memory.value, count, self.gpu)
        self.works.append(call(array, *arguments, stream=self.stream.value, async_op=True))

    def end_step(self):
        while self.works:
            self.works.pop(0).wait()


class OnGpuWithoutPeers(OnGpu):
    link = "-"


FRONTS = {"host": OnHost, "torch": OnTorch, "gpu": OnGpu, "gpu_staged": OnGpuWithoutPeers}


class Trainer:
    def __init__(self, rank, front, fault, flag):
        self.rank, self.fault, self.flag = rank, fault, flag
        self.stage = rank // SHAPE["tp"] % SHAPE["pp"]
        self.front = FRONTS[front](rank)
        self.delay = self.step_seconds = 0.0  # Of the last step, and of the rest of it.

    def count_at(self, step, place, count):
        """Does the damage, if it is due. None to skip the call."""
        fault = self.fault
        is_due = step == fault.step or fault.kind == "slow"
        if (self.rank, place) != (fault.rank, fault.place) or not is_due:
            return count
        if fault.kind == "slow":
            # A busy machine makes every rank slow, and a stream hides a delay of up to a step.
            self.delay = SLOW_SECONDS + 2 * self.step_seconds
            time.sleep(self.delay)
            return count
        # The others may have most of a step to go before they miss this rank.
        self.flag.write_text(str(time.monotonic() + PATIENCE_SECONDS + self.step_seconds))
        if fault.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault.kind == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif fault.kind == "raise":
            raise ValueError("the batch is empty")
        elif fault.kind.startswith("hang"):
            time.sleep(600)
        return None if fault.kind == "skip" else count + 1

    def reduce(self, step, place, group, count):
        if count := self.count_at(step, place, count):
            self.front.all_reduce(group, count)

    def step(self, step):
        start = time.monotonic()
        if self.stage == 1:
            self.front.transfer(False, 0, self.count_at(step, "activations", 16))
        for layer in range(LAYERS):
            self.reduce(step, f"forward {layer}", "tp", 16)
        if self.stage == 0:
            self.front.transfer(True, 1, self.count_at(step, "activations", 16))
            self.front.transfer(False, 1, self.count_at(step, "their gradients", 16))
        for layer in range(LAYERS):
            self.reduce(step, f"backward {layer}", "tp", 16)
        if self.stage == 1:
            self.front.transfer(True, 0, self.count_at(step, "their gradients", 16))
        self.reduce(step, "gradients", "dp", 72)
        self.reduce(step, "loss", "world", 1)
        self.front.end_step()
        self.step_seconds = time.monotonic() - start - self.delay


def train(me, front, fault, flag):
    """Ends the process as a script would."""
    try:
        trainer = me.state["trainer"] = Trainer(me.rank, front, fault, flag)
        for step in range(STEPS):
            trainer.step(step)
    except Exception as error:
        traceback.print_exc()
        sys.last_value = error
        sys.exit(1)
    sys.exit(0)
