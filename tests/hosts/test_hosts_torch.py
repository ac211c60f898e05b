"""Starting through torch's store, and training under torchrun, across hosts."""

import contextlib
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from placing import place
from ranks import Ranks

torch = pytest.importorskip("torch")
dist = pytest.importorskip("torch.distributed")

EXAMPLE = Path(__file__).parents[2] / "examples" / "elastic.py"

# Importing torch takes every rank seconds.
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def adapter(namespaces):
    from accl.torch import build

    build.build()


def start_through_a_store(me, size):
    """Returns how many requests this rank made, apart from those that only wait."""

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
    assert leader <= 3 * 4


def train_alone(me, *words):
    sys.argv = [EXAMPLE.name, *words]
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_two_hosts_train_to_the_weights_of_one(new_network, tmp_path):
    network, one, two = new_network(2), tmp_path / "one.pt", tmp_path / "two.pt"
    with Ranks(2, {"NCCL_SOCKET_IFNAME": "lo"}) as ranks:
        ranks.run(train_alone, "--steps=100", f"--checkpoint={one}")

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=198.18.0.1"]
    example = [EXAMPLE, "--steps=100", f"--checkpoint={two}"]
    environment = {name: v for name, v in os.environ.items() if not name.startswith("NCCL_")}
    environment["OMP_NUM_THREADS"] = "1"
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("w+"))
        jobs = []
        for host in range(2):
            nodes = ["--nnodes=2", f"--node-rank={host}"]
            command = [*network.prefix(host), *torchrun, *nodes, *example]
            job = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            jobs.append(stack.enter_context(job))
            stack.callback(job.terminate)  # Not kill: torchrun must get to end its ranks.
        for job in jobs:
            assert job.wait(300) == 0, Path(log.name).read_text()[-6000:]
    weights = [torch.load(file)["model"] for file in (one, two)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert network.sent_bytes(1) > 1 << 20
