"""Two hosts in network namespaces, on a link with a delay. Needs root.

A process holds each packet between their TUN devices, so it works on kernels that have no netem.
Unlike `tools/test-hosts delay`, it passes whole bursts, and so keeps up with 1 Gbit/s.
"""

import collections
import contextlib
import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from accl._spawn import netns
from accl._spawn.processes import end_with_parent

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
# IP packets behind an offload header, so that the relay gets TCP's 64 KiB bursts in one piece.
FLAGS, OFFLOADS = 0x0001 | 0x1000 | 0x4000, 0x01 | 0x02


@contextlib.contextmanager
def delayed_hosts(rate: str, delay_seconds: float) -> Iterator[list[str]]:
    """Gives the namespaces' names. The delay is one way."""
    names = [f"delayed{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        devices = []
        for index, name in enumerate(names):
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns del {name}")
            with ThreadPoolExecutor(1) as thread:
                devices.append(thread.submit(open_device, name).result())
            stack.callback(os.close, devices[-1])
            run(f"ip -n {name} address add 198.18.0.{index + 1}/24 dev eth0")
            run(f"ip -n {name} link set eth0 mtu 9000 txqueuelen 10000 up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 50ms")
        process = multiprocessing.get_context("fork").Process(
            target=relay, args=(*devices, delay_seconds)
        )
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
        yield names


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def open_device(namespace: str) -> int:
    netns.enter(namespace)
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"eth0", FLAGS))
    fcntl.ioctl(device, TUNSETOFFLOAD, OFFLOADS)
    return device


def relay(first: int, second: int, delay_seconds: float) -> None:
    end_with_parent()
    other, held = {first: second, second: first}, collections.deque()
    while True:
        wait = max(held[0][0] - time.monotonic(), 0) if held else None
        for device in select.select(other, [], [], wait)[0]:
            held.append((time.monotonic() + delay_seconds, other[device], os.read(device, 1 << 17)))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])
