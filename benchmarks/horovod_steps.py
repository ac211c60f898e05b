"""Times a training step under accl.horovod, beside the framework's own way to train in parallel.

python benchmarks/horovod_steps.py torch [--device cuda]    # Against DDP on ACCL.
python benchmarks/horovod_steps.py tensorflow --network 4gbit,1gbit

The second is against MultiWorkerMirroredStrategy. --network makes two test hosts with those limits
on a host and on a connection, which takes root. The contenders take turns in the same processes,
and must end with the same weights.
"""

import argparse
import contextlib
import functools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import accl
from accl._spawn import netns
from accl._spawn.ranks import ONE_THREAD, local_environments

TEST_HOSTS = Path(__file__).parents[1] / "tools" / "test-hosts"
OURS = "accl.horovod"
RANKS = 2
RATE = 0.01


class Contender(NamedTuple):
    step: Callable[[], object]
    weights: Callable[[], np.ndarray]  # Of the first layer. It waits for the steps.


def torch_contenders(name: str, device: str) -> dict[str, Contender]:
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel

    import accl.horovod.torch as hvd

    hvd.init()
    if device == "cuda":
        torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    if not dist.is_initialized():
        dist.init_process_group("accl")
    scale = 16 if device == "cuda" else 1

    def contender(ddp: dict[str, bool] | None) -> Contender:
        torch.manual_seed(0)
        if name == "transformer":
            layer = nn.TransformerEncoderLayer(384, 6, 1536, dropout=0, batch_first=True)
            model, shape = nn.TransformerEncoder(layer, 6), (2 * scale, 64, 384)
        else:
            blocks = [
                [nn.Conv2d(64, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.ReLU()] for _ in range(40)
            ]
            model, shape = (
                nn.Sequential(*(one for block in blocks for one in block)),
                (4 * scale, 64, 16, 16),
            )
        model.to(device)
        torch.manual_seed(hvd.rank())
        batch, target = torch.randn(2, *shape).to(device)
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        if ddp is None:
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        else:
            model = DistributedDataParallel(model, **ddp)

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch), target).backward()
            optimizer.step()

        return Contender(step, lambda: next(model.parameters()).detach().cpu().numpy())

    return {
        OURS: contender(None),
        "DDP": contender({}),
        "DDP with bucket views": contender({"gradient_as_bucket_view": True, "static_graph": True}),
    }


@functools.cache
def make_strategy() -> Any:
    import tensorflow as tf

    return tf.distribute.MultiWorkerMirroredStrategy()


def tensorflow_contenders(name: str, device: str) -> dict[str, Contender]:
    strategy = make_strategy()  # Before any other use of TensorFlow.
    import keras
    import tensorflow as tf

    import accl.horovod.tensorflow as hvd

    hvd.init()
    shape = (64, 1024) if name == "dense" else (2, 64, 384)
    batch, target = np.random.default_rng(hvd.rank()).standard_normal((2, *shape), np.float32)

    def build() -> tuple[Any, Any]:
        keras.utils.set_random_seed(0)
        layers = keras.layers
        x = inputs = keras.Input(shape[1:])
        for _ in range(6):
            if name == "dense":
                x = layers.Dense(1024)(layers.Dense(1024, "relu")(x))
            else:
                x = layers.LayerNormalization()(x + layers.MultiHeadAttention(6, 64)(x, x))
                x = layers.LayerNormalization()(
                    x + layers.Dense(384)(layers.Dense(1536, "relu")(x))
                )
        model, optimizer = keras.Model(inputs, x), keras.optimizers.SGD(RATE)
        optimizer.build(model.trainable_variables)
        return model, optimizer

    def gradients(model: Any, wrap: Callable[[Any], Any] = lambda tape: tape) -> Any:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(batch, training=True) - target)) / RANKS
        return wrap(tape).gradient(loss, model.trainable_variables)

    def contender(model: Any, step: Callable[[], None]) -> Contender:
        return Contender(
            tf.function(step, autograph=False), lambda: model.trainable_variables[0].numpy()
        )

    def ours() -> Contender:
        model, optimizer = build()

        def wrap(tape: Any) -> Any:
            return hvd.DistributedGradientTape(tape, op=hvd.Sum)

        return contender(model, lambda: optimizer.apply(gradients(model, wrap)))

    def mirrored() -> Contender:
        with strategy.scope():
            model, optimizer = build()
        return contender(model, lambda: strategy.run(lambda: optimizer.apply(gradients(model))))

    def packed(nbytes: int) -> Contender:
        model, optimizer = build()
        options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=nbytes)

        def reduced() -> Any:
            return tf.distribute.get_replica_context().all_reduce("SUM", gradients(model), options)

        return contender(model, lambda: optimizer.apply(strategy.run(reduced)))

    packs = {f"the strategy with packs of {mib} MiB": packed(mib << 20) for mib in (1, 4, 16)}
    return {OURS: ours(), "the strategy": mirrored(), **packs}


