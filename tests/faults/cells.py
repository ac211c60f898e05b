"""The ranks of one cell of the matrix, and what scenarios do with them."""

import ctypes
import os
import re
import signal
import time
from pathlib import Path

import libnccl

import fronts
from placing import CLONE_NEWNET, PROMPTLY
from pool import new_process
from ranks import Ranks

# The host of each rank. With "peer", GPUs reach into each other's memory.
LAYOUTS = {"shm": [0, 0, 0], "tcp": [0, 1, 2], "mixed": [0, 1, 1], "peer": [0, 0, 0]}
# For each kind of error: accl.Communicator's class, and the drop-in's code.
ERRORS = {
    "invalid": ("InvalidArgumentError", libnccl.INVALID_ARGUMENT),
    "mismatch": ("MismatchError", libnccl.INVALID_USAGE),
    "lost": ("PeerLostError", libnccl.REMOTE_ERROR),
    "timeout": ("TimedOutError", libnccl.REMOTE_ERROR),
    "aborted": ("AbortedError", libnccl.REMOTE_ERROR),
}


def _enter(worker, front, on_gpu, rank, size, namespace, variables):
    if namespace:
        with Path("/run/netns", namespace).open() as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), "setns")
    clean = {name: value for name, value in os.environ.items() if "NCCL_" not in name}
    os.environ.clear()
    os.environ.update(worker.state.setdefault("environment", clean), **variables)
    if front == "torch":
        from torch_front import TorchRank as kind
    else:
        kind = fronts.DropInRank if front == "dropin" else fronts.CommunicatorRank
    worker.state["me"] = kind(rank, size, on_gpu)
    if on_gpu:
        worker.state["me"].new_stream()


def _as_rank(worker, function, *args):
    me = worker.state["me"]
    return getattr(me, function)(*args) if isinstance(function, str) else function(me, *args)


class Cell(Ranks):
    """Its functions get a fronts.Rank as `me`. A string stands for that method of it."""

    def __init__(self, front, memory, transport, pool, network, folder):
        self.front, self.transport, self.on_gpu = front, transport, memory == "cuda"
        self.network, self.folder = network, folder
        self.layout = LAYOUTS[transport]
        # Processes take turns on a GPU, so they need longer.
        self.short = 4 if self.on_gpu else 2
        self.reusable = self.sound = True
        self._pool, self._kind = pool, (front == "torch", memory)
        self._processes = []

    def start(self, function, *args, on=None):
        super().start(_as_rank, function, *args, on=on)

    def attempt(self, function, *args, on=None, timeout=2 * PROMPTLY):
        return super().attempt(function, *args, on=on, timeout=timeout)

    def collect(self, on=None, timeout=PROMPTLY):
        return super().collect(on, timeout)

    def succeed(self, on=None, timeout=PROMPTLY):
        outcomes = self.collect(on, timeout)
        assert all(outcome.ok for outcome in outcomes), "\n".join(map(str, outcomes))
        return outcomes

    def place(self, layout=None, network=None, fresh=None, **env):
        """Places the ranks. `fresh` maps a rank to the variables of a new process for it."""
        layout, self.network = layout or self.layout, network or self.network
        self.size = len(layout)
        for rank, host in enumerate(layout):
            if fresh and rank in fresh:
                process = new_process(**fresh[rank])
            else:
                process = self._pool.take(*self._kind)
            process.rank = rank
            self._processes.append(process)
            variables = {"STORE_FOLDER": str(self.folder), "TORCH_NCCL_BLOCKING_WAIT": "1"}
            if not self.network:
                variables |= {"NCCL_HOSTID": f"host{host}", "NCCL_SOCKET_IFNAME": "lo"}
            if not self.on_gpu:
                variables |= libnccl.WITHOUT_GPUS
            if self.transport == "peer":
                variables["ACCL_ALGO"] = "direct"
            namespace = self.network and self.network.namespace(host)
            arguments = (self.front, self.on_gpu, rank, self.size, namespace, variables | env)
            Ranks.start(self, _enter, *arguments, on=[rank])
        self.succeed(timeout=120)
        return self

    def ticket(self, leader=0):
        return self.run("ticket", on=[leader])[0]

    def join(self, members=None):
        """Forms a new world, of all the ranks or of those that are left."""
        members = members or list(range(self.size))
        self.run("leave", on=members)
        ticket = self.ticket(members[0])
        for place, rank in enumerate(members):
            self.start("join", ticket, place, len(members), on=[rank])
        self.succeed(members)
        self.run("check_sum", on=members)
        return self

    def begin(self, **env):
        return self.place(**env).join()

    def recover(self, members=None):
        """Whatever has failed, streams must run on, groups must close and a new one must work."""
        self.run("drain", on=members)
        self.join(members)

    def others(self, *ranks):
        return [rank for rank in range(self.size) if rank not in ranks]

    def kill(self, rank):
        killed_at = time.monotonic()
        self.signal(rank, signal.SIGKILL)
        self._processes[rank].popen.wait()
        return killed_at

    def freeze(self, rank):
        self.signal(rank, signal.SIGSTOP)
        threads = Path(f"/proc/{self.pid(rank)}/task")
        self.wait_until(
            lambda: all(") T " in (one / "stat").read_text() for one in threads.iterdir())
        )

    def thaw(self, rank):
        self.signal(rank, signal.SIGCONT)

    def printed(self, rank):
        """What the rank has printed since its last outcome."""
        process = self._processes[rank]
        return os.pread(process.log.fileno(), 1 << 20, process.log_read).decode()

    @staticmethod
    def wait_until(is_so):
        deadline = time.monotonic() + PROMPTLY
        while not is_so():
            assert time.monotonic() < deadline, "waited in vain"
            time.sleep(0.01)

    def named(self, text):
        """The ranks whose processes a message names, in its order."""
        pids = [str(self.pid(rank)) for rank in range(self.size)]
        return list(dict.fromkeys(pids.index(pid) for pid in re.findall(r"pid (\d+)", text)))

    def expect(self, outcomes, kind, *patterns, names=None, since=None):
        """Each is an error of that kind. With `since`, it came within two seconds of that time."""
        error_type, code = ERRORS[kind]
        for outcome in outcomes:
            wanted = {"torch": "DistBackendError", "dropin": "NcclError"}.get(
                self.front, error_type
            )
            assert outcome.error_type == wanted, str(outcome)
            if self.front == "dropin":
                assert outcome.error.startswith(f"code {code}:"), str(outcome)
            for pattern in patterns:
                assert re.search(pattern, outcome.error), f"no {pattern!r} in\n{outcome}"
            assert names is None or self.named(outcome.error) == names, str(outcome)
            if since is not None:
                crowding = max(1, 2 * os.getloadavg()[0] / os.cpu_count())
                assert outcome.ended_at - since < 2 * crowding, (
                    f"{outcome.ended_at - since} s: {outcome}"
                )
        print(f"{self.front}-{self.transport}: {outcomes[0].error}")

    def release(self):
        """After a scenario that passed: its live ranks go back to the pool."""
        live = [one.rank for one in self._processes if one.popen.poll() is None]
        if self.reusable and live:
            self.run("leave", on=live)
            for rank in reversed(live):
                self._pool.give_back(*self._kind, self._processes.pop(rank))
