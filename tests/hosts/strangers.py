"""Connections to a rank's ports from a process that is not part of its job."""

import contextlib
import os
import socket

from placing import PROMPTLY


def pester(me, ports):
    """Calls the ports of host 0 as scanners and health checks do, and stays on the line."""
    me.state["junk"], me.state["silent"] = [], []
    for address in (("198.18.0.1", port) for port in ports):
        socket.create_connection(address).close()
        for words in (b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n", os.urandom(5000)):
            me.state["junk"].append(socket.create_connection(address, PROMPTLY))
            me.state["junk"][-1].sendall(words)
        me.state["silent"] += [socket.create_connection(address) for _ in range(300)]
        me.state["silent"][-1].sendall(b"\r\n")


def hang_up(me):
    for caller in me.state.pop("junk"):
        with caller, contextlib.suppress(ConnectionResetError):
            assert caller.recv(1) == b""
    for caller in me.state.pop("silent"):
        caller.close()