FRAMEWORKS = {
    "torch": (torch_contenders, ["transformer", "convolutions"]),
    "tensorflow": (tensorflow_contenders, ["transformer", "dense"]),
}


def measure(arguments: argparse.Namespace) -> None:
    make, models = FRAMEWORKS[arguments.framework]
    with accl.Communicator.from_env() as comm:
        for model in models:
            contenders = make(model, arguments.device)
            seconds: dict[str, list[float]] = {name: [] for name in contenders}
            for _ in range(1 + arguments.repeats):
                for name, (step, weights) in contenders.items():
                    comm.barrier()
                    start = time.perf_counter()
                    for _ in range(arguments.steps):
                        step()
                    weights()
                    seconds[name].append(comm.all_reduce(time.perf_counter() - start, "max"))
            for other in contenders.values():
                np.testing.assert_allclose(contenders[OURS].weights(), other.weights(), atol=1e-3)
            np.testing.assert_array_equal(*comm.all_gather_object(contenders[OURS].weights()))
            if comm.rank == 0:
                report(
                    model,
                    {
                        name: statistics.median(times[1:]) / arguments.steps
                        for name, times in seconds.items()
                    },
                )


def report(model: str, seconds: dict[str, float]) -> None:
    best = min(value for name, value in seconds.items() if name != OURS)
    print(f"{model}: {best / seconds[OURS]:.2f} times the speed of the peer's quickest setting")
    for name, value in seconds.items():
        print(f"{value * 1000:9.1f} ms a step: {name}", flush=True)


@contextlib.contextmanager
def make_hosts(network: str | None) -> Iterator[list[str]]:
    if not network:
        yield []
        return
    prefix = f"horovod_{uuid.uuid4().hex[:8]}_"
    environment = {**os.environ, "TEST_HOSTS_PREFIX": prefix}
    try:
        subprocess.run(
            [TEST_HOSTS, "up", str(RANKS), *network.split(",")], env=environment, check=True
        )
        yield [f"{prefix}{host}" for host in range(RANKS)]
    finally:
        subprocess.run([TEST_HOSTS, "down"], env=environment, check=True)


def launch(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the hosts are removed.
    with make_hosts(arguments.network) as hosts, contextlib.ExitStack() as ending:
        common = {
            **os.environ,
            **ONE_THREAD,
            "TF_NUM_INTRAOP_THREADS": "1",
            "TF_CPP_MIN_LOG_LEVEL": "3",
        }
        workers = [f"{one.address}:{one.port}" for one in map(netns.probe, hosts)]
        ranks = []
        for rank, environment in enumerate(local_environments(common, RANKS, hosts)):
            task = {"type": "worker", "index": rank}
            environment["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
            command = ["ip", "netns", "exec", hosts[rank]] if hosts else []
            command += [sys.executable, *sys.argv, "--as-rank"]
            ranks.append(ending.enter_context(subprocess.Popen(command, env=environment)))
            ending.callback(ranks[-1].kill)
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.2)
        return int(any(statuses))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument("--network", metavar="RATE[,FLOW_RATE]", help="default: shared memory")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for torch")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--steps", type=int, default=3, help="in a repeat")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.framework == "tensorflow" and not (
        arguments.network and arguments.device == "cpu"
    ):
        parser.error("tensorflow runs on the CPU, and needs --network")
    if not arguments.as_rank:
        return launch(arguments)
    measure(arguments)
    return 0


sys.exit(main())
