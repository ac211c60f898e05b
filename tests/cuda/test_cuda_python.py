"""accl.Communicator's calls and rules on simulated GPUs, where no array library runs."""

import ctypes
import os
import types

import numpy as np
import pytest
from cuda_jobs import SIM_DRIVER
from cuda_machines import on

import reference
import result_cases as cases
from accl.tune import profile
from accl.tuning import Rule
from places import Place, world
from ranks import Ranks


class DeviceArray:
    """A DLPack tensor. `view` has its shape and its address, and is never read."""

    def __init__(self, view, device):
        self.view, self.device = view, device

    def __getitem__(self, rows):
        return DeviceArray(self.view[rows], self.device)

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream, **options):
        return self.view.__dlpack__(**options)


class SimulatedGpu(Place):
    def __init__(self, device):
        self.on_gpu, self.device, self.dtypes = True, device, reference.NUMPY_TYPES
        self.driver = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.addressof(context), device)
        self.call("cuCtxSetCurrent", context.value)

    def call(self, name, *arguments):
        assert getattr(self.driver, name)(*map(ctypes.c_uint64, arguments)) == 0, name

    def copy(self, name, target, source):
        if source.size:
            self.call(name, target.ctypes.data, source.ctypes.data, source.nbytes, 0)
            self.call("cuStreamSynchronize", 0)

    def put(self, array):
        address = ctypes.c_uint64()
        self.call("cuMemAlloc_v2", ctypes.addressof(address), array.nbytes + 1)
        interface = {**array.__array_interface__, "data": (address.value, False)}
        view = np.asarray(types.SimpleNamespace(__array_interface__=interface))
        self.copy("cuMemcpyHtoDAsync_v2", view, array)
        return DeviceArray(view, self.device)

    def get(self, array):
        self.copy("cuMemcpyDtoHAsync_v2", values := np.empty_like(array.view), array.view)
        return values


def run_trials(me, device):
    place = SimulatedGpu(device[me.rank])
    uneven = [cases.uneven_gathers, cases.uneven_scatter, cases.uneven_reduce_scatter]
    for number, call in enumerate([*uneven, cases.gather, cases.scatter]):
        for seed, count in enumerate([2, 23, 3001, 70_001]):
            call(cases.Trial(world(me), place, [number, seed], count, "int32", "sum"))
    for seed in range(3):
        cases.counted_all_to_all(cases.Trial(world(me), place, seed, 3001, "float32"))
    cases.lists(cases.Trial(world(me), place, 0, 100, "float32", "max"))
    cases.scans(cases.Trial(world(me), place, 0))


def run_on(machine, function, *args):
    if not (SIM_DRIVER / "libcuda.so.1").exists():
        pytest.skip("needs the simulated driver, which tools/check builds if it finds nvcc")
    search = ":".join(filter(None, [str(SIM_DRIVER), os.environ.get("LD_LIBRARY_PATH")]))

    def environment(rank):
        return {**machine.environment(rank), "LD_LIBRARY_PATH": search}

    devices = [int(machine.devices(rank)[0]) for rank in range(machine.size)]
    with Ranks(machine.size, environment, prefix=lambda rank: ["env"]) as ranks:
        return ranks.attempt(function, devices, *args)


@pytest.mark.parametrize(
    "machine", on("", slow="one_queue_without_peers one_visible_gpu bridged_pairs two_hosts")
)
def test_uneven_calls_and_lists(machine):
    for outcome in run_on(machine, run_trials):
        assert outcome.ok and "simulated GPU" not in outcome.stderr, outcome


OURS, PROFILES = Rule(channels=2), Rule(cuda=True, channels=3)


def make_profile(me, devices, path):
    shape = world(me).cluster_shape(devices[me.rank])
    if me.rank == 0:
        profile.save(path, [profile.Cluster(shape, [PROFILES])])


def add_a_rule_and_attach(me, devices, path):
    os.environ["ACCL_PROFILE"] = str(path)
    comm = world(me)
    comm.set_rules([OURS, *comm.rules()])
    comm.attach_device(devices[me.rank])
    return comm.rules()


@pytest.mark.parametrize("machine", on("", slow="one_visible_gpu"))
def test_rules_that_are_set_early_keep_the_profiles_cuda_rules(machine, tmp_path):
    run_on(machine, make_profile, tmp_path / "profile.json")
    for outcome in run_on(machine, add_a_rule_and_attach, tmp_path / "profile.json"):
        assert outcome.value == [OURS, PROFILES], outcome
