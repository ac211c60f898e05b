"""Starting through torch's store, and training under torchrun, across hosts."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from placing import place
from ranks import Ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"

# Importing torch takes every rank seconds.
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def adapter(namespaces):
    pytest.importorskip("torch.distributed")
    from accl.torch import build

    build.build()


def start_through_a_store(me, size):
    """Returns how many requests this rank made, apart from those that only wait."""
    import torch
    import torch.distributed as dist

    class CountingStore(dist.Store):
        requests = 0

        def set(self, key, value):
            self.requests += 1
            store.set(key, value)

        def get(self, key):
            self.requests += 1
            return store.get(key)

        def add(self, key, amount):
            self.requests += amount != 0
            return store.add(key, amount)

        def check(self, keys):
            return store.check(keys)

    store = dist.TCPStore(os.environ["MASTER_ADDR"], 29500 + size, size, me.rank == 0)
    counter = CountingStore()
    dist.init_process_group("accl", store=counter, rank=me.rank, world_size=size)
    tensor = torch.full((300_000,), me.rank + 1)
    dist.all_reduce(tensor)
    assert (tensor == size * (size + 1) // 2).all()
    dist.destroy_process_group()
    return counter.requests


def test_load_on_the_store_is_linear_in_ranks(plain):
    with Ranks(4) as ranks:
        place(ranks, plain, [0, 1, 2, 0])
        _, other = ranks.run(start_through_a_store, 2, on=[0, 1])
        leader, *others = ranks.run(start_through_a_store, 4)
    assert other > 0
    assert others == [other] * 3
    assert leader <= 2 * 4


def finetune(network, hosts, losses):
    """Runs two ranks in all, under a torchrun on each host."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=198.18.0.1"]
    torchrun += [f"--nnodes={hosts}", f"--nproc-per-node={2 // hosts}"]
    example = [EXAMPLE, "--from-config", "--steps=2", "--length=16", f"--losses={losses}"]
    environment = {name: v for name, v in os.environ.items() if not name.startswith("NCCL_")}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(losses.with_suffix(".log").open("w+"))
        jobs = []
        for host in range(hosts):
            command = [*network.prefix(host), *torchrun, f"--node-rank={host}", *example]
            job = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            jobs.append(stack.enter_context(job))
            stack.callback(job.terminate)  # Not kill: torchrun must get to end its ranks.
        for job in jobs:
            assert job.wait(300) == 0, Path(log.name).read_text()[-6000:]
    return json.loads(losses.read_text())


@pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")
def test_two_hosts_train_with_the_losses_of_one(new_network, tmp_path):
    network = new_network(2)
    one = finetune(network, 1, tmp_path / "one.json")
    two = finetune(network, 2, tmp_path / "two.json")
    assert two == pytest.approx(one, rel=1e-6)
    assert two[-1] < two[0]
    assert network.sent_bytes(1) > 1 << 20
