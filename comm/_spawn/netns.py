"""Network namespaces that stand in for hosts."""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from accl.errors import InvalidArgumentError

CLONE_NEWNET = 0x40000000
SIOCGIFADDR = 0x8915


class Endpoint(NamedTuple):
    """How the other hosts reach one."""

    interface: str
    address: str
    port: int  # Free a moment ago.


def path_of(name: str) -> Path:
    return Path("/var/run/netns", name)


def enter(name: str) -> None:
    """Moves the calling thread, and so the threads and sockets that it makes."""
    try:
        with path_of(name).open("rb") as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot enter the network namespace {name!r}: {error.strerror}. "
            "It must exist (see tools/test-hosts), and entering it takes root"
        ) from None


def probe(name: str | None) -> Endpoint:
    """Looks at a namespace, or at this host's loopback."""
    if name is None:
        return Endpoint("lo", "127.0.0.1", _free_port("127.0.0.1"))
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_probe_inside, name).result()


def deal(ranks: int, names: Sequence[str]) -> list[int]:
    """Each rank's place in `names`, in blocks."""
    return [rank * max(len(names), 1) // ranks for rank in range(ranks)]


def rank_variables(hosts: Sequence[int], job: str) -> list[dict[str, str]]:
    """Those by which torchrun tells each rank its number and its job."""
    return [
        {
            "RANK": str(rank),
            "WORLD_SIZE": str(len(hosts)),
            "LOCAL_RANK": str(rank - hosts.index(host)),
            "LOCAL_WORLD_SIZE": str(hosts.count(host)),
            "TORCHELASTIC_RUN_ID": job,
        }
        for rank, host in enumerate(hosts)
    ]


def as_torchrun(names: Sequence[str], hosts: Sequence[int], job: str) -> list[dict[str, str]]:
    """The same, and where rank 0 is. With no names, all are on loopback."""
    endpoints = [probe(name) for name in names] or [probe(None)]
    master = {"MASTER_ADDR": endpoints[0].address, "MASTER_PORT": str(endpoints[0].port)}
    return [
        variables | master | {"GLOO_SOCKET_IFNAME": endpoints[host].interface}
        for host, variables in zip(hosts, rank_variables(hosts, job), strict=True)
    ]


def forget_real_host(environment: MutableMapping[str, str]) -> None:
    """An inherited identity or interface is the real host's. ACCL must find its own way."""
    environment.pop("NCCL_HOSTID", None)
    environment.pop("NCCL_SOCKET_IFNAME", None)


def bytes_sent() -> int:
    """So far, on the calling thread's interfaces other than loopback."""
    lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    rows = [line.replace(":", " ").split() for line in lines if ":" in line]
    return sum(int(row[9]) for row in rows if row[0] != "lo")


def _probe_inside(name: str) -> Endpoint:
    enter(name)
    with socket.socket() as sock:
        for _, interface in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no IPv4 address.
                reply = fcntl.ioctl(sock, SIOCGIFADDR, struct.pack("40s", interface.encode()))
                if interface != "lo":
                    address = socket.inet_ntoa(reply[20:24])
                    return Endpoint(interface, address, _free_port(address))
    raise InvalidArgumentError(f"the network namespace {name!r} has no IPv4 address but loopback")


def _free_port(address: str) -> int:
    """An even port whose successor is free too, since ACCL uses the one after MASTER_PORT."""
    while True:
        with socket.socket() as sock, socket.socket() as neighbour:
            sock.bind((address, 0))
            port: int = sock.getsockname()[1]
            with contextlib.suppress(OSError):
                neighbour.bind((address, port ^ 1))
                return port & ~1
