"""Rank 0's control connections to the other ranks: JSON over plain sockets.

It shares nothing with ACCL's own start-up, so that it works when that does not. Every version
starts with the same greeting: token, format, version, rank, size, local_rank, name, pid.
"""

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
import json
import os
import socket
import struct
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accl import setting

FORMAT = 1  # Of what follows the greeting.
MOST_LINE_BYTES = 1 << 20
HEARTBEAT_SECONDS = 1.0

Message = dict[str, Any]


@dataclass(frozen=True)
class Rendezvous:
    """Where rank 0 listens."""

    job: str
    hosts: Sequence[str]  # Empty if all ranks are on this machine.
    ports: Sequence[int]

    @property
    def token(self) -> str:
        return hashlib.sha256(os.fsencode(f"token/{self.job}")).hexdigest()

    @property
    def local_name(self) -> str:
        digest = hashlib.sha256(os.fsencode(f"{os.getuid()}/{self.job}")).hexdigest()
        return f"\0accl-doctor-{digest[:24]}"


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _is_another_user(connection: socket.socket) -> bool:
    """An abstract socket has no permissions of its own."""
    if connection.family != socket.AF_UNIX:
        return False
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _, uid, _ = struct.unpack("iII", credentials)
    return bool(uid != os.geteuid())


def listen_locally(rendezvous: Rendezvous) -> socket.socket | None:
    """None if another process of this job is rank 0 too."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(rendezvous.local_name)
    except OSError:
        listener.close()
        return None
    listener.listen(4096)
    return listener


def listen_on_port(rendezvous: Rendezvous, port: int) -> socket.socket:
    if rendezvous.hosts[0] in ("localhost", "127.0.0.1"):
        return socket.create_server(("127.0.0.1", port))
    if rendezvous.hosts[0] == "::1":
        return socket.create_server(("::1", port), family=socket.AF_INET6)
    if setting("NCCL_SOCKET_IFNAME"):
        # The others call rank 0's host by its name, so no other address is needed.
        with contextlib.suppress(OSError, UnicodeError):  # It may be that of a NAT.
            for family, *_, address in socket.getaddrinfo(rendezvous.hosts[0], port):
                if not ipaddress.ip_address(address[0]).is_loopback:
                    return socket.create_server(address, family=family)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def connect(rendezvous: Rendezvous, greeting: Message, seconds: float) -> socket.socket:
    """Tries until rank 0 has answered the greeting. The OSError lists what was tried."""
    deadline = time.monotonic() + seconds
    routes = [None, *((host, port) for host in rendezvous.hosts for port in rendezvous.ports)]
    while True:
        tried = []
        for route in routes:
            try:
                with contextlib.ExitStack() as unless_answered:
                    if route is None:
                        connection = unless_answered.enter_context(socket.socket(socket.AF_UNIX))
                        connection.settimeout(seconds)
                        connection.connect(rendezvous.local_name)
                        if _is_another_user(connection):
                            raise OSError("another user listens there")
                    else:
                        connection = socket.create_connection(route, min(seconds, 3))
                        unless_answered.enter_context(connection)
                        connection.settimeout(max(deadline - time.monotonic(), 3))
                    connection.sendall(encode({"token": rendezvous.token, **greeting}))
                    if connection.recv(1) != b"\n":
                        raise OSError("something else listens there, or another job's doctor")
                    unless_answered.pop_all()
                    return connection
            except (OSError, UnicodeError) as error:
                where = "this host" if route is None else f"{route[0]} port {route[1]}"
                tried.append(f"{where}: {getattr(error, 'strerror', None) or error}")
        if time.monotonic() > deadline:
            raise OSError("; ".join(tried[1:] or tried))
        time.sleep(0.1)


@dataclass
class Client:
    greeting: Message
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class Coordinator:
    """Rank 0's end."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.clients: list[Client] = []
        self.by_rank: dict[int, Client] = {}  # Those that still answer.
        self._rendezvous = rendezvous
        self._arrival = asyncio.Event()

    async def admit(self, listeners: Sequence[socket.socket], seconds: float) -> None:
        """Until as many ranks have come as any of them expects."""
        servers = [
            await asyncio.start_server(self._greet, sock=one, limit=MOST_LINE_BYTES, backlog=4096)
            for one in listeners
        ]
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._all_have_come(), seconds)
        for server in servers:
            server.close()

    async def ask(self, tasks: Mapping[int, Message], seconds: float) -> dict[int, Message]:
        """The answers. A rank that gives none in time is missing from them, and asked no more."""

        async def one(rank: int) -> Message | None:
            client = self.by_rank[rank]
            try:
                client.writer.write(encode(tasks[rank]))
                return dict(json.loads(await asyncio.wait_for(client.reader.readline(), seconds)))
            except (OSError, ValueError, asyncio.TimeoutError):
                del self.by_rank[rank]
                return None

        ranks = [rank for rank in tasks if rank in self.by_rank]
        answers = zip(ranks, await asyncio.gather(*map(one, ranks)), strict=True)
        return {rank: answer for rank, answer in answers if answer is not None}

    async def heartbeat(self) -> None:
        """Lets the others tell a long check from a frozen rank 0."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._tell_all(b"\n")

    async def dismiss(self, status: int) -> None:
        self._tell_all(encode({"do": "exit", "status": status}))
        for client in self.clients:
            client.writer.close()
        closings = (client.writer.wait_closed() for client in self.clients)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*closings, return_exceptions=True), 2)

    def _tell_all(self, data: bytes) -> None:
        for client in self.clients:
            if not client.writer.is_closing():
                client.writer.write(data)

    async def _all_have_come(self) -> None:
        size = 1
        while len(self.by_rank) < size:
            await self._arrival.wait()
            self._arrival.clear()
            size = max(client.greeting["size"] for client in self.clients)

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            greeting = json.loads(await asyncio.wait_for(reader.readline(), 30))
            is_ours = hmac.compare_digest(greeting["token"], self._rendezvous.token)
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            is_ours = False
        except (asyncio.TimeoutError, asyncio.CancelledError):
            is_ours = False  # A silent stranger may still be there at the end.
        if not is_ours or _is_another_user(writer.get_extra_info("socket")):
            writer.close()
            return
        writer.write(b"\n")
        self.clients.append(Client(greeting, reader, writer))
        self.by_rank.setdefault(greeting["rank"], self.clients[-1])
        self._arrival.set()
