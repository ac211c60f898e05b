"""Rank 0's control connections to the other ranks: JSON over plain sockets.

It shares nothing with ACCL's own start-up, so that it works when that does not. Every version
has the same greeting: format, version, rank, size, local_rank, name, pid. Over a Unix socket that
comes first, with the job's token. Over TCP each end first proves the key, for both ends' nonces,
and every later line is sealed.
"""

import asyncio
import codecs
import contextlib
import hashlib
import hmac
import ipaddress
import json
import os
import secrets
import socket
import struct
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accl import Error, setting

FORMAT = 1  # Of what follows the greeting.
MOST_LINE_BYTES = 1 << 20
HEARTBEAT_SECONDS = 1.0

_NOT_RANK_0 = "something else listens there, or the doctor of another job or an older ACCL"

Message = dict[str, Any]


class OtherSecretError(Exception):
    """Rank 0 is this job's, and has another secret."""


def _read_secret() -> bytes:
    """Empty if there is none, or if it is bad, which the checks report."""
    with contextlib.suppress(Error, OSError):
        if setting("ACCL_SECRET_FILE"):
            text = Path(os.environ["ACCL_SECRET_FILE"].strip()).read_bytes()
            return text.removeprefix(codecs.BOM_UTF8).strip()
    return os.environb.get(b"ACCL_SECRET", b"").strip()


@dataclass(frozen=True)
class Rendezvous:
    """Where rank 0 listens."""

    job: str
    hosts: Sequence[str]  # Empty if all ranks are on this machine.
    ports: Sequence[int]
    secret: bytes = field(default_factory=_read_secret, repr=False)

    @property
    def token(self) -> str:
        return hashlib.sha256(os.fsencode(f"token/{self.job}")).hexdigest()

    @property
    def name(self) -> str:
        """Tells jobs apart, and gives no key away."""
        return hashlib.sha256(os.fsencode(f"name/{self.job}")).hexdigest()

    def proof(self, role: str, *messages: object) -> str:
        text = json.dumps([role, self.job, *messages]).encode()
        return hmac.new(b"accl doctor/" + self.secret, text, "sha256").hexdigest()

    def session_key(self, nonces: Sequence[str]) -> bytes:
        return bytes.fromhex(self.proof("session", nonces))

    @property
    def local_name(self) -> str:
        digest = hashlib.sha256(os.fsencode(f"{os.getuid()}/{self.job}")).hexdigest()
        return f"\0accl-doctor-{digest[:24]}"


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Seal:
    """Binds each line to its connection, its direction and its place, and masks a group's id.

    It has no key over a Unix socket, whose lines are plain.
    """

    def __init__(self, key: bytes | None = None, *, is_rank_0: bool = False) -> None:
        self._key = key
        directions = (b"from rank 0", b"to rank 0")
        self._outward, self._inward = directions if is_rank_0 else directions[::-1]
        self._written = self._read = 0

    def write(self, message: Message) -> bytes:
        """An empty message is a heartbeat."""
        if self._key is None:
            return encode(message) if message else b"\n"
        self._written += 1
        key = hmac.digest(self._key, b"%b %d" % (self._outward, self._written), "sha256")
        body = encode(_toggle_mask(message, key))
        return _tag(key, body) + b" " + body

    def read(self, line: bytes) -> Message:
        """Raises ValueError for any line but the one that the other end wrote next."""
        if self._key is None:
            return {} if line == b"\n" else dict(json.loads(line))
        self._read += 1
        key = hmac.digest(self._key, b"%b %d" % (self._inward, self._read), "sha256")
        tag, _, body = line.partition(b" ")
        if not hmac.compare_digest(tag, _tag(key, body)):
            raise ValueError("a line was altered on its way")
        return _toggle_mask(dict(json.loads(body)), key)


def _tag(line_key: bytes, body: bytes) -> bytes:
    return hmac.digest(line_key, b"tag " + body, "sha256").hex().encode()


def _toggle_mask(message: Message, line_key: bytes) -> Message:
    if not message.get("id"):
        return message
    id = bytes.fromhex(message["id"])
    mask = hashlib.pbkdf2_hmac("sha256", line_key, b"the mask of an id", 1, len(id))
    return {**message, "id": bytes(a ^ b for a, b in zip(id, mask, strict=True)).hex()}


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


def _greet_over_tcp(connection: socket.socket, rendezvous: Rendezvous, greeting: Message) -> Seal:
    def ask(message: Message) -> Message:
        connection.sendall(encode(message))
        with connection.makefile("rb", buffering=0) as lines:  # Tasks may follow the answer.
            return dict(json.loads(lines.readline(1000)))

    try:
        nonce = secrets.token_hex(16)
        nonces = [nonce, ask({"job": rendezvous.name, "nonce": nonce})["nonce"]]
        answer = ask({"greeting": greeting, "proof": rendezvous.proof("caller", nonces, greeting)})
        if answer["proof"] is None:
            raise OtherSecretError
        if not hmac.compare_digest(answer["proof"], rendezvous.proof("rank 0", nonces)):
            raise OSError("what listens there does not know the job's key")
    except (ValueError, LookupError, TypeError, RecursionError):
        raise OSError(_NOT_RANK_0) from None
    return Seal(rendezvous.session_key(nonces))


