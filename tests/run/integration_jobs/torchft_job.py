"""Three replicas train under torchft. One dies or freezes in mid-step, and is replaced.

usage: torchft_job.py FOLDER SIGNAL. It checks the weights against a replay in one process.
"""

import json
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer

from accl.torch.ft import ProcessGroupACCL

TIMEOUT = timedelta(seconds=8)
STEPS_BETWEEN = 5  # With all three, before the loss and after the replacement.
SECONDS = 400


def start():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    return model, torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)


def loss_of(model, replica, step):
    inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(10 * step + replica))
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def train(folder, replica, lighthouse, fate):
    model, plain = start()

    def load(state):
        model.load_state_dict(state["model"])
        plain.load_state_dict(state["optimizer"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        ProcessGroupACCL(TIMEOUT),
        load,
        lambda: {"model": model.state_dict(), "optimizer": plain.state_dict()},
        min_replica_size=2,
        timeout=2 * TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=str(replica),
        hostname="127.0.0.1",
        init_sync=False,  # With it, the first step divides by replicas that add nothing.
    )
    wrapped = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, plain)
    with_all = 0
    with (folder / f"{replica}.steps").open("w", buffering=1) as log:
        while True:
            step = manager.current_step()
            optimizer.zero_grad()
            loss = loss_of(wrapped, replica, step)
            if fate and with_all == STEPS_BETWEEN:
                manager.wait_quorum()
                os.kill(os.getpid(), signal.Signals[fate])
            loss.backward()
            optimizer.step()
            if manager.current_step() == step:
                continue
            with_all += manager.num_participants() == 3
            entry = {
                "step": manager.current_step() - 1,
                "took_part": manager.is_participating(),
                "time": time.monotonic(),
                "weights": [one.sum().item() for one in model.parameters()],
            }
            print(json.dumps(entry), file=log)
            time.sleep(0.05)


def read(folder, replica):
    file = folder / f"{replica}.steps"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return {entry["step"]: entry for entry in map(json.loads, lines)}


def supervise(folder, fate):
    lighthouse = LighthouseServer("127.0.0.1:0", 2, join_timeout_ms=500, heartbeat_timeout_ms=1500)
    deadline = time.monotonic() + SECONDS
    processes = {}

    def launch(replica, fate=""):
        command = [sys.executable, __file__, folder, fate, str(replica), lighthouse.address()]
        processes[replica] = subprocess.Popen(command)

    def wait_until(is_done):
        while not is_done():
            assert time.monotonic() < deadline, "the job has stalled"
            assert all(one.poll() is None for key, one in processes.items() if key != 2)
            time.sleep(0.1)

    try:
        launch(0), launch(1), launch(2, fate)
        wait_until(lambda: len(read(folder, 2)) >= STEPS_BETWEEN)
        wait_until(lambda: max(read(folder, 0), default=0) > max(read(folder, 2)) + STEPS_BETWEEN)
        launch(3)
        wait_until(lambda: len(read(folder, 3)) > STEPS_BETWEEN)
        return {replica: read(folder, replica) for replica in (0, 1, 2, 3)}
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
        lighthouse.shutdown()


def check(logs):
    model, optimizer = start()
    steps = min(max(logs[replica]) for replica in (0, 1, 3))
    teams = []
    for step in range(steps):
        entries = {replica: log[step] for replica, log in logs.items() if step in log}
        team = [replica for replica, entry in entries.items() if entry["took_part"]]
        teams += [team] if [team] != teams[-1:] else []
        optimizer.zero_grad()
        (sum(loss_of(model, replica, step) for replica in team) / len(team)).backward()
        optimizer.step()
        expected = [one.sum().item() for one in model.parameters()]
        for entry in entries.values():
            torch.testing.assert_close(entry["weights"], expected, atol=1e-3, rtol=1e-3)
    lost = max(logs[2])
    pause = logs[0][lost + 1]["time"] - logs[0][lost]["time"]
    print(f"result: {steps} steps agree, after a pause of {pause:.1f} s, by {teams[-3:]}")


folder, fate, *own = sys.argv[1:]
if own:
    train(Path(folder), int(own[0]), own[1], fate)
else:
    check(supervise(Path(folder), fate))
