"""Trains with DDP on machines that come and go, with no restart and no checkpoint file.

    python examples/spot.py --store HOST:29400 --serve       # Once, on a machine that stays.
    python examples/spot.py --store HOST:29400 --workers 3   # On each worker, and each replacement.

The first workers to arrive start the job. Kill one, and the others go on. Start another, and it
joins them and gets the model and the optimizer from their memory. A step's batch depends on the
step's number alone, so the loss is that of a run that was never disturbed, but for rounding.
"""

import argparse
import contextlib
import io
import os
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import accl.torch

BATCH = 256  # Of all workers together, however many there are.
FEATURES = 32
LOOK_EVERY = 10  # Steps between looks for newcomers.
SET_UP_TIMEOUT = timedelta(seconds=30)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", required=True, metavar="HOST:PORT")
    parser.add_argument("--serve", action="store_true", help="be the store, for one job")
    parser.add_argument("--workers", type=int, default=3, help="how many start the job")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--device", default="cpu", help="such as cuda:0")
    parser.add_argument(
        "--timeout",
        type=float,
        default=0.5,
        metavar="SECONDS",
        help="how long a silent worker is waited for: more than workers ever drift apart in a step",
    )
    parser.add_argument(
        "--pause", type=float, default=0.05, metavar="SECONDS", help="in each step, to watch it"
    )
    arguments = parser.parse_args()
    arguments.host, _, port = arguments.store.rpartition(":")
    if not arguments.host or not port.isdecimal():
        parser.error("--store must be HOST:PORT")
    arguments.port = int(port)
    if min(arguments.workers, arguments.steps) < 1 or arguments.timeout <= 0 or arguments.pause < 0:
        parser.error("--workers, --steps and --timeout must be above 0, and --pause 0 or more")
    return arguments


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def set_timeout(timeout: timedelta) -> None:
    assert dist.group.WORLD is not None
    dist.group.WORLD.set_timeout(timeout)


class Worker:
    def __init__(self, store: dist.Store, arguments: argparse.Namespace) -> None:
        self.store, self.arguments = store, arguments
        self.device = torch.device(arguments.device)
        torch.manual_seed(0)
        layers = torch.nn.Linear(FEATURES, 128), torch.nn.Tanh(), torch.nn.Linear(128, 1)
        self.model = torch.nn.Sequential(*layers).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)
        self.step = 0
        self.stepped_at = time.monotonic()

    def batch(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(step))
        inputs = inputs.to(self.device)
        return inputs, inputs[:, :4].sin().sum(1, keepdim=True)

    def loss(self) -> float:
        """On a batch that no step trains on."""
        inputs, targets = self.batch(0)
        with torch.no_grad():
            return float((self.model(inputs) - targets).square().mean())

    def catch_up(self) -> None:
        """A newcomer has no state, and a step that failed may have succeeded on some workers."""
        steps = torch.zeros(dist.get_world_size(), dtype=torch.int64)
        steps[dist.get_rank()] = self.step
        dist.all_reduce(steps)
        if steps.min() == steps.max():
            return
        source, saved = int(steps.argmax()), io.BytesIO()
        if dist.get_rank() == source:
            torch.save((self.model.state_dict(), self.optimizer.state_dict()), saved)
        message = [saved.getvalue()]
        dist.broadcast_object_list(message, source, device=torch.device("cpu"))
        # Only now that it is whole: a failed call leaves garbage in its output.
        model, optimizer = torch.load(io.BytesIO(message[0]), map_location="cpu")
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        self.step = int(steps.max())

    def train_until_change(self) -> int:
        """Returns how many newcomers are waiting, or 0 at the end. Raises if a worker is lost."""
        set_timeout(SET_UP_TIMEOUT)
        self.catch_up()
        # All have the same weights, and a failed broadcast must not spoil them.
        parallel = DistributedDataParallel(self.model, init_sync=False)
        rank, size, first = dist.get_rank(), dist.get_world_size(), self.step + 1
        while self.step < self.arguments.steps:
            inputs, targets = (part[rank::size] for part in self.batch(self.step + 1))
            self.optimizer.zero_grad()
            # DDP averages over the workers, whose shares may differ in size.
            ((parallel(inputs) - targets).square().sum() * size / BATCH).backward()
            self.optimizer.step()  # Not reached if the gradients are garbage.
            self.step += 1
            if self.step == first:
                gap = time.monotonic() - self.stepped_at
                say(f"step {self.step}: {size} workers, {gap:.2f} s after the step before")
                set_timeout(timedelta(seconds=self.arguments.timeout))
            if self.step % 50 == 0:
                say(f"step {self.step}: loss {self.loss():.6f}")
            time.sleep(self.arguments.pause)
            self.stepped_at = time.monotonic()
            if self.step % LOOK_EVERY == 0 and (count := accl.torch.count_newcomers(self.store)):
                return count
        dist.barrier()
        return 0

    def recover(self) -> None:
        set_timeout(SET_UP_TIMEOUT)
        try:
            accl.torch.shrink(patience=self.arguments.timeout)
        except dist.DistBackendError as error:
            # The others have gone on without this worker, so it comes back as a newcomer.
            print(error, flush=True)
            dist.destroy_process_group()
            accl.torch.join(self.store, timeout=SET_UP_TIMEOUT)

    def train(self) -> None:
        while True:
            try:
                count = self.train_until_change()
            except dist.DistBackendError:
                self.recover()
                continue
            if count == 0:
                return
            set_timeout(SET_UP_TIMEOUT)
            # If a newcomer is lost, the group is as it was. If a member is, the next call fails.
            with contextlib.suppress(dist.DistBackendError):
                accl.torch.grow(count, self.store, wait=1.0)


def main() -> None:
    arguments = parse_arguments()
    store = dist.TCPStore(
        arguments.host, arguments.port, is_master=arguments.serve, wait_for_workers=False
    )
    if arguments.serve:
        threading.Event().wait()
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"  # A failed CUDA call raises, as a host call does.
    if arguments.device != "cpu":
        torch.cuda.set_device(arguments.device)

    worker = Worker(store, arguments)
    rank = store.add("arrivals", 1) - 1
    if rank < arguments.workers:
        dist.init_process_group("accl", store=store, rank=rank, world_size=arguments.workers)
    else:
        accl.torch.join(store, timeout=SET_UP_TIMEOUT)
    worker.train()
    print(f"rank {dist.get_rank()} of {dist.get_world_size()}: final loss {worker.loss():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