def connect(
    rendezvous: Rendezvous, greeting: Message, seconds: float
) -> tuple[socket.socket, Seal]:
    """Tries until rank 0 has answered the greeting. The OSError lists what was tried."""
    deadline = time.monotonic() + seconds
    routes = [None, *((host, port) for host in rendezvous.hosts for port in rendezvous.ports)]
    while True:
        tried, is_turned_away = [], False
        for route in routes:
            try:
                with contextlib.ExitStack() as unless_answered:
                    if route is None:
                        connection = unless_answered.enter_context(socket.socket(socket.AF_UNIX))
                        connection.settimeout(seconds)
                        connection.connect(rendezvous.local_name)
                        if _is_another_user(connection):
                            raise OSError("another user listens there")
                        connection.sendall(encode({"token": rendezvous.token, **greeting}))
                        if connection.recv(1) != b"\n":
                            raise OSError(_NOT_RANK_0)
                        seal = Seal()
                    else:
                        connection = socket.create_connection(route, min(seconds, 3))
                        unless_answered.enter_context(connection)
                        connection.settimeout(max(deadline - time.monotonic(), 3))
                        seal = _greet_over_tcp(connection, rendezvous, greeting)
                    unless_answered.pop_all()
                    return connection, seal
            except OtherSecretError:  # A stranger can say so too, so the other routes are tried.
                is_turned_away = True
            except (OSError, UnicodeError) as error:
                where = "this host" if route is None else f"{route[0]} port {route[1]}"
                tried.append(f"{where}: {getattr(error, 'strerror', None) or error}")
        if is_turned_away:
            raise OtherSecretError
        if time.monotonic() > deadline:
            raise OSError("; ".join(tried[1:] or tried))
        time.sleep(0.1)


@dataclass
class Client:
    greeting: Message
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    seal: Seal


class Coordinator:
    """Rank 0's end."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.clients: list[Client] = []
        self.by_rank: dict[int, Client] = {}  # Those that still answer.
        self.refusals: dict[str, str] = {}  # Why, by address, for callers that seemed the job's.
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
                client.writer.write(client.seal.write(tasks[rank]))
                return client.seal.read(await asyncio.wait_for(client.reader.readline(), seconds))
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
            self._tell_all({})

    async def dismiss(self, status: int) -> None:
        self._tell_all({"do": "exit", "status": status})
        for client in self.clients:
            client.writer.close()
        closings = (client.writer.wait_closed() for client in self.clients)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*closings, return_exceptions=True), 2)

    def _tell_all(self, message: Message) -> None:
        for client in self.clients:
            if not client.writer.is_closing():
                client.writer.write(client.seal.write(message))

    async def _all_have_come(self) -> None:
        size = 1
        while len(self.by_rank) < size:
            await self._arrival.wait()
            self._arrival.clear()
            size = max(client.greeting["size"] for client in self.clients)

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            client = await asyncio.wait_for(self._hear_greeting(reader, writer), 30)
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            client = None
        except (asyncio.TimeoutError, asyncio.CancelledError):
            client = None  # A silent stranger may still be there at the end.
        if client is None:
            writer.close()
            return
        self.clients.append(client)
        self.by_rank.setdefault(client.greeting["rank"], client)
        self._arrival.set()

    async def _hear_greeting(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> Client | None:
        """None for a caller that is not admitted."""
        rendezvous, connection = self._rendezvous, writer.get_extra_info("socket")
        first = dict(json.loads(await reader.readline()))
        has_token = hmac.compare_digest(first.get("token", ""), rendezvous.token)
        if connection.family == socket.AF_UNIX:
            if not has_token or _is_another_user(connection):
                return None
            writer.write(b"\n")
            return Client(first, reader, writer, Seal())

        address = writer.get_extra_info("peername")[0].removeprefix("::ffff:")
        if has_token:
            self.refusals[address] = "runs an older ACCL"
        if first.get("job") != rendezvous.name:
            return None
        nonces = [first["nonce"], secrets.token_hex(16)]
        writer.write(encode({"nonce": nonces[1]}))
        second = json.loads(await reader.readline())
        greeting = dict(second["greeting"])
        if not hmac.compare_digest(second["proof"], rendezvous.proof("caller", nonces, greeting)):
            self.refusals[address] = "has another secret"
            writer.write(encode({"proof": None}))
            return None
        writer.write(encode({"proof": rendezvous.proof("rank 0", nonces)}))
        seal = Seal(rendezvous.session_key(nonces), is_rank_0=True)
        return Client(greeting, reader, writer, seal)
